"""Importing transformers on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from siglip_eval.core.errors import InputError, ToolkitError


@contextmanager
def quiet_transformers(model: str) -> Iterator[Any]:
    """Import transformers, and silence its load reports and progress bars within the block.

    Args:
        model: The name of the model being loaded, for error messages.

    Yields:
        The transformers module.

    Raises:
        InputError: If transformers is missing, or fails within the block.
    """
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{model} needs transformers. Run `pip install transformers`.") from error
    logging: Any = transformers.logging
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except ToolkitError:
        raise
    except (ImportError, KeyError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(
            f"transformers cannot load {model} ({type(error).__name__}: {cause}). It must "
            "be a model that transformers runs by itself, without code from its repository."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()
