"""Each command that writes, under kills, a full disk, a read-only folder and a second copy.

All of it happens in folders whose names have spaces, accents and signs that patterns and URLs use.
"""

import functools
import json
import os
import random
import shlex
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from tests.faults.folders import (
    AWKWARD,
    hashes,
    hidden_bytes,
    leftovers,
    read_only,
    refused,
    results,
    succeed,
)
from tests.support.hub_server import read_directory_files
from tests.support.packages import write_scene_pools

LOOSE = "--target-fpr 0.1 --target-abstention 0.5"
BUILD = "pack build {model} --pool {test} --variant float32 --out pack"
# An earlier command, and one that gives other files in the same place. Both exit 0.
COMMANDS = {
    "init": (None, "eval init {data}/scenes.jsonl --split test --out out/pool.yaml"),
    "run": (
        "eval run {test} --model {other} --out out",
        "eval run {test} --model {model} --out out",
    ),
    "compare": ("eval compare {b} {a} --out out", "eval compare {a} {b} --out out"),
    "suite": ("eval suite {data}/other.yaml --out out", "eval suite {data}/suite.yaml --out out"),
    "calibrate": (
        f"eval calibrate {{dev}} --test {{test}} --model {{other}} {LOOSE} --out out",
        f"eval calibrate {{dev}} --test {{test}} --model {{model}} {LOOSE} --out out",
    ),
    "audit": ("eval audit {dev} --out out", "eval audit {test} --out out"),
    "split": ("eval split {test} --out out", "eval split {data}/scenes.jsonl --out out"),
    "pin": (None, "eval pin pool.yaml"),
    "mine": (
        "train mine {test} --model {other} --out out",
        "train mine {test} --model {model} --out out",
    ),
    "index": (
        "pack index {test} --model {model} --out out",
        "pack index {data}/scenes.jsonl --model {model} --out out",
    ),
    "demo": ("eval demo --model {other} --out out", "eval demo --model {model} --out out"),
    "check": (
        "train check --one-process --dtype float64 --out out",
        "train check --one-process --out out",
    ),
    "train": (None, "train run {data}/train.yaml --out out"),
    "study": (None, "train study {data}/study.yaml --out out"),
    "build": (BUILD.replace("{model}", "{other}"), BUILD),
    "parity": (
        "pack parity {package} --pool {test} --images 2 --out out",
        "pack parity {package} --pool {test} --images 3 --out out",
    ),
}
SLOW = ("demo", "check", "train", "study", "build", "parity")
# These have several folders or steps, each of which stands by itself.
STEPWISE = ("demo", "train", "study", "index", "pin")
NO_ROOM = ("No space left", "Free some space")


def each_of(names, slow=(*SLOW, "suite", "calibrate", "mine")):
    """Three more write as `run` does, so they too are left to `make verify` by default."""
    marked = [pytest.param(name, marks=[pytest.mark.verify] * (name in slow)) for name in names]
    return pytest.mark.parametrize("name", marked)


each_command = each_of(COMMANDS, SLOW)


@pytest.fixture(scope="module")
def inputs(commands, tmp_path_factory, tiny_model):
    data = tmp_path_factory.mktemp("inputs") / AWKWARD
    dev, test = write_scene_pools(data)
    paths = {"data": data, "dev": dev, "test": test, "package": data / "pack"}
    for name, run, seed in (("model", "a", 0), ("other", "b", 1)):
        paths[name] = shutil.copytree(tiny_model(seed=seed), data / name)
        command = ["eval", "run", test, "--model", paths[name], "--out", run]
        assert commands.run(command, data).status == 0
        paths[run] = data / run
    commands.hub.add_repo("lab/tiny").commit(read_directory_files(paths["model"]))
    training = {
        "model": "model",
        "data": {"annotations": "scenes.jsonl", "split": "dev"},
        "test": "test.yaml",
        "recipe": {"steps": 4, "batch_size": 8, "warmup": 1},
        "precision": "float32",
        "runtime": {"workers": 0},
        "save": {"every_steps": 2},
    }
    parts = [{"name": "Objective", "compare": {"objective": ["softmax", "sigmoid"]}}]
    study = {key: training[key] for key in ("model", "recipe", "precision", "runtime")}
    configs = {
        "suite": {"models": ["model"], "pools": ["test.yaml"]},
        "other": {"models": [{"model": "other", "name": "model"}], "pools": ["test.yaml"]},
        "train": training,
        "hub-train": training | {"model": "lab/tiny"},
        "hub-suite": {"models": ["lab/tiny"], "pools": ["test.yaml"]},
        "study": {
            "base": study | {"data": "thirds.jsonl"},
            "search": {"lr": 1e-3},
            "parts": parts,
        },
    }
    rows = [json.loads(line) for line in (data / "scenes.jsonl").read_text().splitlines()]
    (data / "thirds.jsonl").write_text(
        "".join(json.dumps(row | {"split": _split_of(row)}) + "\n" for row in rows[:150])
    )
    for name, config in configs.items():
        (data / f"{name}.yaml").write_text(json.dumps(config))
    return paths


