import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from siglip_eval import InputError, open_pool, run_pool
from siglip_eval.core.errors import ToolkitError
from siglip_eval.core.worker_processes import WorkerPool
from siglip_eval.data.entries import PoolImage
from siglip_eval.data.image_decoding import decode_image
from siglip_eval.data.image_files import map_image_files
from siglip_eval.data.rows import ImageRef
from siglip_eval.data.spool import Spool
from siglip_eval.models.pipeline import EmbeddingRequest, embed_all, open_model

UNGUARDED_SCRIPT = """
import os, socket, time
from siglip_eval.core import worker_processes
print("started")
worker_processes.MIN_CORE_COUNT = 1
socket.setdefaulttimeout(0.001)
with worker_processes.WorkerPool(10_000) as workers:
    print(workers.run(os.getpid), flush=True)
    time.sleep(60)
"""


def test_few_images_or_few_cores_start_no_worker(monkeypatch):
    for cores, images in ((64, 100), (2, 100_000)):
        monkeypatch.setattr(
            "siglip_eval.core.worker_processes.get_core_count", lambda cores=cores: cores
        )
        assert WorkerPool(images).run(os.getpid) == os.getpid()


def test_results_and_errors_propagate_and_the_worker_exits_with_the_block(decoding_children):
    with WorkerPool(100) as workers:
        child = workers.run(os.getpid)
        large = np.arange(3_000_000)
        assert np.array_equal(workers.run(np.negative, large), -large)
        with pytest.raises(InputError, match="the file is empty"):
            workers.run(decode_image, b"")
        os.kill(child, signal.SIGTERM)
        assert workers.run(os.getpid) == child != os.getpid()
    assert not psutil.pid_exists(child)


def test_a_killed_worker_raises_instead_of_hanging(decoding_children):
    with WorkerPool(100) as workers, pytest.raises(ToolkitError, match="has died"):
        workers.run(os.kill, workers.run(os.getpid), signal.SIGKILL)


@pytest.mark.multiprocess
def test_a_script_runs_once_and_its_workers_exit_with_it(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "started\n"
        child = int(script.stdout.readline())
        script.kill()
        start_time = time.monotonic()
        # The child holds this pipe too, so it ends only when both have gone.
        assert script.stdout.read() == ""
    assert child != script.pid and time.monotonic() - start_time < 30


def test_large_in_memory_images_are_sent_one_per_call(tmp_path):
    spool, calls = Spool(), []
    refs = [
        spool.add_image(ImageRef(str(index), tmp_path, data=bytes(3 << 20))) for index in range(64)
    ]
    workers = SimpleNamespace(
        run=lambda function, *arguments: calls.append(len(arguments[1])) or function(*arguments)
    )
    images = [PoolImage(ref.name, ref, "") for ref in refs]
    sizes, _ = map_image_files(images, lambda _, data: len(data), workers)
    assert list(sizes.values()) == [3 << 20] * 64 and calls == [1] * 64


def test_backends_are_released_when_a_pool_fails(scenes, tiny_model):
    Image.new("F", (2, 2), 900.0).save(next((scenes.parent / "images").iterdir()), "TIFF")
    model = open_model(tiny_model())
    assert embed_all([EmbeddingRequest(model, open_pool(scenes)[1].images, [])])[0]
    assert not model.encoder._backends


@pytest.mark.multiprocess
def test_workers_match_threads_and_report_bad_files(scenes, tiny_model, tmp_path, request):
    def score_pool():
        return run_pool(scenes, tiny_model(), out=tmp_path / "out", use_cache=False).result

    expected = score_pool()
    started = request.getfixturevalue("decoding_children")
    actual = score_pool()
    assert started
    assert all(actual[part] == expected[part] for part in ("retrieval", "histograms"))
    broken = next((scenes.parent / "images").iterdir())
    Image.new("F", (2, 2), 900.0).save(broken, "TIFF")
    with pytest.raises(InputError, match=broken.name):
        score_pool()
