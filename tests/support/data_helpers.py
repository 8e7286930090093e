"""Training data whose pixels say which image they are."""

import io
import json
import random

import numpy as np
from PIL import Image

from siglip_eval.checkpoints.preprocessing.image_recipe import ImageRecipe
from siglip_train.data.config import TrainingSource
from siglip_train.data.loader import iter_batches
from siglip_train.data.mixture import open_mixture
from tests.support.data_samples import write_sample_file, write_sample_jsonl, write_sample_tar

IMAGE_RECIPE = ImageRecipe("squash", 8, None, 4, "bilinear", 1 / 255, (0.5,) * 3, (0.5,) * 3)


class ByteTextRecipe:
    """A text recipe that can be read back. Like real ones, it gives some texts the same ids."""

    def encode(self, texts):
        rows = [list(text.lower().encode().ljust(40)[:40]) for text in texts]
        return np.array(rows, np.int32)


def image_to_bytes(image, kind="PNG", **options):
    stored = io.BytesIO()
    image.save(stored, kind, **options)
    return stored.getvalue()


def create_flat_png(number):
    return image_to_bytes(Image.new("RGB", (6, 4), (number % 256, number // 256, 0)))


def create_textured_image(number, side=96):
    coarse = np.random.default_rng(number).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def create_corrupt_jpeg():
    """A JPEG whose header and end marker are whole, and that does not decode."""
    data = bytearray(image_to_bytes(create_textured_image(0), "JPEG"))
    table = data.index(b"\xff\xc4")
    data[table + 5 : table + 21] = b"\xff" * 16
    return bytes(data)


def create_manifest_source(directory, rows, draw=create_flat_png, **keys):
    """Each row's `image` is the number of its picture. `file` gives that picture another name."""
    records = []
    for row in rows:
        name = f"{row.get('file', row['image'])}.png"
        write_sample_file(directory / name, draw(row["image"]))
        records.append({key: row[key] for key in row if key != "file"} | {"image": name})
    return TrainingSource(annotations=write_sample_jsonl(directory / "rows.jsonl", records), **keys)


def create_plain_rows(numbers, captions=1):
    return [
        {"image": number, "caption": [f"image {number} text {index}" for index in range(captions)]}
        for number in numbers
    ]


def create_shard_source(directory, rows, size, draw=create_flat_png, suffix=".tar", **keys):
    for start in range(0, len(rows), size):
        members = []
        for key, row in enumerate(rows[start : start + size], start):
            fields = {name: value for name, value in row.items() if name not in ("image", "file")}
            members += [(f"{key}.png", draw(row["image"])), (f"{key}.json", json.dumps(fields))]
        write_sample_tar(directory / f"{start // size:03}{suffix}", members)
    return TrainingSource(annotations=directory, **keys)


def shuffle_test_rows(rows):
    return random.Random(0).sample(rows, len(rows))


def load_test_batches(data, steps, batch_size, **options):
    mixture = open_mixture([data]) if isinstance(data, TrainingSource) else data
    options = {"image_recipe": IMAGE_RECIPE, "text_recipe": ByteTextRecipe(), "seed": 0} | options
    steps = range(steps) if isinstance(steps, int) else steps
    return list(iter_batches(mixture, batch_size=batch_size, steps=steps, **options))


def decode_image_numbers(*loaded):
    return [red + 256 * green for b in loaded for red, green, _ in b.images[:, 0, 0].tolist()]


def decode_batch_texts(*loaded):
    return [bytes(row).decode().strip() for batch in loaded for row in batch.texts.tolist()]


def get_batch_contents(batch):
    labels = {name: values.tolist() for name, values in batch.labels.items()}
    return batch.images.tolist(), batch.texts.tolist(), labels, batch.exposure
