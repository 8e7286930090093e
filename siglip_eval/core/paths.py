"""Path arguments."""

import os
from pathlib import Path

type PathInput = str | os.PathLike[str]


def expand_user(path: PathInput) -> Path:
    """Expand a leading '~'. Unlike `Path.expanduser`, accept a name such as '~draft.csv'.

    Args:
        path: A path from the user.

    Returns:
        The expanded path.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111
