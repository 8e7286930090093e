"""Validating output paths before the work starts, so that no foreign file is replaced."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from siglip_eval.core.errors import InputError
from siglip_eval.core.storage import read_json_unverified


def validate_output_directory(
    directory: Path,
    marker: str,
    kind: str,
    outputs: Collection[str] = (),
    *,
    exclusive: bool = False,
) -> None:
    """Check that a command can write to a directory without replacing another program's files.

    Args:
        directory: The output directory, which need not exist.
        marker: The name of the JSON file that shows the directory to be this command's output.
        kind: The marker's 'format'.
        outputs: The names of the command's other files.
        exclusive: Whether the command owns the whole directory and reads the marker itself.
            Without a marker, only hidden files and `outputs` may then exist.

    Raises:
        InputError: The directory is not writable, or holds conflicting files.
    """
    validate_writable_directory(directory)
    # Listed before the marker is read: a concurrent writer creates the marker first.
    if exclusive:
        conflicts = sorted({path.name for path in directory.glob("[!.]*")}.difference(outputs))
        if conflicts and not (directory / marker).exists():
            raise InputError(
                f"{directory} is not empty: it holds other files, such as {conflicts[0]}, and no "
                f"{marker}. Choose another --out."
            )
    elif conflicts := [name for name in (marker, *outputs) if (directory / name).exists()]:
        try:
            read_json_unverified(directory / marker, kind)
        except InputError as error:
            raise InputError(
                f"{directory} holds a {conflicts[0]} that this release did not write. "
                "Choose another --out."
            ) from error


def validate_writable_directory(directory: Path) -> None:
    """Check that a directory is writable or can be created.

    Args:
        directory: The output directory.

    Raises:
        InputError: The directory, or its nearest existing ancestor, is a file or read-only.
    """
    if blocker := _find_unwritable_ancestor(directory):
        raise InputError(
            f"{blocker} is not a directory that can be written to. Choose another --out."
        )


def _find_unwritable_ancestor(directory: Path) -> Path | None:
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    return None if nearest.is_dir() and os.access(nearest, os.W_OK) else nearest


def validate_output_file(path: Path, description: str, read: Callable[[Path], object]) -> None:
    """Check, before the work starts, that writing a file would replace no unrelated file.

    Args:
        path: The output file, which need not exist.
        description: The kind of file, for error messages.
        read: Parses an existing file, and raises InputError if it is of another kind.

    Raises:
        InputError: `path` cannot be written as a regular file, or `read` rejects its content.
    """
    # Replacing /dev/stdout, which is a symlink, would break it for every other program.
    is_special = path.is_symlink() or (path.exists() and not path.is_file())
    if is_special or _find_unwritable_ancestor(path.parent):
        raise InputError(
            f"{path} cannot be written as a plain file. Choose another path for the {description}."
        )
    if path.exists() and path.stat().st_size:
        try:
            read(path)
        except InputError as error:
            raise InputError(
                f"{path} exists and is not a {description}, or is damaged. Delete it, or choose "
                "another path."
            ) from error
