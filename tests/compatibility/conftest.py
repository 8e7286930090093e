import json

import pytest

from tests.compatibility.workflow import CONTRACT_PATH


@pytest.fixture(scope="session")
def contract():
    return json.loads(CONTRACT_PATH.read_text())
