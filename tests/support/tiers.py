"""A pytest plugin that assigns each test to a tier.

`make test` runs the tests with neither the `extended` nor the `verify` marker, and `make test-all`
adds `extended`. This plugin derives that marker from what a test does, so no test sets it.
"""

import pytest

from tests.support.paths import REPOSITORY_ROOT

FAST_DIRECTORIES = [REPOSITORY_ROOT / "tests" / name for name in ("unit", "compatibility", "docs")]
EXTENDED_MARKERS = {"multiprocess", "slow"}
EXTENDED_FIXTURES = {"real_data", "decoding_children"}


def is_extended(item):
    return (
        not any(map(item.path.resolve().is_relative_to, FAST_DIRECTORIES))
        or any(marker.name in EXTENDED_MARKERS for marker in item.iter_markers())
        or not EXTENDED_FIXTURES.isdisjoint(item.fixturenames)
    )


@pytest.hookimpl(tryfirst=True)  # Before pytest applies the -m expression.
def pytest_collection_modifyitems(items):
    for item in filter(is_extended, items):
        item.add_marker("extended")
