"""Rejects ids that a spreadsheet has turned into scientific notation, round numbers or errors."""

import re
from collections.abc import Mapping
from itertools import islice

from siglip_eval.core.errors import InputError
from siglip_eval.data.cell_values import SPREADSHEET_ERROR_PATTERN

# '4e12' may be a hexadecimal id, and R writes 100000 as '1e+05' without loss.
_SCIENTIFIC_NOTATION = r"-?\d(?:[.,٫]\d+ ?[eEеЕ]\+?\d{1,3}|[EЕ]\+\d{2,3}|e\+[1-9]\d{1,2})(?:#\d+)?"
_DAMAGED_ID = re.compile(rf"(?m)^(?:{_SCIENTIFIC_NOTATION}|{SPREADSHEET_ERROR_PATTERN})$")
_LONG_NUMBER = re.compile(r"(?m)^([1-9]\d{11,}|[1-9]\d{0,2}(?:[^\w\n]\d{3}){3,})(?:[.,]00?)?$")
_NON_DIGIT = re.compile(r"\D")
# Excel displays 6 significant digits of a number with 12 or more, and stores 15.
_DISPLAYED_DIGITS = 6
_STORED_DIGITS = 15
_MIN_ZERO_COUNT = 6
_SAMPLE_SIZE = 1000


def validate_ids(field: str, locations: Mapping[str, str]) -> None:
    """Check that the values of an id field are intact.

    Args:
        field: The field's name, such as "item".
        locations: Each distinct value, with the file and row of one occurrence.

    Raises:
        InputError: A value is in scientific notation or is a spreadsheet error, or the long
            numbers among the values are rounded.
    """
    # One search over all values is several times faster than one search for each.
    text = "\n".join(locations)
    # Rounding affects most of a column, so a sample shows it. The step is odd for periodic data.
    sample = islice(locations, 0, None, len(locations) // _SAMPLE_SIZE | 1)
    damaged = _DAMAGED_ID.findall(text) or _find_rounded_ids("\n".join(sample))
    if damaged := [value for value in damaged if value in locations]:
        examples = ", ".join(map(repr, damaged[:5]))
        raise InputError(
            f"{locations[damaged[0]]}: the {field} is {damaged[0]!r}, which a spreadsheet has "
            f"rounded or replaced, so different ids may have become equal. Damaged values "
            f"include {examples}. Export the table again from its origin, with that "
            "column formatted as text. If the ids are intact, put a letter before each."
        )


def _find_rounded_ids(text: str) -> list[str]:
    numbers = {
        match[0]: match[1] if match[1].isdecimal() else _NON_DIGIT.sub("", match[1])
        for match in _LONG_NUMBER.finditer(text)
    }
    for digit_count, min_share in ((_DISPLAYED_DIGITS, 0.5), (_STORED_DIGITS, 0.99)):
        tails = {value: tail for value, digits in numbers.items() if (tail := digits[digit_count:])}
        rounded = [value for value, tail in tails.items() if not tail.strip("0")]
        # A few round values occur by chance, or at the start of a sequence.
        zero_count = sum(len(tails[value]) for value in rounded)
        if zero_count >= _MIN_ZERO_COUNT and len(rounded) > min_share * len(tails):
            return rounded
    return []
