import csv
import json

import pytest
import yaml

from siglip_eval.core.errors import CheckFailed
from siglip_eval.data.overlap import find_overlap
from siglip_eval.data.poolfile import open_pool
from siglip_eval.data.starter import init_pool
from siglip_eval.tasks.audit import audit_pool
from siglip_eval.tasks.overlap import refuse_overlap
from tests.support.pictures import (
    create_image_row,
    create_scene_image,
    save_test_image,
    write_lines,
    write_pool,
)


def read_report(out):
    return json.loads((out / "audit.json").read_text(encoding="utf-8"))


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_image_names(pool_path):
    return {image.ref.name for image in open_pool(pool_path)[1].images}


def open_with_source(pool_path):
    config, pool = open_pool(pool_path)
    return config.data, pool


@pytest.fixture
def leaky(tmp_path):
    """Rows of a test and a training set that overlap once in each possible way."""
    test = [
        create_image_row(tmp_path, "t-same.png", 1),
        create_image_row(tmp_path, "t-near.png", 2),
        create_image_row(tmp_path, "t-item.png", 3, item="007"),
        create_image_row(tmp_path, "t-group.png", 4, group="shoot"),
        create_image_row(tmp_path, "t-clean.png", 5, caption="A dog."),
    ]
    train = [
        create_image_row(tmp_path, "same.png", 1),
        create_image_row(tmp_path, "near.jpg", 2, size=(64, 64)),
        create_image_row(tmp_path, "item.png", 6, item="007"),
        create_image_row(tmp_path, "group.png", 7, group="shoot"),
        create_image_row(tmp_path, "clean.png", 8, item="7", caption="a dog"),
    ]
    return test, train


def tag_with_split(rows, split):
    return [entry | {"split": split} for entry in rows]


def test_overlap_between_splits_exits_1_and_its_list_fixes_it(tmp_path, leaky, siglip_eval_command):
    rows, out = (
        tag_with_split(leaky[0], "test") + tag_with_split(leaky[1], "train"),
        tmp_path / "audit",
    )
    done = siglip_eval_command("audit", write_pool(tmp_path, rows), "--out", out)
    assert done.status == 1
    assert "exclude.csv" in done.err
    kinds = sorted(entry["kind"] for entry in read_report(out)["overlap"])
    assert kinds == ["group", "item", "near-duplicate", "same file"]
    assert read_report(out)["captions"]["in_several_splits"] == 1
    assert "clean.png" not in (out / "audit.json").read_text()

    expected = {"test": {entry["image"] for entry in leaky[0]}, "train": {"clean.png"}}
    for split, expected_names in expected.items():
        assert (
            read_image_names(write_pool(tmp_path, rows, split=split, exclude="audit/exclude.csv"))
            == expected_names
        )
    mended = write_pool(tmp_path, rows, exclude="audit/exclude.csv")
    assert siglip_eval_command("audit", mended, "--out", out).status == 0
    assert read_image_names(mended) == expected["test"] | expected["train"]


def test_the_pool_that_init_writes_is_checked_against_the_other_splits(
    tmp_path, leaky, siglip_eval_command
):
    rows, out = (
        tag_with_split(leaky[0], "test") + tag_with_split(leaky[1], "train"),
        tmp_path / "audit",
    )
    write_lines(tmp_path / "rows.jsonl", rows)
    pool = init_pool(tmp_path / "rows.jsonl", model=str(tmp_path))
    assert siglip_eval_command("audit", pool, "--out", out).status == 1
    assert (read_report(out)["pool"]["images"], len(read_report(out)["overlap"])) == (5, 4)

    train = write_pool(tmp_path, rows, "train", split="train", exclude="audit/exclude.csv")
    assert read_image_names(train) == {"clean.png"}
    assert not audit_pool(pool, train).overlap
    mended = write_pool(tmp_path, rows, "mended", split="test", exclude="audit/exclude.csv")
    assert read_image_names(mended) == read_image_names(pool)
    assert not audit_pool(mended).overlap


def test_splits_whose_images_are_elsewhere_are_not_checked(tmp_path):
    rows = [create_image_row(tmp_path, "a.png", 1, split="test")]
    rows += [{"image": "away.png", "caption": "away", "split": "train"}]
    summary = audit_pool(write_pool(tmp_path, rows, split="test")).to_dict()
    assert (summary["overlap_checked"], summary["unreadable"]) == (False, [])


