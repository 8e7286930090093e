"""The same pairs make the same pool, in any format, spelling and order."""

import csv
import io
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from siglip_eval.core.errors import InputError
from siglip_eval.core.text_files import MAX_NESTING, parse_json
from tests.support import data_samples as write
from tests.support.data_samples import (
    create_named_png,
    get_pool_contents,
    load_source_pool,
    write_sample_file,
)
from tests.support.seeded import create_hypothesis_settings

AWKWARD = [*" ,;|\"'\\#{}[]\u00a0\ufeff", "e\u0301", "é", "😀", "007", "1.0", "null"]
LETTERS = st.sampled_from(AWKWARD) | st.characters(exclude_categories=["Cs", "Cc", "Zl", "Zp"])
# As in CLIP_benchmark, any of Unicode's line breaks ends a caption in a .txt file.
BREAKS = "\n\t\u2028\x85\x0c"
NAMES = st.sampled_from(["007", "7", "a b", "é", "x,y", "x;y", "q'", "nan", "a#1", "-1", "1e3"])


def captions(*more):
    texts = st.lists(LETTERS | st.sampled_from([*more, "a"]), min_size=1, max_size=8).map("".join)
    # A CSV cell that looks like a printed list is refused, as is a null or error marker.
    return texts.filter(
        lambda text: (
            text.strip() not in ("", "null") and not text.strip().startswith(("['", '["', "###"))
        )
    )


def pairs(*more):
    pair = st.tuples(NAMES.map("{}.png".format), captions(*more))
    # A whole column of numbers or punctuation is refused.
    return st.lists(pair, min_size=1, max_size=6).map(
        lambda rows: [*rows, *[("7.png", "A cat")] * 2]
    )


def by_image(rows):
    texts = defaultdict(list)
    for name, caption in rows:
        texts[name].append(caption)
    return texts.items()


def records(rows):
    return [{"image": name, "caption": caption} for name, caption in rows]


def coco(folder, rows):
    images = [{"id": name, "file_name": name} for name, _ in by_image(rows)]
    texts = [{"id": n, "image_id": name, "caption": text} for n, (name, text) in enumerate(rows)]
    return write_sample_file(folder / "coco.json", {"images": images, "annotations": texts})


def karpathy(folder, rows):
    images = [
        {"filename": name, "sentences": [{"raw": text} for text in texts]}
        for name, texts in by_image(rows)
    ]
    return write_sample_file(
        folder / "karpathy.json", json.dumps({"images": images}, ensure_ascii=False)
    )


def hub_parquet(folder, rows):
    lists = [
        {"image": write.create_embedded_image(name), "caption": texts}
        for name, texts in by_image(rows)
    ]
    return write.write_sample_parquet(folder / "hub.parquet", lists, {"image": {"_type": "Image"}})


def shard(name, kind, describe):
    def write_shard(folder, rows):
        members = [
            member
            for key, (image, texts) in enumerate(by_image(rows))
            for member in (
                (f"{key}.png", create_named_png(image)),
                (f"{key}.{kind}", describe(texts)),
            )
        ]
        return write.write_sample_tar(folder / name, members)

    return write_shard


def lines(name, head, form):
    def write_lines(folder, rows):
        body = "".join(form.format(image, n, text) for n, (image, text) in enumerate(rows))
        return write_sample_file(folder / name, head + body)

    return write_lines


def text_files(folder, rows):
    for name, texts in by_image(rows):
        write_sample_file(folder / "beside" / name, create_named_png(name))
        write_sample_file(
            (folder / "beside" / name).with_suffix(".txt"), "\ufeff" + "\r\n".join(texts)
        )
    return folder / "beside"


ANY_TEXT = [
    lambda folder, rows: write.write_sample_jsonl(folder / "rows.jsonl", records(rows)),
    lambda folder, rows: write_sample_file(folder / "rows.json", records(rows)),
    lambda folder, rows: write.write_sample_parquet(folder / "rows.parquet", records(rows)),
    lambda folder, rows: write.write_sample_csv(
        folder / "rows.tsv", [("filepath", "title"), *rows], "\t"
    ),
    *(coco, karpathy, hub_parquet),
    shard("0.tar.gz", "json", lambda texts: json.dumps({"caption": texts})),
]
ONE_LINE = [
    lines("tokens.txt", "", "{}#{}\t{}\n"),
    lines("results.csv", "image_name| comment_number| comment\r\n", "{}| {}| {}\r\n"),
    shard("0.tar", "txt", lambda texts: "\ufeff" + "\n".join(texts)),
    text_files,
]


