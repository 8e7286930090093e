"""Class lists with ids are matched by id, and ids stay out of prompts."""

from pathlib import Path

import pytest

from siglip_eval import InputError
from siglip_eval.data.poolfile import PoolConfig
from siglip_eval.data.prompts import build_class_prompts
from siglip_train.data.config import TrainingSource
from siglip_train.data.samples import SampleCounts, build_label_prompts
from tests.support.data_samples import (
    create_named_png,
    read_source_rows,
    write_sample_file,
    write_sample_tar,
)

WNIDS = ["n01000001", "n01000002", "n01000003"]
NUMBERS = ["0", "1", "2"]
NAMES = ["cat", "sea lion", "dog"]


def build_prompts(directory, labels, classes=None, templates="name"):
    """Return the first prompt of each label."""
    annotations = write_sample_file(directory / "rows.csv", "image,label\n")
    zero_shot = {"templates": [templates]}
    if classes is not None:
        name = "classes.txt" if isinstance(classes, str) else "classes.json"
        zero_shot["classes"] = write_sample_file(directory / name, classes)
    config = PoolConfig(data={"annotations": annotations}, zero_shot=zero_shot)
    prompts = build_class_prompts(config, sorted(labels), Path("pool.yaml"))
    return [prompts.texts[prompts.class_of_label[label]][0] for label in labels]


