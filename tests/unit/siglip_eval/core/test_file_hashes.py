"""File metadata is cached in the store, which is optional."""

import hashlib
from unittest.mock import Mock

import pytest

from siglip_eval.core import file_hashes


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGLIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(file_hashes, "_MIN_FILE_AGE_NANOSECONDS", -(10**9))
    (tmp_path / "weights").write_bytes(b"weights")
    return tmp_path / "weights"


@pytest.mark.parametrize("value", [False, [], {"bias": None}])
def test_value_is_computed_once_until_the_file_changes(path, value):
    compute = Mock(return_value=value)
    assert [file_hashes.memoize_by_file_stats("kind", [path], compute) for _ in range(2)] == [
        value,
        value,
    ]
    assert compute.call_count == 1
    path.write_bytes(b"other weights")
    file_hashes.memoize_by_file_stats("kind", [path], compute)
    assert compute.call_count == 2


def test_corrupt_or_unusable_cache_gives_the_correct_hash(path, tmp_path, monkeypatch):
    expected = hashlib.sha256(b"weights").hexdigest()
    file_hashes.hash_file(path)
    (database,) = tmp_path.glob("cache/hashes/*.sqlite")
    database.write_bytes(b"corrupt" * 1000)
    assert file_hashes.hash_file(path) == expected
    monkeypatch.setenv("SIGLIP_CACHE", str(path))
    assert file_hashes.hash_file(path) == expected