@pytest.mark.parametrize("audited", ["test", "train"])
def test_the_training_pool_loses_whichever_is_audited(tmp_path, leaky, audited):
    test, train = leaky[0], tag_with_split(leaky[1], "train") if audited == "train" else leaky[1]
    pools = [write_pool(tmp_path, test, "test"), write_pool(tmp_path, train, "train")]
    pools = pools if audited == "test" else pools[::-1]
    assert audit_pool(*pools, out=tmp_path / "audit").overlap
    assert read_report(tmp_path / "audit")["exclusions"] == [
        {"file": "exclude.csv", "pool": str(tmp_path / "train.yaml"), "images": 4}
    ]
    assert read_image_names(write_pool(tmp_path, train, "train", exclude="audit/exclude.csv")) == {
        "clean.png"
    }
    assert not audit_pool(*pools).overlap


def test_a_list_in_use_grows_and_is_never_emptied(tmp_path):
    train, out = (
        [create_image_row(tmp_path, f"{seed}.png", seed) for seed in range(3)],
        tmp_path / "audit",
    )
    tests = [
        write_pool(tmp_path, [create_image_row(tmp_path, f"t{n}.jpg", n)], f"test{n}")
        for n in range(2)
    ]
    audit_pool(tests[0], write_pool(tmp_path, train), out=out)
    mended = write_pool(tmp_path, train, exclude="audit/exclude.csv")
    audit_pool(tests[1], mended, out=out)
    audit_pool(tests[1], out=out)
    assert read_image_names(mended) == {"2.png"}


def test_another_pools_audit_preserves_existing_lists(tmp_path):
    def build_rows(name, seed):
        train = [
            create_image_row(tmp_path, f"{name}-leak.png", seed),
            create_image_row(tmp_path, f"{name}.png", seed + 1),
        ]
        train.append(create_image_row(tmp_path, f"{name}-copy.jpg", seed + 1, size=(64, 64)))
        return tag_with_split(
            [create_image_row(tmp_path, f"{name}-test.png", seed)], "test"
        ) + tag_with_split(train, "train")

    pools, lists = {"a": build_rows("a", 1), "b": build_rows("b", 3), "c": build_rows("c", 5)}, {}
    for name, entry in pools.items():
        audit = audit_pool(write_pool(tmp_path, entry, name), out=tmp_path / "audit")
        ((lists[name], _),) = audit.exclusion_lists
    for name, entry in pools.items():
        keys = {"split": "train", "exclude": str(lists[name]), "groups": "audit/groups.csv"}
        pool = open_pool(write_pool(tmp_path, entry, name, **keys))[1]
        assert {image.ref.name for image in pool.images} == {f"{name}.png", f"{name}-copy.jpg"}
        assert len(set(pool.image_groups)) == 1


def test_a_list_stays_though_the_next_pool_to_lose_images_has_one_of_its_files(tmp_path):
    train = [
        create_image_row(tmp_path, "a.png", 1, split="train"),
        create_image_row(tmp_path, "b.png", 2, split="train"),
    ]
    dev = [
        create_image_row(tmp_path, "c.png", 1, split="dev"),
        create_image_row(tmp_path, "d.png", 3, split="dev"),
    ]
    test = write_pool(tmp_path, [create_image_row(tmp_path, "e.png", 3, split="test")], "test")
    dev, out = write_pool(tmp_path, dev, "dev"), tmp_path / "audit"
    audit_pool(dev, write_pool(tmp_path, train), out=out)
    for _ in range(2):
        assert audit_pool(test, dev, out=out).exclusion_lists == [(out / "exclude-other.csv", 1)]
    assert read_image_names(write_pool(tmp_path, train, exclude="audit/exclude.csv")) == {"b.png"}


def test_a_list_that_both_pools_use_gains_the_rows_of_both(tmp_path):
    rows = [
        create_image_row(tmp_path, "a.jpg", 1, split="train"),
        create_image_row(tmp_path, "b.png", 1, split="test"),
    ]
    other = [create_image_row(tmp_path, "c.bmp", 1), create_image_row(tmp_path, "d.png", 2)]
    audit_pool(write_pool(tmp_path, other, "o"), out=tmp_path / "out")
    pools = [
        write_pool(tmp_path, entry, name, exclude="out/exclude.csv")
        for name, entry in (("p", rows), ("o", other))
    ]
    audit_pool(*pools, out=tmp_path / "out")
    assert [*map(read_image_names, pools)] == [{"b.png"}, {"d.png"}]


