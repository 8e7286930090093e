import os

import pytest
import yaml

from siglip_eval import InputError
from siglip_eval.data.discovery.pool_config import resolve_pool_config
from siglip_eval.data.poolfile import open_pool
from siglip_eval.data.starter import init_pool
from siglip_train.data.negatives import write_negatives
from tests.support.data_samples import (
    create_named_png,
    write_sample_csv,
    write_sample_file,
    write_sample_images,
    write_sample_parquet,
    write_sample_tar,
)

MANIFEST = "image,caption\n12.png,A cat\n"


def test_class_directories_get_the_test_split_and_a_template(tmp_path, siglip_eval_command):
    write_sample_images(tmp_path / "a", ["test/cat/1.png", "test/dog/2.png", "train/cat/3.png"])
    assert "siglip-eval run" in siglip_eval_command("init", tmp_path / "a").out
    moved = (tmp_path / "a").rename(tmp_path / "b") / "pool.yaml"
    assert yaml.safe_load(moved.read_text()) == {
        "model": "google/siglip-base-patch16-224",
        "data": {"format": "image-directories", "images": ".", "split": "test"},
        "zero_shot": {"templates": "photo"},
    }
    assert sorted(image.label for image in open_pool(moved)[1].images) == ["cat", "dog"]


def test_a_pattern_of_shards_keeps_its_templates_and_asks_for_class_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shard in "01":
        write_sample_tar(
            tmp_path / "set" / f"{shard}.tar",
            [("a.png", create_named_png(shard)), ("a.cls", shard)],
        )
    write_sample_file(tmp_path / "set" / "zeroshot_classification_templates.txt", "{c}: a sketch\n")
    with pytest.raises(InputError, match="--classes"):
        init_pool("set/{0..1}.tar")
    written = init_pool(
        "set/{0..1}.tar", classes=write_sample_file(tmp_path / "names.txt", "cat\ndog")
    )
    config, pool = open_pool(written)
    assert (config.zero_shot.templates, len(pool.images)) == (("{c}: a sketch",), 2)
    assert config.zero_shot.classes == tmp_path / "names.txt"


def test_nothing_is_overwritten(tmp_path, siglip_eval_command):
    write_sample_file(write_sample_images(tmp_path) / "m.csv", MANIFEST)
    existing_config = write_sample_file(tmp_path / "pool.yaml", "# mine")
    result = siglip_eval_command("init", tmp_path)
    assert (result.status, existing_config.read_text()) == (2, "# mine")
    assert "--out" in result.err


def test_read_only_data_is_not_modified(tmp_path, monkeypatch):
    data = write_sample_file(write_sample_images(tmp_path / "data") / "m.csv", MANIFEST).parent
    before = sorted(data.iterdir())
    monkeypatch.chdir(tmp_path)
    # Permission bits would not stop a test that runs as root.
    monkeypatch.setattr(os, "access", lambda path, _: path != data)
    for out, expected in ((None, "pool.yaml"), ("a/b", "a/b/pool.yaml"), ("c.yaml", "c.yaml")):
        assert init_pool(data, out).as_posix() == expected
        assert len(open_pool(expected)[1].images) == 1
    assert sorted(data.iterdir()) == before


def test_images_elsewhere_are_named(tmp_path, siglip_eval_command):
    path = write_sample_file(tmp_path / "set" / "m.csv", MANIFEST)
    photos = write_sample_images(tmp_path / "photos")
    assert "--images" in siglip_eval_command("init", path).err
    assert siglip_eval_command("init", path, "--images", photos).status == 0
    assert open_pool(path.with_name("pool.yaml"))[0].data.images == photos


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.csv": MANIFEST, "b.csv": MANIFEST}, [], "several annotation files"),
        ({"m.csv": MANIFEST, "a/12.png": "", "b/12.png": ""}, [], "Several directories hold"),
        ({"test.csv": "image,captoin\n12.png,A", "train.csv": MANIFEST}, [], "'captoin'"),
        ({"manifest.jsonl": "{", "a/1.png": "", "b/2.png": ""}, [], "not valid JSON"),
        ({"m.csv": MANIFEST}, ["--split", "test"], "names no splits"),
        ({"m.csv": MANIFEST}, ["--recipe", "flickr30k"], "Did you mean 'flickr30k-test'"),
        ({"m.csv": MANIFEST}, ["--recipe", "flickr30k-test"], "is not the pool of the recipe"),
        ({"notes.md": ""}, [], "holds no images"),
        ({}, [], "does not exist"),
    ],
)
def test_ambiguous_data_is_rejected_and_nothing_is_written(
    files, options, message, tmp_path, siglip_eval_command
):
    for name, content in files.items():
        write_sample_file(tmp_path / "set" / name, content)
    result = siglip_eval_command("init", tmp_path / "set", *options)
    assert result.status == 2
    assert message in result.err
    assert not list(tmp_path.rglob("*.yaml"))