@pytest.mark.parametrize("labels", [WNIDS, NUMBERS, ["1", "5", "90"], ["00", "01", "02"]])
@pytest.mark.parametrize(
    "line",
    [
        *("{id} {name}", "{id}\t{name}", "{id},{name}", '"{id}";"{name}"', "{id}: '{name}',"),
        *("{id}. {name}", "{id} - {name}", "{name} {id}", "{name},{id}", "{name} ({id})"),
    ],
)
@pytest.mark.parametrize("header", ["", "class_id,name\n"])
def test_shuffled_lines_are_matched_by_id(labels, line, header, tmp_path):
    lines = [line.format(id=labels[index], name=NAMES[index]) for index in (2, 0, 1)]
    assert build_prompts(tmp_path, labels, header + "\n".join(lines)) == NAMES


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (WNIDS, "n01000003 1 dog\nn01000001 2 cat\nn01000002 3 sea_lion"),
        (WNIDS, {"0": [WNIDS[2], "dog"], "1": [WNIDS[0], "cat"], "2": [WNIDS[1], "sea_lion"]}),
        (NUMBERS, {"dog": 2, "cat": 0, "sea lion": 1}),
        (NUMBERS, "id,name,\n2.0,dog,\n,,\n0.0,cat,\n1.0,sea lion,"),
        (NUMBERS, ["2 dog", "0 cat", "1 sea lion"]),
        (["AX-1", "AX-2", "BX-1"], "BX-1 dog\nAX-1 cat\nAX-2 sea lion"),
        (["ct", "sl", "dg"], "dg\tdog\nct\tcat\nsl\tsea lion"),
        (["ct", "sl", "dg"], "dg,dog\nct,cat\nsl,sea lion"),
        (["c", "sea", "do"], "do: dog\nc: cat\nsea: sea lion"),
        (["cat", "sea_lion", "dog"], "1 dog\n2 cat\n3 sea lion"),
        (["001.cat", "002.sea_lion", "003.dog"], "1 001.cat\n2 002.sea_lion\n3 003.dog"),
        (["001.cat", "002.sea_lion", "003.dog"], "003.dog\n001.cat\n002.sea lion"),
        (["001.cat", "002.sea_lion", "003.dog"], None),
        (["n01000001-cat", "n01000002-sea_lion", "n01000003-dog"], None),
    ],
)
def test_other_layouts_give_bare_names(labels, classes, tmp_path):
    assert build_prompts(tmp_path, labels, classes) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["20 km/h", "30 km/h", "50 km/h"],
        ["1 star", "2 stars", "3 stars"],
        ["iPhone 11", "iPhone 12", "iPhone 13"],
        ["Audi 100 Sedan 1994", "BMW M3 Coupe 2012", "Fiat 500 2007"],
        ["707-320", "A310", "DC-10"],
        ["Drill GSR123456", "Saw", "Plane"],
        ["4 wheeler", "bus", "van"],
        ["name tag", "bus", "van"],
    ],
)
def test_numbers_inside_names_are_kept(names, tmp_path):
    assert build_prompts(tmp_path, NUMBERS, "\n".join(names)) == names
    labels = [name.replace(" ", "_") for name in names]
    assert build_prompts(tmp_path, labels) == names


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (WNIDS, "\n".join(WNIDS), "codes"),
        (WNIDS, "3\n1\n2", "codes"),
        (NUMBERS, "0\n1\n2", "codes"),
        (NUMBERS, dict(zip(NUMBERS, WNIDS, strict=True)), "codes"),
        (NUMBERS, {"0": "cat", "1": "dog", "2": "n01000003 bird"}, "codes"),
        (["cat", "dog", WNIDS[0]], None, "codes"),
        (["cat", "dog", "7"], None, "codes"),
        (["class_0", "class_1"], None, "codes"),
        (["/m/01yrx", "/m/0bt9lr"], None, "codes"),
        (NUMBERS, "1 cat\n2 sea lion\n3 dog", "not matched by position"),
        (NUMBERS, "n01000001 cat\nn01000002 dog\nn01000003 bird", "not matched by position"),
        (WNIDS, "n01000001 cat\nn01000002 dog\nn09999999 bird", "n01000003"),
        (WNIDS, "n01000001 cat\nn01000002 dog\nbird", "'bird'"),
        (["AX-1", "AX-2", "BX-1"], "BX-9 dog\nAX-1 cat\nAX-2 sea lion", "BX-1"),
        (["ct", "dg"], "x\tdog\ny\tcat", "not matched by position"),
        (NUMBERS, "Export,May\nBy,me\nid,name\n2,dog\n0,cat\n1,bird", "title lines"),
        (NUMBERS, "2,dog,pet\n0,cat,pet\n1,bird,wild", "several columns"),
        (NUMBERS, "id,name\n2,\n0,\n1,", "codes"),
        (["0", "1"], "0 cat\n1 dog\n1 bird", "twice"),
        (NUMBERS, "0 2 cat\n1 0 dog\n2 1 bird", "two id columns"),
        (
            WNIDS,
            "\n".join(f"n01{index:06} a{chr(0x100 + index)}" for index in range(200)),
            "compete",
        ),
    ],
)
def test_ids_that_cannot_be_resolved_are_errors(labels, classes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build_prompts(tmp_path, labels, classes)


def test_lines_that_start_with_their_label_are_not_matched_by_position(tmp_path):
    prompts = build_prompts(tmp_path, ["bream", "tench"], "tench, Tinca tinca\nbream, Abramis")
    assert prompts == ["bream, Abramis", "tench, Tinca tinca"]


def test_digits_are_names_where_the_template_asks_for_a_number(tmp_path):
    prompts = build_prompts(tmp_path, NUMBERS, "0\n1\n2", "the number {c}")
    assert prompts == ["the number 0", "the number 1", "the number 2"]


def test_a_shards_class_list_follows_its_stated_indices(tmp_path):
    write_sample_file(tmp_path / "classnames.txt", "1 dog\n0 cat\n")
    shard = write_sample_tar(tmp_path / "0.tar", [("a.png", create_named_png("a")), ("a.cls", "0")])
    assert [row.label for row in read_source_rows(annotations=shard)] == ["0 cat"]


def test_training_captions_follow_the_same_rules(tmp_path):
    annotations, counts = write_sample_file(tmp_path / "rows.csv", "image,label\n"), SampleCounts()
    counts.labels.update(WNIDS[:2])
    classes = write_sample_file(tmp_path / "classes.txt", "n01000002 dog\nn01000001 cat")
    source = TrainingSource(annotations=annotations, classes=classes)
    prompts = build_label_prompts(source, counts)
    assert prompts.texts[prompts.class_of_label[WNIDS[0]]] == ["a photo of a cat."]
    write_sample_file(classes, "\n".join(WNIDS[:2]))
    with pytest.raises(InputError, match="codes"):
        build_label_prompts(source, counts)
