"""Manifests and JSON annotations: parsed values, and errors with their location."""

import subprocess
import sys

import pytest

from siglip_eval.core import text_files
from siglip_eval.data import entries
from siglip_eval.data.readers import list_splits
from siglip_eval.data.source import DataSource
from tests.support.data_samples import (
    get_load_error,
    read_source_rows,
    write_sample_file,
    write_sample_images,
    write_sample_jsonl,
)

IMAGE = '{"id": 1, "file_name": "12.png"}'


def test_every_field_is_kept_and_ids_stay_text(tmp_path):
    header = "Image,Caption,Image ID,captionId,item,group,domain,split,label,Licence,source\n"
    path = write_sample_file(
        tmp_path / "m.csv", header + "a.png,  As typed ,007,1e3,0.50,g,NA,Test,01,CC,web\n"
    )
    [row] = read_source_rows(annotations=path)
    assert (row.caption, row.image_id, row.caption_id) == ("  As typed ", "007", "1e3")
    assert (row.item, row.group, row.domain, row.split) == ("0.50", "g", "NA", "test")
    assert (row.label, row.license, row.source) == ("01", "CC", "web")
    assert (row.image.path, row.where) == (tmp_path / "a.png", f"{path}, line 2")


def test_padding_after_separators_is_not_part_of_a_caption(tmp_path):
    path = write_sample_file(tmp_path / "m.csv", 'image, caption\na.png, "Red, round"\n')
    assert read_source_rows(annotations=path)[0].caption == "Red, round"


def test_nfc_and_nfd_spellings_are_one_group(tmp_path):
    path = write_sample_file(
        tmp_path / "m.csv", "image,caption,group\na,x,caf\u00e9\nb,y,cafe\u0301\n"
    )
    assert {row.group for row in read_source_rows(annotations=path)} == {"caf\u00e9"}


@pytest.mark.parametrize(
    ("column", "field"),
    [
        ("groups", "group"),
        ("domian", "domain"),
        ("itme", "item"),
        ("item_id", "item"),
        ("lisence", "license"),
        ("Splits", "split"),
        ("captoin", "caption"),
    ],
)
def test_misspelled_column_is_rejected_and_can_be_mapped_or_ignored(column, field, tmp_path):
    path = write_sample_file(tmp_path / "m.csv", f"image,caption,{column}\na.png,A cat,x\n")
    assert f"'{column.lower()}' is unknown. Did you mean '{field}'?" in get_load_error(
        annotations=path
    )
    assert getattr(read_source_rows(annotations=path, columns={field: column})[0], field) == "x"
    assert getattr(read_source_rows(annotations=path, ignore_columns=[column])[0], field) != "x"


def test_misspelled_key_in_a_later_jsonl_row_is_detected(tmp_path):
    good = {"image": "a.png", "caption": "A cat", "domain": "pets"}
    path = write_sample_jsonl(
        tmp_path / "m.jsonl", [good, {"image": "b", "caption": "B", "domian": "x"}]
    )
    assert "line 2: the column 'domian'" in get_load_error(annotations=path)


