import os

import pytest

from siglip_eval.core import parallel


@pytest.mark.parametrize(
    ("quota", "cores"),
    [
        (None, 64),
        ("max 100000\n", 64),
        ("200000 100000\n", 2),
        ("250000 100000\n", 3),
        ("5000 50000\n", 1),
        ("9900000 100000\n", 64),
    ],
)
def test_a_containers_quota_limits_the_cores(quota, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(parallel, "CPU_QUOTA_PATH", tmp_path / "cpu.max")
    if quota:
        parallel.CPU_QUOTA_PATH.write_text(quota)
    assert parallel.get_core_count() == cores
