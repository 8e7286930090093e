"""A lock file: one variant of one published commit, for a consumer to load."""

from pathlib import Path
from typing import Any

from siglip_eval.checkpoints.files import ModelFiles, is_model_file
from siglip_eval.checkpoints.formats.package import MANIFEST_FILE
from siglip_eval.core.errors import CheckFailed, InputError
from siglip_eval.core.file_hashes import hash_file
from siglip_eval.core.hub import is_commit
from siglip_eval.core.paths import PathInput, expand_user
from siglip_eval.core.storage import read_json

KIND = "lock"


def is_lock_file(model: PathInput) -> bool:
    """Check whether a model argument names a lock file.

    Args:
        model: A path or a Hub id.

    Returns:
        Whether it is an existing file that is not named like one of a model's files.
    """
    return expand_user(model).is_file() and not is_model_file(Path(model))


def read_lock(path: Path) -> dict[str, Any]:
    """Read and validate a lock file.

    Args:
        path: The lock file.

    Returns:
        Its content, including `repo`, `commit`, `variant` and `manifest_sha256`.

    Raises:
        InputError: If a key is missing, or `commit` is not a full commit hash.
    """
    lock = read_json(expand_user(path), KIND)
    for key in ("repo", "commit", "variant", "manifest_sha256"):
        if not (isinstance(lock.get(key), str) and lock[key]):
            raise InputError(f"{path} has no '{key}'. Publish again to regenerate it.")
    if not is_commit(lock["commit"]):
        raise InputError(f"{path} must name a full commit hash, but has commit='{lock['commit']}'.")
    return lock


def open_locked_files(lock: dict[str, Any]) -> ModelFiles:
    """Open the package that a lock file pins.

    Args:
        lock: The result of `read_lock`.

    Returns:
        The package's files at the pinned commit.

    Raises:
        CheckFailed: If the manifest is missing or its hash differs from `manifest_sha256`.
    """
    files = ModelFiles(f"{lock['repo']}@{lock['commit']}")
    if files.manifest is None or hash_file(files.path(MANIFEST_FILE)) != lock["manifest_sha256"]:
        raise CheckFailed(
            f"{files.name} does not hold the {MANIFEST_FILE} that the lock file names. Clear it "
            "from the Hub cache and try again, and check HF_ENDPOINT."
        )
    return files