def _split_of(row):
    return ("train", "dev", "test")[int(row["image"][7:11]) % 3]


@pytest.fixture(scope="module")
def case(commands, inputs, tmp_path_factory):
    """A command's folder before and after an undisturbed run, and each state on the way."""

    def new_folder(source=None, parent=None):
        directory = (parent or tmp_path_factory.mktemp("work")) / AWKWARD
        if source:
            return shutil.copytree(source, directory)
        directory.mkdir()
        pool = {"data": {"annotations": str(inputs["data"] / "scenes.jsonl")}}
        (directory / "pool.yaml").write_text(
            f"data: {json.dumps(pool['data'], ensure_ascii=False)}\n"
        )
        return directory

    def words(command):
        return command and [word.format(**inputs) for word in shlex.split(command)]

    @functools.cache
    def prepare(name):
        earlier, command = map(words, COMMANDS[name])
        if name == "parity":
            succeed(commands.run(words(BUILD), inputs["data"]))
        before = new_folder()
        if earlier:
            succeed(commands.run(earlier, before))
        after = new_folder(before)
        succeed(commands.run(command, after, "watch", log := after.with_name("states")))
        steps = list(map(json.loads, log.read_text().splitlines()))
        return SimpleNamespace(
            earlier=earlier,
            command=command,
            before=before,
            after=after,
            steps=steps,
            new_folder=new_folder,
        )

    return prepare


def finishes(commands, case, folder, **environment):
    """The same command ends as if nothing had happened, and clears what was left."""
    done = commands.run(case.command, folder, **environment)
    if not (case.command[1] == "init" and "exists already" in done.said):
        succeed(done)
    assert results(folder) == results(case.after)
    # A kill just after a file has arrived leaves its empty lock, if it is never written again.
    assert not hidden_bytes(folder)
    assert not [*commands.temporary.glob("siglip-*")]


@each_command
def test_no_moment_mixes_two_runs_or_shows_half_a_file(case, name):
    case = case(name)
    old, new = hashes(case.before), hashes(case.after)
    states = [state for state in case.steps if state]
    assert old != new and states and not leftovers(case.after)
    for state in states:
        if name == "audit":
            # Pools rely on the lists, which only grow.
            assert state.pop("out/groups.csv") and state.pop("out/exclude.csv")
        if name not in STEPWISE:
            assert state.items() <= old.items() or state.items() <= new.items()
        elif name not in ("train", "study"):
            kept = {path: sha for path, sha in state.items() if path in new and ".sql" not in path}
            assert kept.items() <= old.items() | new.items()


@each_of(COMMANDS)
def test_a_rerun_finishes_after_a_kill_between_two_files(commands, case, name):
    case = case(name)
    directory = case.new_folder(case.before)
    arrival = 0 if name in ("init", "build", "index") else 1
    assert commands.run(case.command, directory, "kill", arrival, True).status == -signal.SIGKILL
    finishes(commands, case, directory)


@pytest.mark.parametrize("name", ["run", "mine", "audit", "split"])
def test_half_a_first_run_is_not_taken_for_anothers_files(commands, case, name):
    case = case(name)
    directory = case.new_folder()
    assert commands.run(case.earlier, directory, "kill", 1, True).status == -signal.SIGKILL
    succeed(commands.run(case.earlier, directory))
    assert results(directory) == results(case.before)


@pytest.mark.verify
@pytest.mark.parametrize("name", COMMANDS)
def test_a_rerun_finishes_after_kills_at_random_steps(commands, case, name):
    case, generator, kills = case(name), random.Random(name), 0
    for _ in range(2 if name in SLOW else 8):
        directory = case.new_folder(case.before)
        for step in generator.sample(range(len(case.steps)), 2):
            kills += commands.run(case.command, directory, "kill", step).status == -signal.SIGKILL
        finishes(commands, case, directory)
    assert kills


