"""Commands that write every kind of stored file, and a description of what they wrote."""

import csv
import json
import re
import sqlite3
import sys
import tarfile
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import onnx
import pyarrow.parquet
import pytest
import safetensors
import yaml

from tests.compatibility.interfaces import load_entry_points
from tests.support.hub_server import loopback_hub

ARCHIVE_PATH = Path(__file__).with_name("stored-0.2.1.tar.xz")
CONTRACT_PATH = Path(__file__).with_name("contract-0.2.1.json")
EMBEDDING_WIDTH = 16
TARGETS = "--target-fpr 0.3 --target-abstention 0.5"
LIMITS = "--margin 50 --flips 0.5"
COMMANDS = f"""
siglip-eval init data/rows.jsonl --out out/init/pool.yaml
siglip-eval pin test.yaml
siglip-eval run test.yaml --out out/scores
siglip-eval audit test.yaml --against dev.yaml --out out/audit
siglip-eval calibrate dev.yaml --test test.yaml --out out/calibration {TARGETS}
siglip-eval suite suite.yaml --out out/suite
siglip-eval split dev.yaml --out out/split
siglip-train init out/split --out out/init/finetune.yaml
siglip-train mine train.yaml --out out/mining
siglip-train run finetune.yaml --out out/training
siglip-train study study.yaml --out out/study
siglip-train study study.yaml --out out/study --repeat 1
siglip-train check --one-process --out out/check
siglip-eval run test.yaml --model out/training/final --out out/trained-scores
siglip-eval compare out/scores out/trained-scores --out out/comparison
siglip-pack build out/training/final --pool test.yaml --calibration dev.yaml --out out/package \
  {TARGETS} {LIMITS}
siglip-pack parity out/package --pool test.yaml --out out/parity
siglip-pack publish out/package lab/model --tag v1 --variant int8 --lock out/model.lock.json
siglip-pack canary out/model.lock.json --json out/canary-report.json
siglip-pack index test.yaml --model out/package --variant int8 --out out/index
"""
# For each file, a pattern of the key paths whose values depend on no floating-point arithmetic.
IDENTITY_KEYS = {
    "test.yaml": r"hash",
    "out/scores/result.json": r"pool\.hash|model\.\w+_hash|recipe\..*",
    "out/calibration/thresholds.json": r"pools\..*|model\.weights_hash|recipe\..*|precision",
    "out/split/split.json": r"(?!format_checksum).*",
    "out/training/run.json": r"config\..*",
    "out/training/manifest.json": r"content\..*",
    "out/training/phases/1-first/training.json": r"start_hash|data|parent\.weights_hash",
    "out/study/shared.json": r"config\..*",
    "out/study/design.json": r"arms\..*\.(key|settings\..*)|data\..*",
    "out/index/siglip_index.json": r"(ids|sha256s?|items)\..*",
}


def extract_archive(directory):
    """Extract the inputs, and under out/ and paused/ the files that 0.2.1 wrote from them."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return directory


def run_command(line):
    program, *arguments = line.split()
    with mock.patch.object(sys, "argv", [program, *arguments]), pytest.raises(SystemExit) as stop:
        load_entry_points()[program]()
    assert not stop.value.code, f"`{line}` exited with status {stop.value.code}."


@contextmanager
def enter_workspace(directory):
    """Work in `directory` with an empty cache and an empty loopback Hub, which is yielded."""
    with (
        pytest.MonkeyPatch.context() as patch,
        loopback_hub(directory / "hub", patch) as hub,
    ):
        patch.chdir(directory)
        patch.setenv("SIGLIP_CACHE", str(directory / "cache"))
        # Pillow's version is part of the image cache key.
        patch.setattr("PIL.__version__", "12.0.0")
        yield hub


def run_workflow():
    for line in COMMANDS.strip().splitlines():
        run_command(line)


def flatten_json(value, path=()):
    """Yield the path and value of each leaf. List indices are integers."""
    if isinstance(value, dict | list) and value:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_json(child, (*path, key))
    else:
        yield path, value


def read_document(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    return json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)


def read_keys(path):
    """Read a file's key paths, columns, tensor names, or graph inputs and outputs."""
    match path.suffix:
        case ".json" | ".jsonl" | ".yaml":
            return {
                ".".join("[]" if isinstance(key, int) else key for key in key_path[:depth])
                for key_path, _ in flatten_json(read_document(path))
                for depth in range(1, len(key_path) + 1)
            }
        case ".csv":
            return set(next(csv.reader(path.read_text(encoding="utf-8-sig").splitlines())))
        case ".parquet":
            return set(pyarrow.parquet.read_schema(path).names)
        case ".safetensors":
            with safetensors.safe_open(path, "numpy") as tensors:
                return set(tensors.keys())
        case ".onnx":
            graph = onnx.load(path).graph
            return {value.name for value in (*graph.input, *graph.output)}
    return set()


def describe_stored_keys(directory):
    """Map the name pattern of each file that the workflow wrote to its keys."""
    keys = {}
    for path in (*(directory / "out").rglob("*"), directory / "test.lock.json"):
        name = path.relative_to(directory).as_posix()
        if path.is_file() and not re.search(r"/\.|/work/", name):
            # Hashes, step numbers and seeds in names are values, not part of the format.
            pattern = re.sub(r"\b[0-9a-f]{8,}\b|(?<=-seed-)\d+", "*", name)
            own_keys = {re.sub(r"\b[0-9a-f]{10,}\b", "*", key) for key in read_keys(path)}
            keys.setdefault(pattern, set()).update(own_keys)
    return {pattern: sorted(keys[pattern]) for pattern in sorted(keys)}


def read_identities(directory, name):
    """Read the hashes and settings in the file `name` that later commands compare."""
    leaves = flatten_json(read_document(directory / name))
    values = {".".join(map(str, key_path)): value for key_path, value in leaves}
    return {key: value for key, value in values.items() if re.fullmatch(IDENTITY_KEYS[name], key)}


def read_embedding_cache_keys(cache_directory):
    """Map each cache file's name, a hash of the tower's identity, to the keys of its vectors."""
    keys = {}
    for path in sorted(cache_directory.glob("embeddings/*.sqlite")):
        with closing(sqlite3.connect(path)) as database:
            query = "SELECT hex(key) FROM entries WHERE length(value) = ? ORDER BY key"
            if rows := database.execute(query, [4 * EMBEDDING_WIDTH]).fetchall():
                keys[path.name] = [key for (key,) in rows]
    return keys
