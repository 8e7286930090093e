"""The locks, scratch folders and flushes that every writer shares."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from siglip_eval.core.storage import write_text
from siglip_eval.core.temporary_files import acquire_file_lock, create_temporary_directory

KILLED = """
import os, signal
from siglip_eval.core.temporary_files import create_temporary_directory
with create_temporary_directory() as folder:
    (folder / "model.onnx").write_text("large")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_lock_has_one_holder_though_its_file_comes_and_goes(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    def add(_):
        with acquire_file_lock(tmp_path / ".lock"):
            seen = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(seen + 1))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(200)))
    assert counter.read_text() == "200"
    assert [*tmp_path.iterdir()] == [counter]


def test_a_killed_process_loses_its_create_temporary_directory_and_a_live_one_does_not(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with create_temporary_directory() as live:
        assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
        assert [*tmp_path.rglob("model.onnx")]
        with create_temporary_directory():
            assert live.is_dir() and not [*tmp_path.rglob("model.onnx")]
    assert not [*tmp_path.iterdir()]


def test_a_users_folder_of_a_like_name_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (mine := tmp_path / "siglip-scratch-runs").mkdir()
    with create_temporary_directory():
        assert mine.exists()


def test_content_is_flushed_before_it_has_its_name_and_the_folder_after(tmp_path, monkeypatch):
    path, flushed = tmp_path / "file", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.append((os.fstat(fd).st_ino, path.exists()))
    )
    write_text(path, "whole")
    assert flushed == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    (path := tmp_path / "pool.yaml").touch(0o600)
    write_text(path, "pinned")
    assert path.stat().st_mode & 0o777 == 0o600
