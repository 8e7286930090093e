"""Files that a release stored, and the data behind them, whose bytes depend on no library."""

import hashlib
import json
import tarfile
from pathlib import Path

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200), "grey": (99, 99, 99)}
SIZES = {"train": 16, "dev": 60, "test": 12}


def _write_inputs(folder):
    rows = []
    (folder / "images").mkdir()
    for split, size in SIZES.items():
        for number in range(size):
            name, colour = f"{split}{number}", list(COLOURS)[number % len(COLOURS)]
            noise = hashlib.shake_128(name.encode()).digest(8 * 8 * 3)
            pixels = bytes(COLOURS[colour][place % 3] + n % 56 for place, n in enumerate(noise))
            (folder / f"images/{name}.ppm").write_bytes(b"P6 8 8 255\n" + pixels)
            row = {"image": f"images/{name}.ppm", "caption": f"{colour} {name}", "split": split}
            rows.append(json.dumps(row) + "\n")
    (folder / "rows.jsonl").write_text("".join(rows))


def unpack(folder):
    """The first release (commit 0f84b29) stored these. Only their absolute paths were cut short.

    Never write them again with newer code: add another archive.
    """
    with tarfile.open(Path(__file__).with_name("stored.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    _write_inputs(folder)
    return folder
