"""One command uses one text recipe for each model, whichever of its inputs set it."""

from collections.abc import Iterable

from siglip_eval.core.errors import InputError


class TextRecipeConflictError(InputError):
    """Two inputs of one command, or an input and the model, have different text recipes."""


def get_common_text_recipe[Name: str](requests: Iterable[tuple[str, Name | None]]) -> Name | None:
    """Return the text recipe that all inputs which set one agree on.

    Args:
        requests: For each input, its name in error messages and its `text_recipe` or None.

    Returns:
        The recipe name, or None if no input sets one.

    Raises:
        TextRecipeConflictError: If two inputs set different recipes.
    """
    sources: dict[Name, str] = {}
    for source, recipe in requests:
        if recipe:
            sources.setdefault(recipe, source)
    if len(sources) > 1:
        settings = [f"text_recipe='{recipe}' in {source}" for recipe, source in sources.items()]
        raise TextRecipeConflictError(
            f"{' conflicts with '.join(settings)}. A model has one text recipe: set the same "
            "value in each, or remove text_recipe from all but one."
        )
    return next(iter(sources), None)
