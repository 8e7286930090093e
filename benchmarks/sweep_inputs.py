"""The inputs of sweep.py, drawn by code. `python benchmarks/sweep_inputs.py DIR/jpegs-500`."""

import contextlib
import io
import json
import os
import shutil
import string
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import siglip_eval

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
WIDTH, CAPTIONS_PER_IMAGE, MODEL = 768, 5, "../models-1/0"
_letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (5000, 5))
WORDS = ["".join(word) for word in _letters]


def draw(name: str) -> Path:
    """Fill the sibling directory `name` with the function and count that it names."""
    directory = Path("..", name).resolve()
    if not (directory / "drawn").exists():
        kind, count = name.split("-")
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        with contextlib.chdir(directory):
            globals()[kind](int(count))
        (directory / "drawn").touch()
    return directory


def write_images(names: list[str], width: int, height: int) -> None:
    """Blobs under fine grain, which compress about as a photo does."""
    grain = np.random.default_rng(0).integers(24, size=(height, width, 1), dtype=np.uint8)

    def save(number: int, name: str) -> None:
        blobs = np.random.default_rng(number).integers(200, size=(6, 8, 3), dtype=np.uint8)
        smooth = Image.fromarray(blobs).resize((width, height), Image.Resampling.BILINEAR)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(smooth + grain).save(name, quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(save, range(len(names)), names))


def write_pool(name: str, data: dict, **settings) -> None:
    Path(f"{name}.yaml").write_text(json.dumps({"model": MODEL, "data": data} | settings))


def write_captioned_pools(
    count: int, size: tuple[int, int], suffix: str, words: int, **settings
) -> list[dict]:
    """pool.yaml, with its halves as dev.yaml and test.yaml."""
    names = [f"images/{number}.{suffix}" for number in range(count)]
    write_images(names, *size)
    picks = np.random.default_rng(1).integers(len(WORDS), size=(count, CAPTIONS_PER_IMAGE, words))
    rows = [
        {"image": name, "caption": " ".join(WORDS[word] for word in caption)}
        for name, captions in zip(names, picks.tolist(), strict=True)
        for caption in captions
    ]
    half = len(rows) // 2
    for name, subset in {"pool": rows, "dev": rows[:half], "test": rows[half:]}.items():
        manifest = Path("rows.jsonl" if name == "pool" else f"{name}.jsonl")
        manifest.write_text("".join(json.dumps(row) + "\n" for row in subset))
        write_pool(name, {"annotations": manifest.name}, **settings)
    return rows


def nothing(_: int) -> None:
    Path("bad.yaml").write_text("modle: m\n")


def jpegs(count: int) -> None:
    write_captioned_pools(count, (640, 480), "jpg", 10)
    recipe = {"epochs": 1, "batch_size": 32}
    Path("train.yaml").write_text(
        json.dumps({"model": MODEL, "data": "rows.jsonl", "recipe": recipe})
    )


def photos(count: int) -> None:
    write_captioned_pools(count, (4000, 3000), "jpg", 10)


def essays(count: int) -> None:
    write_captioned_pools(count, (32, 32), "png", 300)