def write_product_catalog(directory, header, separator=","):
    """Write a spreadsheet export, and photos in subdirectories that look like classes."""
    write_sample_images(directory / "photos", ["Été/1 a.png", "Été/1 b.png", "Toys/2.png"])
    rows = [header, "7,Été/1 a.png,A hat", "7,Été/1 b.png,Its brim", "8,Toys/2.png,A top"]
    write_sample_file(
        directory / "Export (1).csv", "\ufeff" + "\n".join(rows).replace(",", separator)
    )
    return directory


@pytest.mark.parametrize("header", ["SKU,Photo,Description", "Product ID,image,caption"])
def test_spreadsheet_headers_are_inferred_as_caption_and_item(header, tmp_path):
    _, pool = open_pool(init_pool(write_product_catalog(tmp_path, header)))
    assert sorted(caption.text for caption in pool.captions) == ["A hat", "A top", "Its brim"]
    assert sorted(image.item for image in pool.images) == ["7", "7", "8"]


LABELLED_RECORDS = [
    {"image": "1.png", "description": "A red hat", "label": "hat"},
    {"image": "2.png", "description": "A spinning top", "label": "toy"},
]


@pytest.mark.parametrize("name", ["rows.csv", "metadata.csv", "rows.json", "rows.parquet"])
def test_description_beside_a_label_is_the_caption(name, tmp_path):
    path = write_sample_images(tmp_path, ["1.png", "2.png"]) / name
    if path.suffix == ".csv":
        write_sample_csv(path, [list(LABELLED_RECORDS[0]), *map(dict.values, LABELLED_RECORDS)])
    else:
        (write_sample_file if path.suffix == ".json" else write_sample_parquet)(
            path, LABELLED_RECORDS
        )
    config, pool = open_pool(init_pool(tmp_path))
    assert config.data.columns == {"caption": "description"}
    assert sorted(caption.text for caption in pool.captions) == ["A red hat", "A spinning top"]
    assert {image.label for image in pool.images} == {"hat", "toy"}


@pytest.mark.parametrize("column", ["label", "item", "SKU"])
def test_several_caption_candidates_beside_a_tag_need_a_choice(column, tmp_path):
    text = f"image,description,alt_text,{column}\n1.png,A hat,Red felt,hat\n2.png,A top,Wood,toy\n"
    write_sample_file(write_sample_images(tmp_path, ["1.png", "2.png"]) / "rows.csv", text)
    with pytest.raises(InputError, match=r"(?s)caption=description.*caption=alt_text"):
        init_pool(tmp_path)
    assert not (tmp_path / "pool.yaml").exists()
    _, pool = open_pool(init_pool(tmp_path, columns={"caption": "alt_text"}))
    assert sorted(caption.text for caption in pool.captions) == ["Red felt", "Wood"]


def test_ignored_description_is_not_the_caption(tmp_path):
    write_sample_file(
        write_sample_images(tmp_path, ["1.png", "2.png"]) / "rows.json", LABELLED_RECORDS
    )
    assert open_pool(init_pool(tmp_path, ignore_columns=["description"]))[1].captions == []


