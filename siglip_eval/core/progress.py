"""Progress on standard error: a bar in a terminal, and periodic lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as rich_progress
from rich.console import Console

from siglip_eval.core.terminal import sanitize_text

_LOG_INTERVAL_SECONDS = 10


@contextmanager
def track_progress(
    label: str, total: int, show_progress: bool = True
) -> Iterator[Callable[[int], None]]:
    """Display the progress and remaining time of a task.

    Args:
        label: The task's name.
        total: The number of items.
        show_progress: If False, nothing is displayed.

    Yields:
        A function to call with the number of newly completed items.
    """
    if not (show_progress and total):
        yield lambda _: None
    elif sys.stderr.isatty():
        with rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=2,
        ) as bar:
            task = bar.add_task(sanitize_text(label), total=total)
            yield lambda count: bar.advance(task, count)
    else:
        yield _create_line_printer(label, total)


def print_progress(message: str) -> None:
    """Print a line of the progress output that a caller requested with `show_progress`.

    Args:
        message: The line. Control codes in it are replaced.
    """
    print(sanitize_text(message), file=sys.stderr)


def _create_line_printer(label: str, total: int) -> Callable[[int], None]:
    start_time = last_line = time.monotonic()
    done = 0

    def advance_progress(count: int) -> None:
        nonlocal done, last_line
        done += count
        now = time.monotonic()
        if done == total:
            print_progress(f"{label}: {total:,} in {now - start_time:.1f} s")
        elif done and now - last_line >= _LOG_INTERVAL_SECONDS:
            last_line = now
            remaining_seconds = (now - start_time) * (total - done) / done
            print_progress(f"{label}: {done:,} of {total:,}, {remaining_seconds:.0f} s left")

    return advance_progress
