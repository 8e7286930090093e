import json
import shutil
import subprocess
import sys

import pytest

from siglip_eval.core.errors import CheckFailed, InputError
from siglip_eval.data.dedup import fingerprints
from siglip_eval.data.pool import load_pool
from siglip_train.data.config import TrainingSource
from siglip_train.data.mixture import open_mixture
from tests.support.data_helpers import (
    create_corrupt_jpeg,
    create_flat_png,
    create_manifest_source,
    create_plain_rows,
    create_shard_source,
    create_textured_image,
    decode_batch_texts,
    decode_image_numbers,
    get_batch_contents,
    image_to_bytes,
    load_test_batches,
    shuffle_test_rows,
)
from tests.support.data_samples import write_sample_csv, write_sample_file, write_sample_parquet


def write_source(kind, directory, rows, draw=create_flat_png, **keys):
    if kind == "shards":
        return create_shard_source(directory, rows, 3, draw, shuffle_shards=1, **keys)
    return create_manifest_source(directory, rows, draw, **keys)


both_kinds = pytest.mark.parametrize("kind", ["manifest", "shards"])


@pytest.mark.multiprocess
def test_opening_a_mixture_loads_no_torch():
    code = "import sys, siglip_train.data.mixture; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_batches_and_fingerprint_follow_content_alone(tmp_path):
    rows = create_plain_rows(range(9), captions=2)
    renamed = [
        row | {"file": f"other{row['image'] * 7 % 9}", "caption": row["caption"][::-1]}
        for row in shuffle_test_rows(rows)
    ]
    embedded = [
        row | {"image": {"bytes": create_flat_png(row["image"]), "path": None}} for row in rows
    ]
    mixtures = [
        open_mixture([source])
        for source in (
            create_manifest_source(tmp_path / "a", rows, name="x"),
            create_manifest_source(tmp_path / "b", renamed, name="x"),
            TrainingSource(
                annotations=write_sample_parquet(tmp_path / "c.parquet", embedded), name="x"
            ),
        )
    ]
    assert len({mixture.fingerprint for mixture in mixtures}) == 1
    assert (
        len(
            {
                str(list(map(get_batch_contents, load_test_batches(mixture, 4, 4))))
                for mixture in mixtures
            }
        )
        == 1
    )
    assert len({tuple(mixture.captions()) for mixture in mixtures}) == 1


@both_kinds
def test_the_fingerprint_sees_each_change_that_training_would(tmp_path, kind):
    rows = create_plain_rows(range(4))
    changes = [{}, {"caption": "other"}, {"image": 99}, {"item": "shoe"}]
    sources = [
        write_source(kind, tmp_path / str(number), [rows[0] | change, *rows[1:]])
        for number, change in enumerate(changes)
    ]
    weighted = [source.model_copy(update={"weight": 1.0}) for source in sources[:2]]
    heavier = weighted[1].model_copy(update={"weight": 2.0})
    mixtures = [*([source] for source in sources), weighted, [weighted[0], heavier]]
    assert len({open_mixture(each).fingerprint for each in mixtures}) == 6
    copy = shutil.copytree(tmp_path / "0", tmp_path / "moved")
    moved = sources[0].model_copy(update={"annotations": copy})
    assert open_mixture([moved]).fingerprint == open_mixture(sources[:1]).fingerprint


@both_kinds
def test_the_manifest_states_what_is_trained_on(tmp_path, kind):
    rows = [
        row | {"split": "train" if n < 6 else "test", "label": "ab"[n % 2], "license": "CC0"}
        for n, row in enumerate(create_plain_rows(range(8), captions=2))
    ]
    del rows[1]["license"]
    left_out = write_sample_csv(tmp_path / "out.csv", [["image"], ["0.png"], ["7.png"]])
    if kind == "shards":
        write_sample_csv(left_out, [["image"], ["000.tar/0.png"], ["002.tar/7.png"]])
    source = write_source(kind, tmp_path / "photos", rows, split="train", exclude=left_out)
    mixture = open_mixture([source], replay=[source], replay_share=0.25)
    first, second = json.loads(json.dumps(mixture.build_manifest()))["sources"]
    assert (
        first.items()
        >= {
            "name": "photos-train",
            "share": 0.75,
            "images": 5,
            "captions": 10,
            "excluded": 1,
            "splits": {"train": 5},
            "labels": {"a": 2, "b": 3},
            "licenses": {"CC0": 4, "not stated": 1},
        }.items()
    )
    assert (second["name"], second["replay"]) == ("photos-train-2", True)
    assert set(decode_image_numbers(*load_test_batches(mixture, 3, 5))) == {1, 2, 3, 4, 5}
    write_sample_csv(left_out, [["image"], ["typo.png"]])
    with pytest.raises(InputError, match=r"no image 'typo\.png'"):
        open_mixture([source])


@both_kinds
def test_bad_images_are_all_named_before_any_step(tmp_path, kind):
    def draw(number):
        return {1: create_corrupt_jpeg(), 4: create_corrupt_jpeg() + b"again"}.get(
            number
        ) or create_flat_png(number)

    source = write_source(kind, tmp_path, create_plain_rows(range(6)), draw)
    for _ in range(2):
        with pytest.raises(InputError, match=r"(?s)(?=.*1\.png: it is cut)(?=.*4\.png: it is cut)"):
            open_mixture([source])
    skipping = open_mixture([source.model_copy(update={"skip_bad_images": True})])
    assert sorted(decode_image_numbers(*load_test_batches(skipping, 1, skipping.size))) == [
        0,
        2,
        3,
        5,
    ]
    assert len(skipping.build_manifest()["sources"][0]["skipped"]) == 2