def test_unrelated_columns_are_ignored(tmp_path):
    extra = ["time", "stem", "score", "url", "image_url", "image_width", "license_url", "title"]
    extra += ["id", "key", "status", "size", "date", "table", "author", "category", "location"]
    path = write_sample_file(tmp_path / "m.csv", f"image,caption,{','.join(extra)}\na.png,A cat\n")
    assert read_source_rows(annotations=path)[0].caption == "A cat"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "image,caption\n12.png,Red, round\n", "line 2: 3 cells under 2 columns"),
        ("m.csv", 'image,caption\n12.png,"Open\n30.png,B\n', "line 2: unexpected end of data"),
        ("m.csv", "image,caption,Caption\n12.png,A,B\n", "two columns are named 'caption'"),
        ("m.csv", "image,text,title\n12.png,A,B\n", "'text' and 'title' could each be"),
        ("m.csv", "image,blurb\n12.png,A\n", "'columns: {caption: NAME}'"),
        ("m.csv", "12.png,A cat\n", "has no header"),
        ("m.csv", "image,caption\n12.png,\"['A', 'B']\"\n", "looks like a printed list"),
        ("m.csv", "image,caption\n12.png, \n", "line 2: the caption is empty"),
        ("m.csv", "image,caption\n,A cat\n", "line 2: 'image' is missing"),
        ("m.csv", "image,caption\nhttps://example.invalid/a.png,A\n", "URLs are not fetched"),
        ("m.csv", "image,caption\n", "it lists no images"),
        ("m.csv", "image,caption\n12.png,café\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("m.csv", "image,caption" + ",x" * 1000, "limit of 1,000 columns"),
        ("m.xlsx", b"PK\x03\x04\xff", "save it as CSV"),
        ("m.parquet", "PAR1", "not a readable Parquet file"),
        ("m.jsonl", '["12.png"]', "line 1: expected one JSON object"),
        ("m.jsonl", '{"image": "12.png", "caption": "A", "caption": "B"}', "'caption' twice"),
        ("m.jsonl", '{"image": "12.png", "caption": {"en": "A"}}', "must be one text"),
        ("m.jsonl", '{"image": "12.png", "label": [1, 2]}', "'label' must be one text"),
        ("m.jsonl", '{"image": "1\\u0000.png", "caption": "A"}', "broken character"),
        ("m.jsonl", '{"image": "12.png", "caption": "\\ud83d"}', "surrogate"),
        ("m.jsonl", '{"image": "30.png"}\n{"image": "12.png", "caption": "A"}', "1: no caption"),
        ("m.json", '{"image": "a"}\n{"image": "b"}', "name it .jsonl"),
        ("m.json", "[" * 100_000, "nested too deeply"),
        ("m.json", "3", "expected one JSON object"),
        ("m.json", '{"data": []}', "not in a known JSON format"),
        ("m.json", '{"images": {}, "annotations": []}', "images: expected a JSON list"),
        ("m.json", '{"images": [7], "annotations": []}', "images[0]: expected one JSON object"),
        ("m.json", '{"images": [{"id": 1}], "annotations": []}', "'file_name' is missing"),
        ("m.json", f'{{"images": [{IMAGE}], "annotations": [{{"bbox": 1}}]}}', "no 'caption'"),
        (
            "m.json",
            f'{{"images": [{IMAGE}], "annotations": [{{"image_id": 2, "caption": "A"}}]}}',
            "annotations[0]: image_id 2 is not among the images",
        ),
        (
            "m.json",
            f'{{"images": [{IMAGE}, {IMAGE.replace("12", "30")}], "annotations": []}}',
            "images[1]: id 1 is '30.png' here but '12.png'",
        ),
        ("m.json", '{"images": [{"filename": "a", "sentences": 1}]}', "expected a JSON list"),
        ("m.json", '{"images": [{"filename": "a", "sentences": [{}]}]}', "[0] has no 'raw'"),
        ("m.txt", "12.png#0\tA cat\n12.png A dog\n", "line 2: expected 'image.jpg#0<tab>caption'"),
        ("m.txt", "12.png#0\tA cat\tchecked\n", "line 1: expected"),
        ("m.txt", "q1 0 12 1\n", "Name their 'queries' file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_files_are_rejected_with_location_and_cause(name, content, message, tmp_path):
    path = write_sample_file(write_sample_images(tmp_path) / name, content)
    explanation = get_load_error(annotations=path)
    assert message in explanation
    assert str(path) in explanation


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    path = write_sample_file(tmp_path / "m.csv", "image,caption\na,A\nb,B\nc,C\n")
    monkeypatch.setattr(entries, "MAX_ROWS", 2)
    assert "line 4: a pool holds at most 2 rows" in get_load_error(annotations=path)
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 10)
    assert "over the limit" in get_load_error(annotations=path)


def test_splits_are_chosen_joined_and_suggested(tmp_path):
    text = "image,caption,split\na,A,train\nb,B,restval\nc,C,Test\nd,D,test.\ne,E,test2\n"
    path = write_sample_file(tmp_path / "test.csv", text)

    def read_captions(split):
        return [row.caption for row in read_source_rows(annotations=path, split=split)]

    assert read_captions("TEST") == ["C", "D"]
    assert read_captions("train+restval") == ["A", "B"]
    assert list_splits(DataSource(annotations=path)) == ["restval", "test", "test2", "train"]
    assert "no split 'trian'. Did you mean 'train'?" in get_load_error(
        annotations=path, split="trian"
    )


@pytest.mark.parametrize(("split", "message"), [("", "is empty"), ("tset", "Did you mean 'test'")])
def test_empty_or_misspelled_split_is_an_error(split, message, tmp_path):
    path = write_sample_file(tmp_path / "m.csv", f"image,caption,split\na,A,test\nb,B,{split}\n")
    explanation = get_load_error(annotations=path, split="test")
    assert "line 3" in explanation
    assert message in explanation


def test_coco_keeps_licences_and_images_without_captions(tmp_path):
    images = [{"id": 1, "file_name": "a", "license": 4}, {"id": 2, "file_name": "b"}]
    document = {"licenses": [{"id": 4, "name": "CC BY"}], "images": images}
    path = write_sample_file(
        tmp_path / "c.json", document | {"annotations": [{"image_id": 1, "caption": "A"}]}
    )
    actual = [
        (row.image_id, row.caption, row.license) for row in read_source_rows(annotations=path)
    ]
    assert actual == [("1", "A", "CC BY"), ("2", None, "")]


def test_split_lists_may_not_name_an_uncaptioned_image(tmp_path):
    write_sample_file(tmp_path / "test.txt", "1\n2\n")
    path = write_sample_file(tmp_path / "results_20130124.token", "1.jpg#0\tA cat\n")
    assert "test.txt, line 2: 2" in get_load_error(annotations=path)


def test_results_saved_again_by_a_spreadsheet_read_the_same(tmp_path):
    lines = ["image_name| comment_number| comment", 'a| 0| "Hi" !', 'a| 1|" ""Hi"" !"', "||"]
    path = write_sample_file(tmp_path / "results.csv", "\n".join(lines))
    assert [row.caption for row in read_source_rows(annotations=path)] == ['"Hi" !'] * 2


@pytest.mark.multiprocess
def test_a_csv_pool_loads_without_the_heavy_libraries(tmp_path):
    path = write_sample_file(
        write_sample_images(tmp_path) / "m.csv", "image,caption\n12.png,A cat\n"
    )
    script = (
        "import sys; from siglip_eval.data.pool import DataSource, load_pool;"
        "load_pool(DataSource(annotations=sys.argv[1])); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert "scipy" in loaded
    assert {"pyarrow", "huggingface_hub", "torch"}.isdisjoint(loaded)
