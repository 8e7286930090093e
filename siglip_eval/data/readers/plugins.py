"""The table of added readers. It imports no reader statically, so config validation can use it."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

READERS: dict[str, Any] = {}
"""Each `Reader` by name. That class depends on the config, so it cannot be named here."""
_PACKAGE = "siglip_eval.data.readers"


def get_registered_readers() -> dict[str, Any]:
    """Return the readers that `register_reader` added, by name."""
    _import_reader_modules()
    return READERS


@cache
def _import_reader_modules() -> None:
    for module in pkgutil.iter_modules(import_module(_PACKAGE).__path__):
        if module.name.endswith("_reader"):
            import_module(f"{_PACKAGE}.{module.name}")
