"""Lazy package exports (PEP 562), so that importing a package imports no heavy library."""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def create_lazy_exports(
    package_name: str, init_path: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Export on first use the names that a package imports under `if TYPE_CHECKING:`.

    That block is the only list of the API, so type checkers and the runtime cannot disagree.

    Args:
        package_name: The package's `__name__`.
        init_path: The package's `__file__`.

    Returns:
        The package's `__getattr__`, `__dir__` and `__all__`.
    """
    origins = {
        alias.asname or alias.name: (statement.module, alias.name)
        for block in ast.parse(Path(init_path).read_bytes()).body
        if isinstance(block, ast.If)
        for statement in block.body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
    }

    def import_export(name: str) -> Any:
        if name not in origins:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        module_name, attribute = origins[name]
        value = getattr(import_module(module_name), attribute)
        setattr(import_module(package_name), name, value)
        return value

    return import_export, lambda: sorted(origins), sorted(origins)
