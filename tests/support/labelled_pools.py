"""Small pools of labelled noise images."""

import json
import zlib

import numpy as np
from PIL import Image

LONG_TEXT = " ".join(["one two three"] * 20)
"""Exceeds the sequence length of every tiny model."""


def write_labelled_pool(directory, labels, **settings):
    """Write two images for each label and a pool.yaml with `settings`, and return its path."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(directory.name.encode()))
    rows = [{"image": f"{index}.png", "label": label} for index, label in enumerate(labels * 2)]
    for row in rows:
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            directory / row["image"]
        )
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    path = directory / "pool.yaml"
    content = {"data": {"annotations": "rows.jsonl"}, "resamples": 200} | settings
    path.write_text(json.dumps(content))
    return path
