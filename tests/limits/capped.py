"""Caps on memory and CPU time, and a command run under them in a new process."""

import contextlib
import io
import os
import resource
import sys
from importlib import import_module
from pathlib import Path

import psutil
import pyarrow

SPARE_BYTES = 1 << 30
CPU_SECONDS = 20
PROGRAMS = {
    "eval": "siglip_eval.cli.eval",
    "pack": "siglip_eval.cli.pack",
    "train": "siglip_train.cli.app",
}


def cap(process_id):
    """CPU time stands in for speed: a busy machine does not change it."""
    process = psutil.Process(process_id)
    for kind, most in (
        (resource.RLIMIT_DATA, process.memory_info().data + SPARE_BYTES),
        (resource.RLIMIT_CPU, int(sum(process.cpu_times()[:2])) + CPU_SECONDS),
    ):
        process.rlimit(kind, (most, most))


@contextlib.contextmanager
def spare_memory():
    """A cap on this process, lifted afterwards. It has room for the stacks of many threads."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = psutil.Process().memory_info().data + 3 * SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def run(directory, command):
    """The exit status is the process's own, and the message is left in stderr.txt."""
    os.chdir(directory)
    os.environ |= {"SIGLIP_CACHE": str(directory / "cache"), "HF_HUB_OFFLINE": "1"}
    # Arrow's own allocator reserves a gibibyte at once, and each thread reserves a stack.
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    pyarrow.set_cpu_count(2)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    sys.argv = command.split()
    cap(os.getpid())
    with (
        Path("stderr.txt").open("w") as errors,
        contextlib.redirect_stderr(errors),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        import_module(PROGRAMS[sys.argv[0]]).main()
