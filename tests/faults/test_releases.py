"""Publishing and canaries under local faults. test_publish_faults.py covers Hub faults."""

import json
import shutil
import signal
import uuid

import pytest

from tests.faults.folders import AWKWARD, hashes, leftovers, read_only, refused, results, succeed
from tests.support.hub_server import read_directory_files

COMMANDS = {
    "publish": "pack publish {package} {new} --lock out/answer.json",
    "canary": "pack canary {stored} --variant int8 --json out/answer.json",
    "record": "pack canary record {stored} --out out/answer.json",
}
pytestmark = [pytest.mark.verify, pytest.mark.parametrize("name", COMMANDS)]


@pytest.fixture
def command(name, commands, tiny_package, tmp_path):
    package = shutil.copytree(tiny_package, tmp_path / "input" / AWKWARD)
    stored, new = (f"lab/{uuid.uuid4().hex}" for _ in range(2))
    commit = commands.hub.add_repo(stored).commit(read_directory_files(package))
    names = {"package": package, "stored": f"{stored}@{commit}", "new": new}
    return [word.format(**names) for word in COMMANDS[name].split()]


def whole(commands, directory):
    assert json.loads((directory / "out/answer.json").read_text())["format_version"] == 1
    assert not leftovers(directory) and not [*commands.temporary.glob("siglip-*")]


def test_a_kill_or_a_second_copy_leaves_one_whole_file(commands, command, tmp_path):
    (directory := tmp_path / AWKWARD).mkdir()
    assert commands.run(command, directory, "kill", 0, True).status == -signal.SIGKILL
    assert not hashes(directory) and leftovers(directory)
    for done in commands.overtake(command, command, directory, 0, True):
        succeed(done)
    whole(commands, directory)


def test_a_full_disk_is_no_verdict_on_the_model(commands, command, disk):
    (directory := disk.folder / AWKWARD).mkdir()
    disk.fill(4096)
    refused(commands.run(command, directory, TMPDIR=disk.folder), "No space left")
    disk.fill(0)
    refused(commands.run(command, directory), "No space left")
    assert not results(directory)
    disk.fill(None)
    succeed(commands.run(command, directory))
    whole(commands, directory)


def test_a_read_only_folder_is_refused_before_the_hub_changes(commands, command, tmp_path):
    repos = set(commands.hub.repos)
    with read_only(tmp_path):
        refused(commands.run(command, tmp_path, "obey_permissions"), "cannot be written")
    assert set(commands.hub.repos) == repos
