import json
import random
import shutil
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
from PIL import ImageOps

from siglip_eval.core.errors import CheckFailed, InputError
from siglip_eval.data.dedup.search import find_duplicates
from siglip_eval.data.poolfile import open_pool
from siglip_eval.tasks import split as splitting
from siglip_eval.tasks.audit import audit_pool
from siglip_eval.tasks.split import split_pool
from tests.support.pictures import (
    create_image_row,
    create_scene_image,
    read_lines,
    save_test_image,
    write_lines,
    write_pool,
)

SPLITS = ("train", "dev", "calibration", "test")


def read_assignments(out):
    return {
        entry["image"]: split
        for split in SPLITS
        for entry in read_lines(out / f"{split}.jsonl")
        if "image" in entry
    }


def read_files(out):
    return {path.name: path.read_bytes() for path in out.iterdir()}


def get_first_image(assignments, split):
    return min(name for name in assignments if assignments[name] == split)


@pytest.fixture
def rows(tmp_path):
    return [create_image_row(tmp_path, f"{seed}.png", seed, size=(48, 48)) for seed in range(60)]


def test_pools_load_and_share_nothing(tmp_path, rows, siglip_eval_command):
    for seed in range(20):
        rows[seed]["item"], rows[20 + seed]["group"] = f"item {seed // 2}", f"shoot {seed // 4}"
        rows.append(create_image_row(tmp_path, f"copy{seed}.jpg", 40 + seed))
    pool, out = write_pool(tmp_path, rows, settings={"recall_at": [1, 3]}), tmp_path / "out"
    assert siglip_eval_command("split", pool, "--out", out).status == 0
    assignments = read_assignments(out)
    assert len(assignments) == len(rows)
    for seed in range(20):
        assert assignments[f"{seed}.png"] == assignments[f"{seed // 2 * 2}.png"]
        assert assignments[f"{20 + seed}.png"] == assignments[f"{20 + seed // 4 * 4}.png"]
        assert assignments[f"copy{seed}.jpg"] == assignments[f"{40 + seed}.png"]
    loaded = [open_pool(out / f"{split}.yaml") for split in SPLITS]
    assert all(config.recall_at == (1, 3) for config, _ in loaded)
    assert sum(len(set(entry.image_groups)) for _, entry in loaded) == 10 + 5 + 20
    assert not audit_pool(out / "test.yaml", out / "train.yaml").overlap
    assert not (out / "images").exists()


def test_order_and_location_do_not_matter_but_the_seed_does(tmp_path_factory, tmp_path, rows):
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "data")
    split_pool(write_pool(tmp_path, rows), tmp_path / "out")
    random.Random(0).shuffle(rows)
    split_pool(write_pool(moved, rows), moved / "out")
    assert read_files(moved / "out") == read_files(tmp_path / "out")
    split_pool(moved / "pool.jsonl", moved / "other", seed=1)
    assert read_assignments(moved / "other") != read_assignments(moved / "out")


def test_fractions_are_met_within_sampling_error(tmp_path):
    rows = [create_image_row(tmp_path, f"{seed}.bmp", seed, size=(16, 16)) for seed in range(1000)]
    pools = split_pool(write_pool(tmp_path, rows), tmp_path / "out", test=0.3, calibration=0).pools
    assert list(pools) == ["train", "dev", "test"]
    for split, fraction in (("train", 0.6), ("dev", 0.1), ("test", 0.3)):
        assert (
            abs(pools[split].images - 1000 * fraction)
            < 3 * (1000 * fraction * (1 - fraction)) ** 0.5
        )


