"""tests/unit mirrors the source packages without shadowing them."""

from tests.support.paths import REPOSITORY_ROOT

UNIT_DIRECTORY = REPOSITORY_ROOT / "tests/unit"


def test_unit_directories_are_not_packages():
    """With an __init__.py, pytest would import tests/unit/siglip_eval as `siglip_eval`."""
    assert not list(UNIT_DIRECTORY.rglob("__init__.py"))


def test_unit_directories_mirror_source_directories():
    directories = {path.parent for path in UNIT_DIRECTORY.rglob("test_*.py")}
    mirrored = {REPOSITORY_ROOT / path.relative_to(UNIT_DIRECTORY) for path in directories}
    assert not {path for path in mirrored if not (path / "__init__.py").exists()}
