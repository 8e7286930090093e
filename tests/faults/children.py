"""Commands in processes that meet a fault. Each is forked from one that has done the imports."""

import ctypes
import json
import os
import resource
import signal
import socket
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from huggingface_hub import constants

from tests.faults.folders import hashes

PROGRAMS = {
    "eval": "siglip_eval.cli.eval",
    "pack": "siglip_eval.cli.pack",
    "train": "siglip_train.cli.app",
}
SLOW_IMPORTS = (
    *PROGRAMS.values(),
    "siglip_eval.pack.variant_builder",
    "siglip_eval.report.calibration_plots",
    "siglip_eval.index.update",
    "siglip_eval.tasks.audit",
    "siglip_eval.tasks.calibrate",
    "siglip_train.loss_check.run",
    "siglip_train.trainer.train",
    "torch._dynamo",
)


def at_each_step(action):
    """Call `action(event, path)` before each change that Python makes to the file system."""

    def hook(event, arguments):
        if event == "os.rename":
            action(event, Path(arguments[1]))
        elif event in ("os.mkdir", "os.remove", "os.rmdir") or (
            event == "open" and arguments[2] & os.O_CREAT and not isinstance(arguments[0], int)
        ):
            action(event, Path(arguments[0]))

    sys.addaudithook(hook)


def is_output(path):
    path = path.absolute()
    return path.is_relative_to(Path.cwd()) and not any(
        part.startswith(".") for part in path.relative_to(Path.cwd()).parts
    )


def at_step(number, action, arrivals_only=False):
    """An arrival is a file or folder taking its place among the outputs."""
    steps = iter(range(1 << 30))

    def count(event, path):
        counts = event == "os.rename" and is_output(path) if arrivals_only else True
        if counts and next(steps) == number:
            action()

    at_each_step(count)


def watch(log):
    """Note every state that a kill could leave the outputs in."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT)

    def note(event, path):
        state = hashes(Path.cwd()) if event != "os.mkdir" and is_output(path) else None
        os.write(descriptor, f"{json.dumps(state)}\n".encode())

    at_each_step(note)


def kill(*where):
    at_step(where[0], lambda: os.kill(os.getpid(), signal.SIGKILL), *where[1:])


def fill_disk(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def cut_network(how):
    if how == "HF_HUB_OFFLINE":
        constants.HF_HUB_OFFLINE = True
        return
    # A port that is ours, and on which nothing listens.
    (closed := socket.socket()).bind(("127.0.0.1", 0))
    address, template = f"http://127.0.0.1:{closed.getsockname()[1]}", "HUGGINGFACE_CO_URL_TEMPLATE"
    closed.detach()
    setattr(constants, template, getattr(constants, template).replace(constants.ENDPOINT, address))
    constants.ENDPOINT = address


def obey_permissions():
    """root ignores them until it gives up its capabilities."""
    if os.geteuid() == 0:
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0


def start(job, prepare=lambda: None):
    """Give the process and the pipe that its output comes by."""
    output, output_end = os.pipe()
    if process := os.fork():
        os.close(output_end)
        return process, output
    status = 0
    try:
        # A child that hangs must fail its test.
        signal.alarm(900)
        os.dup2(output_end, 1)
        os.dup2(output_end, 2)
        os.chdir(job["folder"])
        os.environ.update(job["environment"])
        tempfile.tempdir = None
        sys.argv = job["command"]
        sys.dont_write_bytecode = True
        prepare()
        if job["fault"]:
            globals()[job["fault"][0]](*job["fault"][1:])
        import_module(PROGRAMS[sys.argv[0]]).main()
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 70
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def finish(process, output):
    with os.fdopen(output, errors="replace") as pipe:
        said = pipe.read()
    return {"status": os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), "said": said}


def overtake(first, second, where):
    """The first stands still at `where`, until the second has ended or is waiting for it."""
    (stopped, stop), (released, release) = os.pipe(), os.pipe()

    def stand():
        os.write(stop, b"!")
        os.read(released, 1)

    def release_on_waiting():
        sleep = time.sleep
        time.sleep = lambda seconds: (os.write(release, b"!"), sleep(seconds))

    leader = start(first, lambda: at_step(where[0], stand, *where[1:]))
    os.close(stop)
    os.read(stopped, 1)
    overtaker = finish(*start(second, release_on_waiting))
    os.write(release, b"!")
    results = [finish(*leader), overtaker]
    for descriptor in (stopped, released, release):
        os.close(descriptor)
    return results


if __name__ == "__main__":
    for name in SLOW_IMPORTS:
        import_module(name)
    for line in sys.stdin:
        request = json.loads(line)
        answer = overtake(**request) if "where" in request else finish(*start(request))
        print(json.dumps(answer), flush=True)
