import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.hub_server import loopback_hub
from tests.support.paths import REPOSITORY_ROOT


class Commands:
    """Runs commands in `children.py`, with one cache, one TMPDIR and one Hub."""

    def __init__(self, server, home, hub):
        self._server, self.hub = server, hub
        self.cache, self.temporary = home / "cache", home / "temporary"
        self.temporary.mkdir()

    def run(self, command, folder, *fault, **environment):
        return SimpleNamespace(**self._ask(self._job(command, folder, fault, environment)))

    def overtake(self, first, second, folder, *where):
        jobs = {"first": self._job(first, folder), "second": self._job(second, folder)}
        return [SimpleNamespace(**each) for each in self._ask(jobs | {"where": where})]

    def _job(self, command, folder, fault=(), environment=()):
        settings = {"SIGLIP_CACHE": self.cache, "TMPDIR": self.temporary} | dict(environment)
        return {"command": command, "folder": folder, "fault": fault, "environment": settings}

    def _ask(self, request):
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())


@pytest.fixture(scope="session")
def commands(tmp_path_factory):
    home, patch = tmp_path_factory.mktemp("caché de l'été #1"), pytest.MonkeyPatch()
    with loopback_hub(home, patch) as hub:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        # This Hub is for the children alone.
        patch.undo()
        with subprocess.Popen(
            [sys.executable, "-m", "tests.faults.children"],
            cwd=REPOSITORY_ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as server:
            yield Commands(server, home, hub)


@pytest.fixture
def disk(tmp_path_factory):
    """A small file system. `fill(free)` leaves that many bytes on it, and `fill(None)` all."""
    directory = tmp_path_factory.mktemp("disk")
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this account cannot mount a tmpfs")

    def fill(free):
        with (directory / "ballast").open("wb") as ballast:
            if free is not None:
                os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(directory).free - free)

    yield SimpleNamespace(folder=directory, fill=fill)
    subprocess.run(["umount", "--lazy", directory], check=True)