def test_each_pool_that_loses_images_gets_its_own_list(tmp_path):
    rows = [
        create_image_row(tmp_path, "a.png", 1, split="train"),
        create_image_row(tmp_path, "b.png", 1, split="test"),
    ]
    other = [create_image_row(tmp_path, "c.png", 1), create_image_row(tmp_path, "d.png", 2)]
    audit_pool(write_pool(tmp_path, rows), write_pool(tmp_path, other, "o"), out=tmp_path / "out")
    assert read_image_names(write_pool(tmp_path, rows, exclude="out/exclude.csv")) == {"b.png"}
    assert read_image_names(write_pool(tmp_path, other, "o", exclude="out/exclude-other.csv")) == {
        "d.png"
    }


def test_one_file_listed_in_two_splits_is_overlap(tmp_path):
    rows = [create_image_row(tmp_path, "a.png", 1, split=split) for split in ("train", "test")]
    audit = audit_pool(write_pool(tmp_path, rows))
    assert [entry.kind for entry in audit.overlap.shared] == ["same file"]
    assert audit.duplicates == []


def test_a_group_file_ties_splits(tmp_path):
    rows = [
        create_image_row(tmp_path, f"{split}.png", n, split=split)
        for n, split in enumerate(("train", "val", "test"))
    ]
    (tmp_path / "g.csv").write_text("image,group\ntrain.png,x\ntest.png,x\nval.png,y\n")
    pools = [
        write_pool(tmp_path, rows, entry, split=entry, groups="g.csv")
        for entry in ("test", "train")
    ]
    assert [member.image.id for member, _ in audit_pool(*pools).overlap.list_exclusions(1)] == [
        "train.png"
    ]


def test_copies_within_a_split_pass_and_become_groups(tmp_path, siglip_eval_command):
    rows = [
        create_image_row(tmp_path, "a.png", 1),
        create_image_row(tmp_path, "b.jpg", 1),
        create_image_row(tmp_path, "c.png", 2),
    ]
    done = siglip_eval_command("audit", write_pool(tmp_path, rows), "--out", tmp_path / "audit")
    assert done.status == 0
    assert "not checked: one split" in done.out
    assert not read_report(tmp_path / "audit")["tokens"]["checked"]
    _, pool = open_pool(
        write_pool(tmp_path, rows, groups="audit/groups.csv", exclude="audit/exclude.csv")
    )
    group = dict(zip((image.id for image in pool.images), pool.image_groups, strict=True))
    assert group["a.png"] == group["b.jpg"] != group["c.png"]


