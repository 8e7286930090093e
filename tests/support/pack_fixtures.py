import json
import shutil
import time

import pytest
from huggingface_hub import constants

from siglip_eval.canary import cold_load, worker
from tests.support.hub_server import loopback_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with loopback_hub(tmp_path / "home", monkeypatch) as server:
        yield server


@pytest.fixture
def package(tiny_package, tmp_path):
    return shutil.copytree(tiny_package, tmp_path / "package")


@pytest.fixture
def pauses(monkeypatch):
    """Waits between tries are noted and skipped."""
    noted = []
    monkeypatch.setattr(time, "sleep", noted.append)
    return noted


@pytest.fixture
def warm(monkeypatch):
    """Canaries run in full from an empty cache, but without the seconds that processes cost."""

    def in_this_process(scratch, **job):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_CACHE", str(scratch / "downloads"))
            patch.setattr(constants, "HF_HUB_OFFLINE", job["job"] == "trial")
            return json.loads(json.dumps(worker.run_job(**json.loads(json.dumps(job)))))

    monkeypatch.setattr(cold_load, "run_worker_process", in_this_process)