def test_most_additions_move_nothing_even_without_the_record(tmp_path, rows):
    for seed in range(30):
        rows[seed]["item" if seed % 2 else "group"] = str(seed)
    split_pool(write_pool(tmp_path, rows), tmp_path / "before")
    rows += [create_image_row(tmp_path, f"new{seed}.png", 100 + seed) for seed in range(20)]
    rows += [
        entry | create_image_row(tmp_path, f"mate{n}.png", 200 + n)
        for n, entry in enumerate(rows[:30])
    ]
    rows += [create_image_row(tmp_path, f"small{n}.jpg", n, size=(44, 44)) for n in range(30, 60)]
    rows += [entry | {"caption": "another caption"} for entry in rows[:60]]
    split_pool(write_pool(tmp_path, rows), tmp_path / "after")
    assert (
        read_assignments(tmp_path / "before").items()
        <= read_assignments(tmp_path / "after").items()
    )


@pytest.mark.parametrize("use_new_directory", [False, True])
def test_the_record_keeps_rows_that_a_fresh_draw_would_move(tmp_path, rows, use_new_directory):
    out = tmp_path / "out"
    split_pool(write_pool(tmp_path, rows), out, seed=5, test=0.3)
    before = read_assignments(out)
    rows += [
        create_image_row(tmp_path, f"big{seed}.png", seed, item=str(seed)) for seed in range(30)
    ]
    for seed in range(30, 60):
        create_image_row(tmp_path, f"{seed}.png", seed)
    pool = write_pool(tmp_path, rows)
    target = tmp_path / "next" if use_new_directory else out
    split_pool(pool, target, previous=out if use_new_directory else None)
    assert before.items() <= read_assignments(target).items()
    assert all(
        read_assignments(target)[f"big{seed}.png"] == before[f"{seed}.png"] for seed in range(30)
    )
    split_pool(pool, tmp_path / "fresh", seed=5, test=0.3)
    assert not before.items() <= read_assignments(tmp_path / "fresh").items()


@pytest.mark.parametrize("bridge", ["new photo", "equal file", "edit"])
def test_a_link_between_splits_is_rejected_with_its_fix(tmp_path, rows, bridge):
    rows, out = [entry | {"item": entry["image"]} for entry in rows], tmp_path / "out"
    split_pool(write_pool(tmp_path, rows), out)
    before, assignments = read_files(out), read_assignments(out)
    train, test = get_first_image(assignments, "train"), get_first_image(assignments, "test")
    if bridge == "edit":
        rows = [
            entry | {"group": "g"} if entry["image"] in (train, test) else entry for entry in rows
        ]
        del assignments[train]
    else:
        size = (48, 48) if bridge == "equal file" else (60, 60)
        rows.append(
            create_image_row(
                tmp_path, "bridge.png", int(test.removesuffix(".png")), size, item=train
            )
        )
    with pytest.raises(CheckFailed, match="joins train and test"):
        split_pool(write_pool(tmp_path, rows), out)
    assert before.items() <= read_files(out).items()
    split_pool(write_pool(tmp_path, rows, exclude="out/conflicts.csv"), out)
    assert read_assignments(out) == assignments


def test_every_column_is_kept(tmp_path):
    header = "image,text,image_id,domain,licence,label,split,price,group\n"
    lines = []
    for seed in range(20):
        name = create_image_row(tmp_path, f"{seed}.png", seed)["image"]
        lines.append(f'{name},"=a, ""b"" 猫",00{seed},web,CC0,cat,old,0{seed}.50,unused\n')
    (tmp_path / "m.csv").write_text(header + "".join(lines), encoding="utf-8")
    (pool := tmp_path / "p.yaml").write_text("data: {annotations: m.csv, ignore_columns: group}")
    split_pool(pool, out := tmp_path / "out")
    split = read_assignments(out)["7.png"]
    assert {
        "image": "7.png",
        "caption": '=a, "b" 猫',
        "image_id": "007",
        "domain": "web",
        "license": "CC0",
        "label": "cat",
        "split": split,
        "original_split": "old",
        "original_group": "unused",
        "price": "07.50",
    } in read_lines(out / f"{split}.jsonl")
    assert "007" in {image.id for image in open_pool(out / f"{split}.yaml")[1].images}


