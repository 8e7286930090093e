"""Directories, Parquet shards and WebDataset shards."""

import json

import pytest

from siglip_eval.core.errors import InputError
from siglip_eval.data.readers import (
    get_class_name,
    read_declared_classes,
    read_declared_templates,
    read_rows,
)
from siglip_eval.data.source import DataSource
from tests.support.data_samples import (
    create_embedded_image,
    create_named_png,
    get_load_error,
    load_source_pool,
    read_source_rows,
    write_sample_file,
    write_sample_images,
    write_sample_parquet,
    write_sample_tar,
)


def make_sample(key, **texts):
    return [
        (f"{key}.png", create_named_png(key)),
        *((f"{key}.{kind}", text) for kind, text in texts.items()),
    ]


def make_class_label(*names):
    return {"_type": "ClassLabel", "names": names}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cat/1.png", "dog/a/2.PNG"], [("", "cat"), ("", "dog")]),
        (["bus/1.png", "train/2.png"], [("", "bus"), ("", "train")]),
        (["set/images/cat/1.png", "set/images/dog/2.png"], [("", "cat"), ("", "dog")]),
        (["test/cat/1.png", "test/dog/2.png"], [("test", "cat"), ("test", "dog")]),
        (["Test/cat/1.png", "train/dog/2.png"], [("test", "cat"), ("train", "dog")]),
        (["test/1.png", "train/dog/2.png"], [("test", ""), ("train", "dog")]),
        (
            ["seg_test/seg_test/sea/1.png", "seg_train/seg_train/hill/2.png"],
            [("test", "sea"), ("train", "hill")],
        ),
        (["1.png", "2.png"], [("", ""), ("", "")]),
    ],
)
def test_directories_give_splits_and_classes(names, expected, tmp_path):
    write_sample_images(tmp_path, [*names, ".cache/3.png", "__MACOSX/4.png"])
    write_sample_file(tmp_path / "docs" / "about.txt", "Not an image")
    assert [(row.split, row.label) for row in read_source_rows(images=tmp_path)] == expected


def test_class_directories_are_declared_across_splits_in_order(tmp_path):
    write_sample_images(tmp_path, ["test/10/a.png", "train/2/b.png"])
    (tmp_path / "test" / "1").mkdir()
    assert read_declared_classes(DataSource(images=tmp_path, split="test")) == ["1", "2", "10"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cat/1.png", "dog/2.png", "3.png"], "outside the class directories:\n  3.png"),
        (["cat/1.png", "dog/2.heic"], "2.heic: it is not a readable"),
        (["1.png", "1.txt", "2.png"], "have no .txt caption, though others have:\n  2.png"),
        (["1.png", "1.txt", "2.txt"], "2.png: the file is missing"),
        (["notes.md"], "holds no images"),
    ],
)
def test_directory_images_are_never_dropped_silently(files, message, tmp_path):
    for name in files:
        write_sample_file(
            tmp_path / name, create_named_png(name) if name.endswith(".png") else "Some words"
        )
    assert message in get_load_error(images=tmp_path)


def test_symlink_loop_is_rejected(tmp_path):
    (write_sample_images(tmp_path / "cat") / "again").symlink_to(tmp_path / "cat")
    assert "directories deep" in get_load_error(images=tmp_path)


def test_imagefolder_splits_may_reuse_file_names(tmp_path):
    for split in ("train", "test"):
        write_sample_file(tmp_path / split / "1.png", create_named_png(split))
        write_sample_file(
            tmp_path / split / "metadata.csv", f"file_name,label\n1.png,{split} class\n"
        )
    bytes_by_id = {image.id: image.ref.read() for image in load_source_pool(images=tmp_path).images}
    assert bytes_by_id == {
        "train/1.png": create_named_png("train"),
        "test/1.png": create_named_png("test"),
    }


def test_class_labels_are_decoded_and_duplicate_names_stay_distinct(tmp_path):
    records = [
        {"img": create_embedded_image(f"{index}.png"), "kind": index} for index in (3, 0, 1, -1)
    ]
    features = {
        "img": {"_type": "Image"},
        "kind": make_class_label("missile", "cat", "dog", "missile"),
    }
    source = DataSource(annotations=write_sample_parquet(tmp_path / "a.parquet", records, features))
    classes = read_declared_classes(source)
    assert [get_class_name(label) for label in classes] == ["missile", "cat", "dog", "missile"]
    assert len(set(classes)) == 4
    assert [row.label for row in read_rows(source)] == [classes[3], classes[0], "cat", ""]


def test_one_of_several_class_columns_must_be_chosen(tmp_path):
    features = {"fine": make_class_label("oak", "rose"), "coarse": make_class_label("plant")}
    path = write_sample_parquet(
        tmp_path / "a.parquet",
        [{"image": create_embedded_image("a"), "fine": 1, "coarse": 0}],
        features,
    )
    assert "one of: fine, coarse" in get_load_error(annotations=path)
    assert read_source_rows(annotations=path, columns={"label": "fine"})[0].label == "rose"
    assert "has no column 'fin'" in get_load_error(annotations=path, columns={"label": "fin"})


def test_embedded_images_are_distinguished_by_content(tmp_path):
    same_path = [
        {"image": {"bytes": create_named_png(name), "path": "x.png"}, "label": "a"} for name in "ab"
    ]
    same_bytes = [
        {"image": create_embedded_image("c", path=False), "label": label} for label in "ab"
    ]
    pool = load_source_pool(
        annotations=write_sample_parquet(tmp_path / "a.parquet", same_path + same_bytes)
    )
    assert sorted(image.ref.read() for image in pool.images) == sorted(
        map(create_named_png, "abcc")
    )


