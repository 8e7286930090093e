"""The tables of docs/limits.md."""

import re

from tests.support.paths import REPOSITORY_ROOT

_UNITS = {"MiB": 1 << 20, "GiB": 1 << 30}


def rows(*headings):
    """The cells of each row under these headings, by the first of them."""
    sections = (REPOSITORY_ROOT / "docs/limits.md").read_text(encoding="utf-8").split("\n## ")
    text = "".join(section for section in sections if section.partition("\n")[0] in headings)
    bodies = re.findall(r"^\|---.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    table = [line.split("|")[1:-1] for body in bodies for line in body.splitlines()]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in table}


def numbers(cell):
    """'256 MiB plus 100 times its size' gives 268435456 and 100."""
    found = re.findall(r"(\d[\d,]*)(?: (MiB|GiB))?", cell)
    return [int(digits.replace(",", "")) * _UNITS.get(unit, 1) for digits, unit in found]