def test_judgments_and_queries_follow_their_images(tmp_path, rows):
    def collect_pairs(pool, matrix):
        return {
            (pool.captions[r].id, pool.images[c].id) for r, c in zip(*matrix.nonzero(), strict=True)
        }

    rows += [{"caption_id": f"q{n}", "caption": f"query {n}"} for n in range(20)]
    verdicts = [(f"q{n // 2}", f"{n}.png", "positive") for n in range(40)]
    verdicts += [(f"{n}.png#0", f"{n + 1}.png", "ignore") for n in range(59)]
    columns = ("caption_id", "image_id", "judgment")
    write_lines(
        tmp_path / "j.jsonl", [dict(zip(columns, entry, strict=True)) for entry in verdicts]
    )
    pool, out = write_pool(tmp_path, rows, judgments="j.jsonl"), tmp_path / "out"
    result = split_pool(pool, out)
    source_pool, assignments = open_pool(pool)[1], read_assignments(out)
    parts = [open_pool(entry.path)[1] for entry in result.pools.values()]
    assert set().union(
        *(collect_pairs(entry, entry.positives) for entry in parts)
    ) == collect_pairs(source_pool, source_pool.positives)
    ignored = {
        pair
        for pair in collect_pairs(source_pool, source_pool.ignored)
        if assignments[pair[0][:-2]] == assignments[pair[1]]
    }
    assert set().union(*(collect_pairs(entry, entry.ignored) for entry in parts)) == ignored
    assert f"Dropped {59 - len(ignored)} " in result.notes[-1]


def test_embedded_images_become_files_in_the_output_directory(tmp_path, rows):
    contents = [(tmp_path / entry["image"]).read_bytes() for entry in rows]
    contents.append(contents[0])
    records = [
        {"image": {"bytes": data, "path": f"../../{n}.png"}, "label": "ab"[n % 2], "score": n}
        for n, data in enumerate(contents)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "d.parquet")
    result = split_pool(tmp_path / "d.parquet", out := tmp_path / "out")
    images = [image for entry in result.pools.values() for image in open_pool(entry.path)[1].images]
    assert sorted(image.ref.read() for image in images) == sorted(contents)
    assert {image.ref.path.parent for image in images} == {out / "images"}
    assert all("score" in entry for entry in read_lines(out / "test.jsonl"))


def test_a_directory_of_classes(tmp_path):
    for seed in range(20):
        create_image_row(tmp_path / "data", f"{'ab'[seed % 2]}/{seed}.png", seed)
    result = split_pool(tmp_path / "data", tmp_path / "out")
    images = [image for entry in result.pools.values() for image in open_pool(entry.path)[1].images]
    assert sorted(image.label for image in images) == ["a"] * 10 + ["b"] * 10


@pytest.mark.parametrize("name", ["results.csv", "shard.tar"])
def test_other_formats_keep_their_captions(tmp_path, rows, name):
    captions = {entry["image"]: f'" quoted " {entry["caption"]}' for entry in rows[:12]}
    lines = "".join(f"{image}| 0| {text}\n" for image, text in captions.items())
    (tmp_path / "results.csv").write_text(f"image_name| comment_number| comment\n{lines}")
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for image, text in captions.items():
            (beside := (tmp_path / image).with_suffix(".txt")).write_text(text)
            shard.add(tmp_path / image, image)
            shard.add(beside, beside.name)
    actual = {}
    for part in split_pool(tmp_path / name, tmp_path / "out").pools.values():
        pool = open_pool(part.path)[1]
        content = {image.id: image.ref.read() for image in pool.images}
        actual |= {caption.text: content[caption.image_ids[0]] for caption in pool.captions}
    assert actual == {text: (tmp_path / image).read_bytes() for image, text in captions.items()}


def test_no_pool_is_left_empty(tmp_path, rows):
    result = split_pool(write_pool(tmp_path, rows[:4]), tmp_path / "out")
    assert [entry.images for entry in result.pools.values()] == [1] * 4
    with pytest.raises(InputError, match="leaves 1 independent parts, the largest with 60"):
        split_pool(
            write_pool(tmp_path, [entry | {"group": "g"} for entry in rows]), tmp_path / "one"
        )


