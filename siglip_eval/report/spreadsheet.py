"""CSV files that are safe to open in a spreadsheet: users' text never becomes a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from siglip_eval.core.storage import write_text

# Some programs trim a cell before they look at it, and some accept the full-width signs.
_STARTS_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff]*[=+\-@＝＋－＠]")
# Where the list separator is a semicolon, a comma-separated line is split there instead.
_LATER_FORMULA = re.compile(r"([;\t\r\n])(?=[ \"]*[=+\-@])")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file, escaping text that a spreadsheet could read as a formula.

    Args:
        path: The file to write.
        header: The column names.
        rows: The cells of each row. Pass numbers as numbers, or negative ones are escaped.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_formula, header))
    writer.writerows(map(escape_formula, row) for row in rows)
    write_text(path, buffer.getvalue())


def escape_formula(cell: object) -> object:
    """Escape a cell against CSV formula injection.

    Args:
        cell: Any value.

    Returns:
        A number or None unchanged; otherwise text with an apostrophe before any formula start.
    """
    if cell is None or isinstance(cell, int | float):
        return cell
    text = _LATER_FORMULA.sub(r"\1'", str(cell))
    return f"'{text}" if _STARTS_FORMULA.match(text) else text
