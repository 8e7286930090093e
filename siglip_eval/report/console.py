"""Printing to the terminal, where users' text must not become markup or control codes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from siglip_eval.core.terminal import sanitize_text as sanitize_text

_UNLIMITED_WIDTH = 10_000


def print_text(text: str) -> None:
    """Print text with control characters sanitized.

    Args:
        text: The text to print.
    """
    print(sanitize_text(text))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose cells are never interpreted as markup.

    Args:
        title: The line above the table.
        header: The column names.
        rows: The cells of each row.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(sanitize_text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    print_text(f"\n{title}")
    # In a log there is no edge to wrap at.
    width = None if Console().is_terminal else _UNLIMITED_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
