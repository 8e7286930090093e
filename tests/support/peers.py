"""Third-party implementations that `make peers` installs outside the virtual environment."""

import os

import pytest

from tests.support.paths import REPOSITORY_ROOT

PEERS_DIRECTORY = REPOSITORY_ROOT / ".peers"


def require_peer(path):
    """Skip the test if `path` does not exist, or fail it if SIGLIP_REQUIRE_PEERS is set."""
    if not path.exists():
        report = pytest.fail if os.environ.get("SIGLIP_REQUIRE_PEERS") else pytest.skip
        report(f"{path} does not exist. Run `make peers`.")
