import shutil
import subprocess

import pytest

from tests.support.paths import REPOSITORY_ROOT

WORKFLOW = REPOSITORY_ROOT / "canaries/workflow.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_canary_workflow_passes_actionlint():
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