def test_edits_to_a_pool_file_survive(tmp_path, rows):
    split_pool(write_pool(tmp_path, rows[:50]), out := tmp_path / "out")
    edited = (out / "test.yaml").read_text() + "resamples: 500\n"
    (out / "test.yaml").write_text(edited)
    split_pool(write_pool(tmp_path, rows), out)
    with pytest.raises(InputError, match=r"test\.yaml was edited"):
        split_pool(write_pool(tmp_path, rows, settings={"seed": 3}), out)
    assert (out / "test.yaml").read_text() == edited


def test_other_directories_and_settings_are_rejected_unchanged(tmp_path, rows, siglip_eval_command):
    pool, out = write_pool(tmp_path, rows[:30]), tmp_path / "out"
    split_pool(pool, out)
    before = read_files(out)
    for arguments, cause in (
        ((pool, "--out", tmp_path), "is not empty"),
        ((write_pool(tmp_path, rows[30:], "other"), "--out", out), "other images"),
        ((out / "train.yaml", "--out", out), "is a part of the split"),
        ((pool, "--out", out, "--seed", 1), "would move its rows"),
        ((pool, "--out", tmp_path / "new", "--test", 10), "Write 0.1 for 10%"),
        ((pool, "--out", tmp_path / "new", "--test", "nan"), "between 0 and 1"),
    ):
        done = siglip_eval_command("split", *arguments)
        assert (done.status, cause in done.err) == (2, True), done.err
    assert read_files(out) == before
    assert not (tmp_path / "new").exists()


def test_mirrored_copies_stay_together_unless_the_first_release_split_this_data(
    tmp_path, rows, monkeypatch
):
    for seed in range(20):
        save_test_image(
            tmp_path / f"m{seed}.png", ImageOps.mirror(create_scene_image(seed, (48, 48)))
        )
        rows.append({"image": f"m{seed}.png", "caption": f"mirror {seed}"})

    def count_separated_copies(out):
        split_pool(write_pool(tmp_path, rows), tmp_path / out)
        assignments = read_assignments(tmp_path / out)
        return sum(assignments[f"{seed}.png"] != assignments[f"m{seed}.png"] for seed in range(20))

    assert count_separated_copies("new") == 0
    with monkeypatch.context() as patch:
        patch.setattr(
            splitting,
            "find_duplicates",
            lambda images, **_: find_duplicates(images, altered=False, cropped=False),
        )
        assert (before := count_separated_copies("old")) > 0
    stored = json.loads((record := tmp_path / "old/split.json").read_text())
    released_keys = ("format", "format_version", "pool_hash", "seed", "fractions", "memory")
    record.write_text(json.dumps({key: stored[key] for key in released_keys}))
    assert count_separated_copies("old") == count_separated_copies("old") == before
    rows.append(create_image_row(tmp_path, "more.png", 99))
    with pytest.raises(CheckFailed, match="conflicts"):
        count_separated_copies("old")


@pytest.mark.parametrize("layout", ["list", "karpathy"])
def test_a_json_file_may_be_one_line_of_any_length(tmp_path, rows, layout, monkeypatch):
    entries = [
        {"filename": entry["image"], "sentences": [{"raw": "x"}], "mine": 1} for entry in rows
    ]
    content = entries if layout == "list" else {"images": entries}
    (path := tmp_path / "captions.json").write_text(json.dumps(content))
    with monkeypatch.context() as patch:
        patch.setattr("siglip_eval.core.text_files.MAX_LINE_CHARACTERS", 100)
        split_pool(path, tmp_path / "out")
    assert len(read_assignments(tmp_path / "out")) == len(rows)
    assert ("mine" in read_lines(tmp_path / "out/train.jsonl")[0]) == (layout == "list")
