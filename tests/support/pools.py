"""Pools whose vectors a test chooses, so that the right answer is known."""

import json

import numpy as np
from PIL import Image


def write_embedded_pool(directory, rows, images, texts, extra=""):
    """Write `rows` with a distinct picture for each image, and the vectors as the pool's model."""
    directory.mkdir(exist_ok=True)
    for number, name in enumerate(images):
        Image.new("RGB", (4, 4), (number % 256, number // 256, 0)).save(directory / f"{name}.png")
    rows = [row | {"image": f"{row['image']}.png", "image_id": row["image"]} for row in rows]
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    save_vectors(directory / "vectors.npz", images, texts)
    pool = directory / "pool.yaml"
    pool.write_text(
        f"model: vectors.npz\nresamples: 999\ndata:\n  annotations: rows.jsonl\n{extra}"
    )
    return pool


def save_vectors(path, images, texts):
    np.savez(
        path,
        image_ids=list(images),
        image_embeds=np.array(list(images.values()), float),
        texts=list(texts),
        text_embeds=np.array(list(texts.values()), float),
    )
    return path


def rewrite_rows(pool, change):
    """Pass each row of the scenes' manifest, with its number, through `change`."""
    manifest = pool.with_name("scenes.jsonl")
    rows = [change(*each) for each in enumerate(map(json.loads, manifest.read_text().splitlines()))]
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