def test_split_column_overrides_the_shard_name(tmp_path):
    records = [
        {"image": create_embedded_image(split), "caption": [split], "split": split}
        for split in ("train", "test")
    ]
    write_sample_parquet(tmp_path / "test" / "0000.parquet", records)
    for split in ("train", "test"):
        assert [row.caption for row in read_source_rows(annotations=tmp_path, split=split)] == [
            split
        ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test-00000-of-00002.parquet"], "1 of 2 are here"),
        (["de/test.parquet", "en/test.parquet"], "several data sets: de/test.parquet and en/"),
        (["all.parquet", "test.parquet"], "several data sets"),
    ],
)
def test_incomplete_or_mixed_shard_directory_is_rejected(names, message, tmp_path):
    for name in names:
        write_sample_parquet(
            tmp_path / name, [{"image": create_embedded_image(name), "caption": "A"}]
        )
    assert message in get_load_error(annotations=tmp_path)


def test_clip_benchmark_classification_layout(tmp_path):
    write_sample_file(tmp_path / "classnames.txt", "cat\nmissile\nunused\nmissile\n")
    write_sample_file(
        tmp_path / "zeroshot_classification_templates.txt", "a {c}.\nart of the {c}.\n"
    )
    write_sample_tar(
        tmp_path / "test" / "0.tar", make_sample("s0", cls="3") + make_sample("s1", cls="0")
    )
    write_sample_tar(
        tmp_path / "train" / "0.tar", make_sample("s0", cls="0") + make_sample("s1", cls="4")
    )
    source = DataSource(annotations=tmp_path, split="test")
    assert read_declared_classes(source) == [
        "cat",
        "missile [class 1]",
        "unused",
        "missile [class 3]",
    ]
    assert read_declared_templates(source) == ["a {c}.", "art of the {c}."]
    assert [row.label for row in read_rows(source)] == ["missile [class 3]", "cat"]
    assert "Valid values: test, train" in get_load_error(
        annotations=tmp_path / "*" / "0.tar", split="dev"
    )
    assert "numbered 0 to 3" in get_load_error(annotations=tmp_path, split="train")
    write_sample_file(tmp_path / "test" / "nshards.txt", "2\n")
    assert "says 2, and 1 are here" in get_load_error(annotations=tmp_path, split="test")


def test_shards_and_their_images_are_read_lazily(tmp_path):
    write_sample_tar(tmp_path / "008.tar", make_sample("a", txt="First"))
    write_sample_file(tmp_path / "009.tar", "damaged")
    rows = read_rows(DataSource(annotations=tmp_path / "{008..009}.tar"))
    first = next(rows)
    assert (first.caption, first.image.data, first.image.read()) == (
        "First",
        None,
        create_named_png("a"),
    )
    with pytest.raises(InputError, match=r"009\.tar is cut off"):
        next(rows)


def test_patterns_and_repeated_keys(tmp_path):
    for name in ("a-9", "a-10", "b-9", "b-10"):
        write_sample_tar(tmp_path / f"{name}.tar", make_sample("0", txt=name))
    pattern = tmp_path / "{b,a}-{9..10}.tar"
    assert [row.caption for row in read_source_rows(annotations=pattern)] == [
        "b-9",
        "b-10",
        "a-9",
        "a-10",
    ]
    assert len(load_source_pool(annotations=tmp_path / "a-*.tar").images) == 2
    assert "a-11.tar does not exist" in get_load_error(annotations=tmp_path / "a-{9..11}.tar")
    assert "limit of 100,000" in get_load_error(annotations=tmp_path / "{0..99999999999}.tar")


def test_img2dataset_fields_and_line_breaks_are_kept(tmp_path):
    metadata = json.dumps({"caption": "Two\nlines", "key": "0", "LICENSE": "CC0", "width": 1})
    members = [
        *make_sample("0", json=metadata, txt="Two\nlines"),
        ("0.mask.png", create_named_png("mask")),
    ]
    write_sample_tar(tmp_path / "00000.tar", members)
    write_sample_file(tmp_path / "00000.parquet", "its list of URLs")
    [row] = read_source_rows(annotations=tmp_path)
    assert (row.caption, row.license, row.image.read()) == (
        "Two\nlines",
        "CC0",
        create_named_png("0"),
    )


@pytest.mark.parametrize("length", [100, 600, 2048, 2100, 3590])
def test_truncated_shard_is_rejected_even_between_samples(length, tmp_path):
    path = write_sample_tar(
        tmp_path / "0.tar", make_sample("a", txt="A") + make_sample("b", txt="B")
    )
    write_sample_file(path, path.read_bytes()[:length])
    assert "cut off" in get_load_error(annotations=path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([*make_sample("a"), *make_sample("b"), ("a.txt", "A")], "tar --sort=name"),
        ([*make_sample("a", txt="A"), *make_sample("b")], "sample b: no caption or label"),
        (make_sample("a", txt=b"\xff"), "a.txt, line 1: the text is not UTF-8"),
        (make_sample("a", json="[1]"), "sample a: expected one JSON object"),
        (make_sample("a", npy=b"\x93NUMPY"), "multilabel"),
    ],
)
def test_bad_samples_are_named(members, message, tmp_path):
    assert message in get_load_error(annotations=write_sample_tar(tmp_path / "0.tar", members))
