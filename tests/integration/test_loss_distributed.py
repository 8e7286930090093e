"""2, 3 and 4 gloo ranks. The scenarios are in rank_scenarios.py; each world is started once."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.rank_scenarios import SCENARIOS


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    @cache
    def run(size):
        directory = tmp_path_factory.mktemp("ranks")
        env = {**os.environ, "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
        env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        command = [sys.executable, "-m", "tests.support.rank_scenarios", directory]
        ranks = [
            subprocess.Popen([*command, str(rank), str(size)], env=env, cwd=REPOSITORY_ROOT)
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.wait(timeout=600)
        finally:
            for process in ranks:
                process.kill()
        return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(size)]

    return run


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_scenario(world, size, scenario):
    results = [rank.get(scenario, {"failure": "An earlier one failed."}) for rank in world(size)]
    failures = [result["failure"] for result in results if "failure" in result]
    assert not failures, "\n".join(failures)


def test_memory_grows_with_the_world_by_gather_and_not_on_the_ring(world):
    def peak(exchange, size):
        return max(rank[f"memory-{exchange}"]["value"] for rank in world(size))

    block = 64 * 256 * 4
    assert peak("ring", 4) < peak("ring", 3) + block / 10
    assert peak("gather", 4) > peak("gather", 3) + block
