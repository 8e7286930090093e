import json
import re
from itertools import groupby

import pytest

from siglip_eval.core.storage import write_json
from siglip_eval.data.readers import read_rows, recipes
from siglip_eval.data.source import DataSource
from tests.support.data_samples import (
    create_named_png,
    get_load_error,
    load_source_pool,
    read_source_rows,
    write_sample_file,
    write_sample_images,
    write_sample_tar,
)

RECIPE = "coco-karpathy-test"
STANDARD = [
    {
        "image": "val2014/COCO_val2014_000000000042.png",
        "caption": ["A man's hat.\n", "Salt &amp; oil"],
    },
    {"image": "val2014/COCO_val2014_000000000073.png", "caption": ["A bus."]},
]
EXTRA_ENTRY = {"image": "val2014/COCO_val2014_000000000099.png", "caption": ["Spare"]}


@pytest.fixture
def small_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "RECIPE_DIRECTORY", tmp_path)
    rows = read_rows(
        DataSource(annotations=write_sample_file(tmp_path / "standard.json", STANDARD))
    )
    hashes = {
        recipes.hash_image_id(name): recipes.hash_captions(image_rows)
        for name, image_rows in groupby(rows, lambda row: row.image.name)
    }
    write_json(tmp_path / f"{RECIPE}.json", recipes.RECIPE_KIND, {"images": hashes})


def test_a_tokenized_superset_with_renamed_images_is_accepted(small_recipe, tmp_path):
    lines = [
        "42.png#0\tSalt & oil",
        "42.png#1\tA man 's hat .",
        "73.png#0\tA bus .",
        "9.png#0\tMore",
    ]
    names = ["train2017/000000000042.png", "val2017/000000000073.png"]
    pool = load_source_pool(
        annotations=write_sample_file(tmp_path / "all.token", "\n".join(lines)),
        images=write_sample_images(tmp_path / "coco", names),
        recipe=RECIPE,
    )
    assert sorted(image.ref.read() for image in pool.images) == sorted(map(create_named_png, names))
    assert "A man 's hat ." in [caption.text for caption in pool.captions]


def test_shards_without_ids_are_matched_by_captions(small_recipe, tmp_path):
    members = [("s0.png", create_named_png("a")), ("s0.txt", "A man's hat.\\n\nSalt &amp; oil")]
    members += [("s1.png", create_named_png("b")), ("s1.txt", "A bus.")]
    assert (
        len(
            read_source_rows(
                annotations=write_sample_tar(tmp_path / "0.tar", members), recipe=RECIPE
            )
        )
        == 3
    )


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (STANDARD[:1], "1 of its 2 images are not listed"),
        ([*STANDARD, EXTRA_ENTRY], "1 image not in the recipe: val2014/COCO_val2014_000000000099"),
        ([STANDARD[0], STANDARD[1] | {"caption": ["A car."]}], "1 image with other captions"),
        ([STANDARD[0], STANDARD[1] | {"caption": ["A bus."] * 2}], "1 image with other captions"),
        ([STANDARD[0], STANDARD[1] | {"image": EXTRA_ENTRY["image"]}], "1 of its 2 images"),
        ([*STANDARD, STANDARD[1] | {"image": "73.png"}], "listed twice: 73.png"),
    ],
)
def test_mismatched_pool_is_rejected(entries, message, small_recipe, tmp_path):
    path = write_sample_file(tmp_path / "test.json", entries)
    assert message in get_load_error(annotations=path, split="test", recipe=RECIPE)


@pytest.mark.parametrize(("name", "count"), [(RECIPE, 5000), ("flickr30k-test", 1000)])
def test_shipped_recipes_hold_hashes_only(name, count):
    hashes = json.loads((recipes.RECIPE_DIRECTORY / f"{name}.json").read_text())["images"]
    assert len(set(hashes.values())) == count
    assert all(re.fullmatch("[0-9a-f]{24}", key + value) for key, value in hashes.items())


def test_real_splits_match_their_own_recipe_only(real_data):
    coco = real_data / "formats" / "coco_karpathy_test.json"
    flickr = real_data / "formats" / "flickr30k_test.json"
    assert len(read_source_rows(annotations=coco, recipe=RECIPE)) == 25_010
    assert len(read_source_rows(annotations=flickr, recipe="flickr30k-test")) == 5000
    assert "5,000 of its 5,000" in get_load_error(annotations=flickr, recipe=RECIPE)
    val2017 = real_data / "coco500" / "captions.json"
    assert "of its 5,000 images are not listed" in get_load_error(
        annotations=val2017, recipe=RECIPE
    )