def assert_all_alike(rows, shuffled, writers):
    expected = sorted((create_named_png(name), caption) for name, caption in rows)
    with tempfile.TemporaryDirectory() as name:
        folder = write.write_sample_images(Path(name), dict(rows))
        reference = load_source_pool(annotations=ANY_TEXT[0](folder, rows))
        for writer in writers:
            pool = load_source_pool(annotations=(path := writer(folder, shuffled)))
            assert (get_pool_contents(pool), pool.hash) == (expected, reference.hash), path.name
            assert pool.caption_groups.tolist() == reference.caption_groups.tolist(), path.name


@create_hypothesis_settings(15)
@given(pairs(*BREAKS), st.data())
def test_formats_that_hold_any_text_agree(rows, data):
    assert_all_alike(rows, data.draw(st.permutations(rows)), ANY_TEXT)


@create_hypothesis_settings(25)
@given(pairs(), st.data())
def test_formats_with_a_caption_on_each_line_agree(rows, data):
    assert_all_alike(rows, data.draw(st.permutations(rows)), ONE_LINE)


@create_hypothesis_settings(80)
@given(pairs(*BREAKS), st.data())
def test_every_spelling_of_a_table_agrees(rows, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    def spelled(folder, rows):
        header = [choose("image", "File Name", "imagePath"), choose("CAPTION", "text"), "notes"]
        order, prefix = data.draw(st.permutations(range(3))), choose("", "./", ".\\")
        table = [header, *([prefix + name, text, choose("", "a, b")] for name, text in rows)]
        table = [[row[column] for column in order] for row in table]
        table.insert(data.draw(st.integers(0, len(table))), choose([], ["", "", ""]))
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=choose(*",;\t|"),
            lineterminator=choose("\n", "\r\n"),
            quoting=choose(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
        ).writerows([*choose([], [["Our photos, 2024"]]), *table])
        return write_sample_file(folder / "rows.csv", choose("", "\ufeff") + text.getvalue())

    assert_all_alike(rows, rows, [spelled])


@create_hypothesis_settings(60)
@given(st.data(), st.integers(1, 6))
def test_items_groups_and_judgments_equal_their_definition_in_any_order(data, count):
    def several(values, size):
        return data.draw(st.lists(values, min_size=size, max_size=size))

    places, tags = st.integers(0, count - 1), st.sampled_from(["", "", "a", "b"])
    content, items, groups = several(places, count), several(tags, count), several(tags, count)
    owners = [*range(count), *several(places, 2)]
    texts = several(st.sampled_from("xyz"), len(owners))
    cells = st.tuples(st.integers(0, len(owners) - 1), places)
    verdicts = data.draw(st.dictionaries(cells, st.integers(-1, 1), max_size=4))
    rows = [
        {"image": f"{n}.png", "caption": text, "caption_id": f"c{row}"}
        | {"item": items[n], "group": groups[n]}
        for row, (n, text) in enumerate(zip(owners, texts, strict=True))
    ]
    judgments = [(f"c{row}", f"{n}.png", grade) for (row, n), grade in verdicts.items()]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for n in range(count):
            write_sample_file(folder / f"{n}.png", create_named_png(str(content[n])))
        pool, shuffled = (
            load_source_pool(
                annotations=write.write_sample_jsonl(folder / "rows.jsonl", order(rows)),
                judgments=write.write_sample_csv(
                    folder / "j.csv", [("qid", "docid", "rel"), *order(judgments)]
                ),
            )
            for order in (list, lambda each: data.draw(st.permutations(each)))
        )
    assert pool.hash == shuffled.hash

    def same(values):
        return np.array([[bool(a) and a == b for a in values] for b in values]) | np.eye(
            count, dtype=bool
        )

    expected = same(items)[owners].astype(int)
    for cell, grade in verdicts.items():
        expected[cell] = grade
    down = [int(caption.id[1:]) for caption in pool.captions]
    across = [int(each.id[:-4]) for each in pool.images]
    found = pool.positives.toarray().astype(int) - pool.ignored.toarray()
    np.testing.assert_array_equal(found, expected[down][:, across])
    joined = same(items) | same(groups) | same(list(map(str, content)))
    parts = connected_components(joined)[1][across]
    assert ((parts[:, None] == parts) == (pool.image_groups[:, None] == pool.image_groups)).all()


@create_hypothesis_settings(40)
@given(st.lists(st.text('[]{}"\\a', max_size=5), min_size=1), st.integers(-2, 2), st.randoms())
def test_brackets_inside_strings_do_not_count_as_nesting(texts, excess, chance):
    content = chance.choice(texts)
    for _ in range(MAX_NESTING + excess):
        text = chance.choice(texts)
        content = chance.choice([[text, content], [content, text], {text: content}])
    if excess > 0:
        with pytest.raises(InputError, match="nested too deeply"):
            parse_json(json.dumps(content), "a file")
    else:
        assert parse_json(json.dumps(content), "a file") == content