def test_raw_data_gets_the_columns_that_init_selects(tmp_path):
    assert resolve_pool_config(
        write_product_catalog(tmp_path / "a", "SKU,image,caption")
    ).data.columns == {"item": "sku"}
    inferred_columns = resolve_pool_config(
        write_product_catalog(tmp_path / "b", "SKU,Photo,caption")
    ).data.columns
    assert inferred_columns == {"image": "photo", "item": "sku"}


def test_audit_output_is_not_read_as_annotations(tmp_path, siglip_eval_command):
    write_sample_images(tmp_path, ["Hats/1.png", "Toys/2.png"])
    (tmp_path / "Hats/copy.png").write_bytes((tmp_path / "Hats/1.png").read_bytes())
    assert siglip_eval_command("audit", tmp_path, "--out", tmp_path).status == 0
    groups = (tmp_path / "groups.csv").read_text()
    assert "copy.png" in groups
    # As a spreadsheet program saves it again.
    (tmp_path / "groups.csv").write_text(groups.replace(",", ";"), "utf-8-sig")
    assert siglip_eval_command("init", tmp_path).status == 0
    assert {image.label for image in open_pool(tmp_path / "pool.yaml")[1].images} == {
        "Hats",
        "Toys",
    }


def test_mined_negatives_are_not_taken_for_captions(tmp_path):
    write_sample_images(tmp_path, ["12.png"])
    write_sample_file(tmp_path / "captions.csv", "image,caption,format_version\n12.png,A cat,1\n")
    write_negatives(tmp_path / "negatives.csv", "", [])
    with (tmp_path / "negatives.csv").open("a") as file:
        file.write("12.png,A dog\n")
    assert resolve_pool_config(tmp_path).data.annotations == tmp_path / "captions.csv"


def test_unread_table_blocks_class_directories(tmp_path, siglip_eval_command):
    write_product_catalog(tmp_path, "Réf,Fichier,Libellé", ";")
    result = siglip_eval_command("init", tmp_path)
    assert result.status == 2 and "libellé" in result.err and "--column" in result.err
    assert siglip_eval_command("init", tmp_path, "--column", "Libellé").status == 2
    options = ("--column", "caption=Libellé", "--column", "item=Réf")
    assert siglip_eval_command("init", tmp_path, *options).status == 0
    assert len(open_pool(tmp_path / "pool.yaml")[1].captions) == 3
    assert "the one inside it" in siglip_eval_command("run", tmp_path).err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Export.xlsx", b"PK", "save it as CSV"),
        ("Export.csv", "image,caption\nToys/2.png,Café".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_table_that_cannot_be_opened_is_named(name, content, message, tmp_path):
    write_sample_images(tmp_path, ["Hats/1.png", "Toys/2.png"])
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        init_pool(tmp_path)
    (tmp_path / name).unlink()
    write_sample_file(tmp_path / "counts.csv", "class,count\nHats,1")
    assert len(open_pool(init_pool(tmp_path))[1].images) == 2


@pytest.mark.parametrize("name", ["captions.csv", "val.csv", "1.txt"])
def test_explicit_captions_take_precedence_over_inferred_columns(name, tmp_path):
    write_sample_images(tmp_path, ["1.png"])
    write_sample_file(tmp_path / name, "A hat" if name == "1.txt" else "image,caption\n1.png,A hat")
    write_sample_file(tmp_path / "stock.csv", "Photo,Description\n1.png,Sold out")
    assert [caption.text for caption in resolve_pool_config(tmp_path).load().captions] == ["A hat"]


def test_audit_rejects_a_directory_with_one_table_per_split(tmp_path, siglip_eval_command):
    data = write_sample_images(tmp_path / "data", ["1.png", "2.png"])
    write_sample_file(data / "train.csv", "image,caption\n1.png,A hat\n2.png,A top\n")
    write_sample_file(data / "test.csv", "image,caption\n1.png,A cap\n")
    for command in ("audit", "split"):
        rejected = siglip_eval_command(command, data, "--out", tmp_path / command)
        assert rejected.status == 2 and "train.csv" in rejected.err and "test.csv" in rejected.err
    arguments = (data / "test.csv", "--against", data / "train.csv", "--out", tmp_path / "audit")
    assert siglip_eval_command("audit", *arguments).status == 1
