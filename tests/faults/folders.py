"""What a folder of outputs holds."""

import hashlib
import json
import re
from contextlib import contextmanager
from pathlib import Path

AWKWARD = "déjà vu [1] {a,b} #%3F? 写真"
# These differ between two undisturbed runs.
TIMED_FILES = re.compile(
    r"(report|curves)\.html|records\.jsonl|\.sqlite$|^pack/(README.md|results.json|siglip_|figures)"
)
TIMED_KEYS = re.compile(
    "seconds|timing|per_second|memory_bytes|megabytes|^(id|run|embedded|format_checksum)$"
)


def visible_files(directory):
    found = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {name: path for name, path in found.items() if path.is_file() and "/." not in f"/{name}"}


def hashes(directory):
    files = visible_files(directory)
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}


def leftovers(directory):
    return sorted(path.name for path in directory.rglob(".*"))


def hidden_bytes(directory):
    hidden = set(filter(Path.is_file, directory.rglob("*"))) - set(
        visible_files(directory).values()
    )
    return sum(path.stat().st_size for path in hidden)


def results(directory):
    """Each file's content, less what depends on the clock or on where `folder` is."""

    def untimed(pairs):
        return {key: value for key, value in pairs if not TIMED_KEYS.search(key)}

    found = hashes(directory)
    for name in found:
        if TIMED_FILES.search(name):
            found[name] = "timed"
        elif name.endswith(".json"):
            text = (directory / name).read_text(encoding="utf-8").replace(str(directory), "")
            found[name] = json.loads(text, object_pairs_hook=untimed)
        elif name.endswith(".safetensors"):
            # The order of the header's keys is random.
            data = (directory / name).read_bytes()
            end = 8 + int.from_bytes(data[:8], "little")
            found[name] = json.loads(data[8:end]), hashlib.sha256(data[end:]).hexdigest()
    return found


def succeed(done):
    assert done.status == 0, done.said


def refused(done, *causes):
    assert done.status == 2 and "Traceback" not in done.said, done.said
    assert any(cause in done.said for cause in causes), done.said


@contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)