@pytest.mark.parametrize("broken", [["missing.png", "empty.png", "cut.jpg"], ["inside.webp"]])
def test_unreadable_files_are_reported_and_the_rest_is_audited(tmp_path, broken):
    (tmp_path / "empty.png").touch()
    content = save_test_image(tmp_path / "cut.jpg", create_scene_image(3, (300, 300))).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(content[: len(content) // 2])
    content = save_test_image(
        tmp_path / "inside.webp", create_scene_image(4, (300, 300)), lossless=True
    ).read_bytes()
    (tmp_path / "inside.webp").write_bytes(content[:40] + b"\xff" * (len(content) - 40))
    rows = [create_image_row(tmp_path, "a.png", 1), create_image_row(tmp_path, "b.jpg", 1)]
    rows += [{"image": name, "caption": name} for name in broken]
    summary = audit_pool(write_pool(tmp_path, rows), out=tmp_path / "audit").to_dict()
    assert {entry["path"] for entry in summary["unreadable"]} == {
        str(tmp_path / name) for name in broken
    }
    assert len(summary["duplicates"]) == 1


def test_licences_are_counted_by_image(tmp_path):
    rows = [
        create_image_row(tmp_path, "a.png", 1, license="CC0", caption=text)
        for text in ("one", "two")
    ]
    rows += [
        create_image_row(tmp_path, "b.png", 2, license="CC0"),
        create_image_row(tmp_path, "c.png", 3),
    ]
    assert audit_pool(write_pool(tmp_path, rows)).to_dict()["licenses"] == [
        {"license": "CC0", "images": 2},
        {"license": None, "images": 1},
    ]


def test_users_text_stays_text(tmp_path):
    text, out = "=1+1<script>alert(1)</script>", tmp_path / "audit"
    columns = {"caption": text, "item": text, "license": text}
    rows = [
        create_image_row(tmp_path, "=a&b.png", 1, split="train", **columns),
        create_image_row(tmp_path, "b.jpg", 1, split=f"test {text}", **columns),
    ]
    audit_pool(write_pool(tmp_path, rows), out=out)
    page = (out / "audit.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "=a&amp;b.png" in page
    assert page.count('src="data:image/jpeg') == page.count("src=") == 6
    assert read_csv_rows(out / "repeated-captions.csv")[0]["caption"] == f"'{text}"
    assert read_csv_rows(out / "exclude.csv")[0]["image"] == "'=a&b.png"
    assert read_image_names(write_pool(tmp_path, rows, exclude="audit/exclude.csv")) == {"b.jpg"}


def test_a_users_own_list_is_not_overwritten(tmp_path, siglip_eval_command):
    (tmp_path / "groups.csv").write_text("mine")
    pool = write_pool(tmp_path, [create_image_row(tmp_path, "a.png", 1)])
    assert siglip_eval_command("audit", pool, "--out", tmp_path).status == 2
    assert (tmp_path / "groups.csv").read_text() == "mine"


def test_only_a_model_named_on_the_command_line_must_open(tmp_path, siglip_eval_command):
    (model := tmp_path / "model").mkdir()
    pool = write_pool(
        tmp_path, [create_image_row(tmp_path, "a.png", 1)], settings={"model": "model"}
    )
    command = ("audit", pool, "--out", tmp_path / "audit")
    assert siglip_eval_command(*command).status == 0
    assert "config.json" in read_report(tmp_path / "audit")["tokens"]["reason"]
    assert siglip_eval_command(*command, "--model", model).status == 2


def test_the_overlap_error_names_the_list_that_fixes_it(tmp_path, leaky):
    test = open_with_source(write_pool(tmp_path, leaky[0], "test"))
    train = open_with_source(write_pool(tmp_path, leaky[1], "train"))
    with pytest.raises(
        CheckFailed, match=r"(?s)t-near\.png and .*near\.jpg.*4 of .* 5 .*mend\.csv"
    ):
        refuse_overlap(train, test, tmp_path / "mend.csv")
    train = open_with_source(write_pool(tmp_path, leaky[1], "train", exclude="mend.csv"))
    assert [image.id for image in train[1].images] == ["clean.png"]
    assert not find_overlap(test[1], train[1])


def test_a_group_of_queries_in_both_pools_is_rejected(tmp_path):
    def build_pool(name, seed, group):
        query = {"caption": name, "caption_id": "q", "group": group}
        (tmp_path / f"{name}.txt").write_text(f"q 0 {name}.png 1")
        rows = [create_image_row(tmp_path, f"{name}.png", seed), query]
        return open_with_source(write_pool(tmp_path, rows, name, judgments=f"{name}.txt"))

    test = build_pool("test", 1, "customer 7")
    refuse_overlap(build_pool("apart", 2, "customer 8"), test, tmp_path / "mend.csv")
    with pytest.raises(CheckFailed, match="customer 7"):
        refuse_overlap(build_pool("tied", 3, "customer 7"), test, tmp_path / "mend.csv")


def test_the_photo_that_flickr_and_coco_share(tmp_path, real_data):
    flickr = {"annotations": "Flickr8k.token.txt", "images": "images"}
    data = {key: str(real_data / "flickr4k" / name) for key, name in flickr.items()}
    (train := tmp_path / "train.yaml").write_text(
        yaml.safe_dump({"data": data | {"split": "train"}})
    )
    audit = audit_pool(real_data / "coco500", train)
    [shared] = audit.overlap.shared
    assert [entry.image.ref.name for entry in shared.kept + shared.dropped] == [
        "000000110449.jpg",
        "2947274789_a1a35b33c3.jpg",
    ]
    assert len(audit.duplicates) == 1


def test_ucm_repeats_captions_and_its_textures_are_no_copies(real_data):
    summary = audit_pool(real_data / "ucm").to_dict()
    assert summary["captions"]["by_split"]["test"] == {"total": 1050, "distinct": 377}
    assert [entry["kind"] for entry in summary["duplicates"]] == ["same file"]


@pytest.mark.verify
def test_cifar10_has_few_copies(real_data):
    # 15 of the sets are different crops of one photo.
    assert len(audit_pool(real_data / "cifar10/test.parquet").duplicates) <= 20


@pytest.mark.verify
def test_siglip_cuts_long_captions_and_loses_decimal_points(tmp_path):
    texts = ["1.5 L of water", "15 L of water", "a very " * 40 + "long caption", "a dog"]
    rows = [
        create_image_row(tmp_path, f"{seed}.png", seed, caption=text)
        for seed, text in enumerate(texts)
    ]
    model = "google/siglip-base-patch16-224"
    tokens = audit_pool(write_pool(tmp_path, rows), model=model, out=tmp_path / "audit").tokens
    assert tokens["collision_examples"] == [texts[:2]]
    assert tokens["truncated_examples"] == texts[2:3]
    page = (tmp_path / "audit/audit.html").read_text(encoding="utf-8")
    assert all(text in page for text in texts[:3])
