"""Given 0.2.1's inputs, the commands still write all of its keys, and the same identity hashes."""

import shutil

import pytest

import siglip_eval
from tests.compatibility import workflow

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = workflow.extract_archive(tmp_path_factory.mktemp("workflow"))
    shutil.rmtree(directory / "out")
    (directory / "test.lock.json").unlink()
    pool_path = directory / "test.yaml"
    pool_path.write_text(pool_path.read_text().partition("hash:")[0])
    with workflow.enter_workspace(directory):
        workflow.run_workflow()
    return directory


def test_every_file_is_written_with_every_key(contract, workspace):
    actual, expected = workflow.describe_stored_keys(workspace), contract["stored_keys"]
    assert sorted(expected.keys() - actual.keys()) == []
    missing_keys = [
        f"{pattern}: {key}"
        for pattern, keys in expected.items()
        for key in sorted(set(keys).difference(actual[pattern]))
    ]
    assert missing_keys == []


@pytest.mark.parametrize("name", workflow.IDENTITY_KEYS)
def test_identity_hashes_and_settings_are_unchanged(name, contract, workspace):
    actual, expected = workflow.read_identities(workspace, name), contract["identities"][name]
    assert expected
    assert {key: actual.get(key, "<missing>") for key in expected} == expected


def test_tower_identities_and_cache_keys_are_unchanged(contract, tmp_path):
    with workflow.enter_workspace(workflow.extract_archive(tmp_path)):
        siglip_eval.run_pool("test.yaml")
    assert workflow.read_embedding_cache_keys(tmp_path / "cache") == contract["cache_keys"]