@both_kinds
def test_labels_become_captions(tmp_path, kind):
    rows = [{"image": n, "label": f"n0{n % 2}"} for n in range(4)]
    source = write_source(kind, tmp_path / "data", rows)
    with pytest.raises(InputError, match="'classes' in this source"):
        open_mixture([source])
    names = write_sample_file(tmp_path / "names.json", {"n00": "cat", "n01": "dog"})
    [batch] = load_test_batches(source.model_copy(update={"classes": names}), 1, 4)
    assert decode_batch_texts(batch) == [
        f"a photo of a {('cat', 'dog')[n % 2]}." for n in decode_image_numbers(batch)
    ]


def test_templates_add_to_captions_only_when_asked(tmp_path):
    rows = [{"image": n, "caption": f"own {n}", "label": f"class {n}"} for n in range(2)]
    assert sorted(open_mixture([create_manifest_source(tmp_path, rows)]).captions()) == [
        "own 0",
        "own 1",
    ]
    both = open_mixture([create_manifest_source(tmp_path, rows, templates="name")])
    assert sorted(both.captions()) == ["class 0", "class 1", "own 0", "own 1"]


def test_mistakes_in_a_mixture_are_explained(tmp_path):
    source = create_manifest_source(tmp_path / "a", create_plain_rows(range(2)))
    named, weighted, templated = (
        source.model_copy(update=change)
        for change in ({"name": "x"}, {"weight": 2.0}, {"templates": ("photo",)})
    )
    for sources, options, message in [
        ([], {}, "no training data"),
        ([named, named], {}, "Two sources are named 'x'"),
        ([source, weighted], {}, "has no 'weight'"),
        ([source], {"replay": [source]}, "Replay needs both"),
        ([source], {"replay": [source], "replay_share": 1}, "Replay needs both"),
        ([templated], {}, "has no labels"),
        (
            [create_manifest_source(tmp_path / "b", [{"image": 1, "caption": []}])],
            {},
            "nothing to train on",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            open_mixture(sources, **options)


def draw_photo(number):
    """Numbers from 100 are smaller, recompressed copies of those below."""
    if number < 100:
        return image_to_bytes(create_textured_image(number))
    return image_to_bytes(create_textured_image(number - 100).resize((72, 72)), "JPEG", quality=85)


def held_out(name, source):
    return name, source, load_pool(source)


@both_kinds
def test_overlap_is_refused_with_a_list_that_mends_it(tmp_path, kind, monkeypatch):
    rows = create_plain_rows([1, 2, 3, 4, 20, 131])
    rows[2] |= {"item": "shoe"}
    rows[3] |= {"group": "shoot"}
    train = write_source(kind, tmp_path / "train", rows, draw_photo)
    replay = create_manifest_source(tmp_path / "old", create_plain_rows([7, 30]), draw_photo)
    dev_rows = [*create_plain_rows([20]), {"image": 21, "caption": "x", "item": "shoe"}]
    broad_rows = [*create_plain_rows([30, 31]), {"image": 32, "caption": "x", "group": "shoot"}]
    pools = [
        held_out("dev", create_manifest_source(tmp_path / "dev", dev_rows, draw_photo)),
        held_out("broad", create_manifest_source(tmp_path / "broad", broad_rows, draw_photo)),
    ]
    decoded, fingerprint = [], fingerprints.compute_fingerprint
    monkeypatch.setattr(
        fingerprints, "compute_fingerprint", lambda d: decoded.append(d) or fingerprint(d)
    )
    out = tmp_path / "out"
    with pytest.raises(CheckFailed) as caught:
        open_mixture([train], replay=[replay], replay_share=0.5).validate_no_overlap(pools, out)
    for said in ("'dev'", "'broad'", "same file", "near-duplicate", "item 'shoe'", "group 'shoot'"):
        assert said in str(caught.value)
    assert len(decoded) == len(set(decoded)) == 11

    train, replay = (
        source.model_copy(update={"exclude": (out / f"exclude-{name}.csv",)})
        for name, source in (("train", train), ("old", replay))
    )
    mended = open_mixture([train], replay=[replay], replay_share=0.5)
    mended.validate_no_overlap(pools, out)
    assert sorted(mended.captions()) == [f"image {number} text 0" for number in (1, 2, 7)]


@both_kinds
def test_a_shared_group_file_ties_the_two_sides(tmp_path, kind):
    test = create_manifest_source(tmp_path / "test", create_plain_rows([8, 9]), draw_photo)
    train = write_source(kind, tmp_path / "train", create_plain_rows(range(5)), draw_photo)
    open_mixture([train]).validate_no_overlap([held_out("test", test)], tmp_path)
    hashes = [load_pool(source).images[0].sha256 for source in (train, test)]
    groups = write_sample_csv(
        tmp_path / "groups.csv", [("sha256", "group"), *((h, "g") for h in hashes)]
    )
    train, test = (source.model_copy(update={"groups": (groups,)}) for source in (train, test))
    with pytest.raises(CheckFailed, match="concerns 1 of its 5 images"):
        open_mixture([train]).validate_no_overlap([held_out("test", test)], tmp_path)
