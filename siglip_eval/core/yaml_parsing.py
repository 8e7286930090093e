"""YAML parsing with limits on nesting and alias expansion, for configs and Hub card metadata."""

import re
from pathlib import Path
from typing import Any

import yaml

from siglip_eval.core.errors import InputError
from siglip_eval.core.text_files import MAX_NESTING, build_nesting_error, read_text

MAX_ALIASED_CHARACTERS = 1_000_000
_FILTER_KEYS = ("where", "where_not")
# U+DC80 to U+DCFF are allowed: surrogateescape uses them for file names that are not UTF-8.
_INVALID_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


class _BoundedComposer(yaml.composer.Composer):
    """Limits depth and aliases. An alias is cheap to parse, but each use is traversed again."""

    location = ""

    def compose_document(self) -> yaml.Node | None:
        self._depth = self._max_depth = self._size = self._aliased_size = 0
        self._extents: dict[yaml.Node | None, tuple[int, int]] = {}
        return super().compose_document()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        start, outer_max_depth, self._max_depth = self._size, self._max_depth, self._depth
        event = self.peek_event()  # type: ignore[attr-defined]
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            # An alias inside its own anchor is infinitely deep.
            size, height = self._extents.get(node, (0, MAX_NESTING + 1))
            self._aliased_size += size
            self._check_limits(size, height)
        else:
            is_collection = isinstance(event, yaml.CollectionStartEvent)
            self._check_limits(1 + len(getattr(event, "value", "")), is_collection)
            self._depth += is_collection
            node = super().compose_node(parent, index)
            self._depth -= is_collection
            if event.anchor:
                self._extents[node] = self._size - start, self._max_depth - self._depth
        self._max_depth = max(self._max_depth, outer_max_depth)
        return node

    def _check_limits(self, size: int, height: int) -> None:
        self._size, self._max_depth = self._size + size, self._depth + height
        if self._max_depth > MAX_NESTING:
            raise build_nesting_error(self.location)
        if self._aliased_size > MAX_ALIASED_CHARACTERS:
            raise InputError(
                f"{self.location}: its aliases (*name) expand to over {MAX_ALIASED_CHARACTERS:,} "
                "characters. Put long lists in files of their own."
            )


class _CardLoader(_BoundedComposer, yaml.SafeLoader):
    pass


class _TextLoader(_BoundedComposer, yaml.BaseLoader):
    """Leaves every scalar as text, so `007` and `no` survive until their field's type is known."""

    def construct_scalar(self, node: yaml.ScalarNode) -> str:
        text = str(super().construct_scalar(node))
        if _INVALID_CHARACTER.search(text):
            raise _build_yaml_error(f"an escape in {text[:80]!a} is not a valid character", node)
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        seen = set()
        for key_node, value_node in node.value:
            key = self.construct_scalar(key_node).lower().replace("-", "_")
            if key in seen:
                raise _build_yaml_error(f"the key '{key}' is given twice", key_node)
            seen.add(key)
            if key in _FILTER_KEYS and isinstance(value_node, yaml.MappingNode):
                mapping[key] = self._construct_filter(value_node)
                continue
            value = self.construct_object(value_node, deep=True)
            if value not in ("", "~", "null"):
                mapping[key] = value
        return mapping

    def _construct_filter(self, node: yaml.MappingNode) -> dict[str, Any]:
        """A filter's keys are column names, and a null value stands for an empty cell."""
        conditions = {}
        for key_node, value_node in node.value:
            if (column := self.construct_scalar(key_node)) in conditions:
                raise _build_yaml_error(f"the key '{column}' is given twice", key_node)
            value = self.construct_object(value_node, deep=True)
            is_null = value in ("~", "null") and not value_node.style
            conditions[column] = "" if is_null else value
        return conditions


def parse_yaml(text: str, path: Path) -> Any:
    """Parse a config. Scalars stay strings, keys are normalized, and null values are dropped.

    Args:
        text: The YAML document.
        path: Its file, for error messages.

    Returns:
        The parsed value.

    Raises:
        InputError: `text` is invalid, repeats a key, or exceeds the nesting or alias limit.
    """
    return _load_document(text, path, _TextLoader)


def read_card_metadata(path: Path) -> dict[str, Any]:
    """Read the YAML front matter of a Hub card.

    Args:
        path: The README.md.

    Returns:
        The metadata, which is empty if the card has none.

    Raises:
        InputError: The file is unreadable, or its front matter is invalid.
    """
    front_matter = re.match(r"\s*---\n(.*?)\n---", read_text(path), re.DOTALL)
    content = _load_document(front_matter[1], path, _CardLoader) if front_matter else None
    return content if isinstance(content, dict) else {}


def _load_document(text: str, path: Path, loader_class: type[_TextLoader | _CardLoader]) -> Any:
    try:
        loader = loader_class(text)
        loader.location = str(path)
        return loader.get_single_data()
    except InputError:
        raise
    except Exception as error:  # A bad escape, date or tag raises whatever Python does for it.
        cause = str(error).replace('in "<unicode string>", ', "at ")
        raise InputError(
            f"{path} is not valid YAML: {cause}\nIndent with spaces, and put single quotes around "
            "values that hold ':', '{', '#' or '\\'."
        ) from error


def _build_yaml_error(problem: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