def classes(count: int) -> None:
    labels = WORDS[: min(1000, count // 2)]
    write_images(
        [f"images/{labels[number % len(labels)]}/{number}.png" for number in range(count)], 32, 32
    )
    templates = [f"{word} {{c}}" for word in WORDS[:18]]
    write_pool("pool", {"images": "images"}, zero_shot={"templates": templates})


def _borrow_jpegs(count: int) -> list[dict]:
    """One caption for each image. The floors read the loose files."""
    source = draw(f"jpegs-{count}")
    Path("images").symlink_to(source / "images")
    lines = (source / "rows.jsonl").read_text().splitlines(keepends=True)[::CAPTIONS_PER_IMAGE]
    Path("rows.jsonl").write_text("".join(lines))
    return list(map(json.loads, lines))


def parquet(count: int) -> None:
    import pyarrow.parquet

    rows = [
        row | {"image": {"bytes": Path(row["image"]).read_bytes(), "path": row["image"]}}
        for row in _borrow_jpegs(count)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet", row_group_size=100)
    write_pool("pool", {"annotations": "rows.parquet"})


def shards(count: int) -> None:
    with tarfile.open("rows.tar.gz", "w:gz", compresslevel=1) as archive:
        for number, row in enumerate(_borrow_jpegs(count)):
            archive.add(row["image"], f"{number}.jpg")
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(row["caption"])
            archive.addfile(member, io.BytesIO(row["caption"].encode()))
    write_pool("pool", {"annotations": "rows.tar.gz"})


def save_vectors(rows: list[dict], seed: int = 0) -> None:
    generator, names = (
        np.random.default_rng(seed),
        [row["image"] for row in rows[::CAPTIONS_PER_IMAGE]],
    )
    images = generator.standard_normal((len(names), WIDTH), np.float32)
    texts = generator.standard_normal((len(rows), WIDTH), np.float32)
    texts += 0.12 * images.repeat(CAPTIONS_PER_IMAGE, 0)
    captions = [row["caption"] for row in rows]
    np.savez("vectors.npz", image_ids=names, image_embeds=images, texts=captions, text_embeds=texts)


def vectors(count: int) -> None:
    save_vectors(write_captioned_pools(count, (32, 32), "png", 10, model="vectors.npz"))


def runs(count: int) -> None:
    """A baseline and `count` others, on 1,000 images."""
    rows = write_captioned_pools(1000, (32, 32), "png", 10, model="vectors.npz")
    for seed in range(count + 1):
        save_vectors(rows, seed)
        siglip_eval.run_pool("pool.yaml", out=f"runs/{seed}")


def models(count: int) -> None:
    """The tests' tiny SigLIP, with B/16's inputs: 224 pixels and 64 tokens."""
    from tests.support import tiny

    tiny.VISION |= {"image_size": 224, "patch_size": 56}
    tiny.SQUARE |= {"height": 224, "width": 224}
    tiny.TEXT |= {"max_position_embeddings": 64}
    for seed in range(count):
        Path(str(seed)).mkdir()
        directory = tiny.siglip(Path(str(seed)), seed)
        # A model_max_length below the model's text length is rejected.
        path = directory / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": 64}))
    write_captioned_pools(500, (640, 480), "jpg", 10)
    Path("suite.yaml").write_text(json.dumps({"models": list(range(count)), "pools": "pool.yaml"}))


def package(_: int) -> None:
    write_captioned_pools(200, (64, 64), "png", 10)
    siglip_eval.build_package(MODEL, "test.yaml", "package", variants=["float32"], license="mit")


def index(count: int) -> None:
    """Random vectors under the tiny package's name. Its own are too short to time a search."""
    from siglip_eval.checkpoints.identity import EncoderIdentity
    from siglip_eval.index.nearest import build_exact_index
    from siglip_eval.index.store import write_index

    described = siglip_eval.load_encoder("../package-1/package").describe()
    rows = np.random.default_rng(0).random((count, WIDTH), np.float32)
    rows -= 0.5
    rows /= np.sqrt(np.vecdot(rows, rows))[:, None]
    items = {str(number): f"{number:064x}" for number in range(count)}
    identity = EncoderIdentity.for_model(described)
    for name, subset in {"index": rows, "narrow": rows[:, :32].copy()}.items():
        searched = build_exact_index(subset), None, None
        write_index(Path(name), *searched, encoder=identity, items=items, thumbnails=False)


def study(steps: int) -> None:
    base = {"model": "tiny", "scenes": 100, "recipe": {"steps": steps, "batch_size": 16}}
    parts = [{"name": "Objective", "compare": {"objective": ["softmax", "sigmoid"]}}]
    Path("study.yaml").write_text(
        json.dumps({"base": base, "search": {"lr": [0.001]}, "parts": parts})
    )


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    os.environ["SIGLIP_CACHE"] = str(cache := output_directory.with_name("cache"))
    cache.mkdir(parents=True, exist_ok=True)
    os.chdir(cache)
    for name in ("models-1", "package-1", output_directory.name):
        draw(name)