@each_of(COMMANDS)
def test_a_disk_that_fills_leaves_the_earlier_files(commands, case, name):
    case = case(name)
    directory = case.new_folder(case.before)
    largest = max((case.after / path).stat().st_size for path in hashes(case.after))
    if name == "init":
        largest = 20
    done = commands.run(case.command, directory, "fill_disk", largest * 3 // 4)
    refused(done, "File too large", "Free some space")
    assert not leftovers(directory)
    if name not in ("train", "study", "demo"):
        assert results(directory) == results(case.before)
    finishes(commands, case, directory)


@pytest.mark.verify
@pytest.mark.parametrize("name", COMMANDS)
def test_a_real_disk_fills_under_the_outputs(commands, case, name, disk):
    """Each library meets the kernel's own error, at a point that moves with the room left."""
    case = case(name)
    directory = case.new_folder(case.before, disk.folder)
    needed = sum((case.after / path).stat().st_size for path in hashes(case.after))
    for free in (0, needed // 3, needed * 2 // 3):
        disk.fill(free // 4096 * 4096)
        before, done = results(directory), commands.run(case.command, directory)
        if done.status or not free:
            refused(done, *NO_ROOM)
            assert name in STEPWISE or results(directory) == before
        assert not leftovers(directory)
    disk.fill(None)
    finishes(commands, case, directory)


@pytest.mark.verify
@pytest.mark.parametrize("name", ["run", "suite", "audit", "index", "train", "build", "parity"])
def test_a_real_disk_fills_under_the_cache_and_tmpdir(commands, case, name, disk):
    case = case(name)
    directory = case.new_folder(case.before)
    places = {"SIGLIP_CACHE": disk.folder / "cache", "TMPDIR": disk.folder}
    for free in (4096, 32768):
        disk.fill(free)
        if (done := commands.run(case.command, directory, **places)).status:
            refused(done, *NO_ROOM)
    disk.fill(None)
    finishes(commands, case, directory, **places)


@pytest.mark.verify
def test_the_two_rank_check_blames_no_loss_for_its_tmpdir(commands, disk, tmp_path):
    (temporary := disk.folder / AWKWARD).mkdir()
    disk.fill(4096)
    refused(commands.run(["train", "check"], tmp_path, TMPDIR=temporary), *NO_ROOM)
    disk.fill(None)
    succeed(commands.run(["train", "check"], tmp_path, TMPDIR=temporary))


@each_of(["run", "suite", "calibrate", "mine", "index", "demo", "train", "build"])
def test_a_warm_cache_serves_without_a_network(commands, inputs, name, tmp_path):
    line = COMMANDS[name][1].replace("{model}", "lab/tiny").replace("{data}/", "{data}/hub-")
    command = [word.format(**inputs) for word in line.replace("hub-scenes", "scenes").split()]
    ways = ["online", "closed port"] + ["HF_HUB_OFFLINE"] * (name == "run")
    for way in ways:
        (directory := tmp_path / way).mkdir()
        asked = len(commands.hub.requests)
        succeed(commands.run(command, directory, *["cut_network", way] * (way != "online")))
        assert (len(commands.hub.requests) > asked) == (way == "online")
        assert results(directory) == results(tmp_path / "online")


@each_command
def test_a_read_only_folder_is_refused(commands, case, name):
    case = case(name)
    directory = case.new_folder(case.before)
    with read_only(directory):
        done = commands.run(case.command, directory, "obey_permissions")
    refused(done, "Permission denied", "can be written to")
    assert hashes(directory) == hashes(case.before)


@each_of(COMMANDS)
def test_two_copies_leave_the_files_of_one(commands, case, name):
    case = case(name)
    directory = case.new_folder(case.before)
    arrival = 0 if name in ("init", "build") else 1
    both = commands.overtake(case.command, case.earlier or case.command, directory, arrival, True)
    if both[1].status:
        refused(both[1], "Another ", "exists already")
    succeed(both[0])
    assert not leftovers(directory)
    if name not in ("audit", "split"):
        assert results(directory) in (results(case.before), results(case.after))
    finishes(commands, case, directory)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@each_of(["run", "compare", "train"])
def test_a_name_in_latin_1_is_explained(commands, inputs, name, tmp_path):
    (link := tmp_path / os.fsdecode(b"caf\xe9")).symlink_to(inputs["data"])
    data = str(inputs["data"])
    words = [word.format(**inputs).replace(data, str(link)) for word in COMMANDS[name][1].split()]
    refused(commands.run(words, tmp_path), "is not in UTF-8")
    assert not leftovers(tmp_path)


def test_of_two_first_splits_only_one_is_kept(commands, case):
    case = case("split")
    directory = case.new_folder()
    late, early = commands.overtake([*case.earlier, "--seed", "5"], case.earlier, directory, 0)
    succeed(early)
    refused(late, "Another split")
    assert results(directory) == results(case.before)


@pytest.mark.parametrize("name", ["run", "calibrate"])
def test_a_warm_cache_serves_when_it_is_read_only(commands, case, name):
    case = case(name)
    directory = case.new_folder(case.before)
    shutil.rmtree(commands.cache / "pools", ignore_errors=True)
    with read_only(commands.cache):
        succeed(commands.run(case.command, directory, "obey_permissions"))
    assert results(directory) == results(case.after)
