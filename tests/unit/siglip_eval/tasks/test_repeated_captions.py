"""Pools whose images share captions: linked groups, mean recall, and captions new to a model."""

import json

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from siglip_eval import InputError, compare_runs, run_pool
from siglip_eval.data.poolfile import open_pool
from siglip_eval.tasks.split import split_pool
from tests.support.pictures import create_image_row, read_lines, write_pool
from tests.support.pools import save_vectors, write_embedded_pool

COUNT = 60
LINKED = "group_by: caption\n"


def build_captions(number):
    """One to three of its own, and one that three neighbours share."""
    return [f"own {number} <{index}>" for index in range(1 + number % 3)] + [f"kind {number // 3}"]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A weak and a strong model's run, and their scores of captions by images."""
    directory, generator = tmp_path_factory.mktemp("shared"), np.random.default_rng(0)
    vectors = np.linalg.qr(generator.normal(size=(COUNT, COUNT)))[0]
    images = {f"i{n}": vectors[n] for n in range(COUNT)}
    pairs = [(n, text) for n in range(COUNT) for text in build_captions(n)]
    rows = [{"image": f"i{n}", "caption": text} for n, text in pairs]
    pool = write_embedded_pool(directory / "pool", rows, images, {"x": vectors[0]}, LINKED)
    runs, scores = [], []
    for name, noise in (("weak", 0.9), ("strong", 0.4)):
        texts = {text: vectors[n] + noise * generator.normal(size=COUNT) for n, text in pairs}
        model = save_vectors(directory / f"{name}.npz", images, texts)
        runs.append(run_pool(pool, model, out=directory / name))
        scores.append(np.array([texts[text] for _, text in pairs]) @ vectors.T)
    return runs, scores, pairs


def test_images_that_share_a_caption_are_one_group_and_nothing_else_changes(tmp_path):
    generator = np.random.default_rng(1)
    uses = generator.random((40, 50)) < 0.025
    spellings = ["Field {}.", "field  {}", "FIELD {} ."]
    rows = [{"image": f"i{n}", "caption": f"own {n}"} for n in range(40)]
    rows += [
        {"image": f"i{n}", "caption": spellings[n % 3].format(k)} for n, k in np.argwhere(uses)
    ]
    images = {f"i{n}": [1.0] for n in range(40)}
    plain, linked = (
        open_pool(write_embedded_pool(tmp_path, rows, images, {"x": [1.0]}, extra))[1]
        for extra in ("", LINKED)
    )
    count, expected = connected_components(uses @ uses.T)
    expected = expected[[int(image.id[1:]) for image in linked.images]]
    actual = linked.image_groups
    assert 5 < count < len(set(plain.image_groups)) == 40
    assert ((actual[:, None] == actual) == (expected[:, None] == expected)).all()
    assert (linked.caption_groups == actual[linked.positives.indices]).all()
    assert linked.hash == plain.hash


def test_a_split_keeps_linked_images_together(tmp_path):
    rows = [create_image_row(tmp_path, f"{n}.png", n, size=(48, 48)) for n in range(60)]
    rows = [record | {"caption": f"kind {n // 3}"} for n, record in enumerate(rows)]
    split_pool(write_pool(tmp_path, rows, settings={"group_by": "caption"}), tmp_path / "out")
    parts = [read_lines(path) for path in (tmp_path / "out").glob("*.jsonl")]
    assert len(parts) == 4
    assert sum(len({record["caption"] for record in part}) for part in parts) == 20
    assert open_pool(tmp_path / "out/test.yaml")[0].group_by == "caption"


def test_mean_recall_is_the_mean_of_six_metrics_with_unequal_query_counts(scored, tmp_path):
    runs = scored[0]
    result = compare_runs(*(r.folder for r in runs), metrics=["mean_recall"], out=tmp_path).result
    (actual,) = result["differences"]
    weak, strong = (
        np.mean([r.summary(task)[f"recall@{k}"]["value"] for task in r.queries for k in (1, 5, 10)])
        for r in runs
    )
    assert (actual["task"], result["groups"]) == ("both_directions", COUNT // 3)
    assert actual["baseline"]["value"] == pytest.approx(weak)
    assert actual["candidate"]["value"] == pytest.approx(strong)
    assert actual["difference"]["value"] == pytest.approx(strong - weak)
    assert 0 < actual["difference"]["low"] < strong - weak < actual["difference"]["high"]
    assert "Both directions Mean recall" in (tmp_path / "comparison.html").read_text()


@pytest.mark.parametrize("linked", [True, False])
def test_a_small_gain_in_every_group_has_an_interval_above_zero(tmp_path, linked):
    """Each of ten groups wins one query in ten."""
    basis, numbers = np.eye(100), range(100)
    images = {f"i{n}": basis[n] for n in numbers}
    rows = [{"image": f"i{n}", "caption": f"own {n}"} for n in numbers]
    rows += [{"image": f"i{n}", "caption": f"kind {n // 10}"} for n in numbers]
    right = {record["caption"]: images[record["image"]] for record in rows}
    wrong = right | {f"own {n}": -basis[n] for n in numbers[::10]}
    pool = write_embedded_pool(tmp_path / "pool", rows, images, right, LINKED * linked)
    before = run_pool(pool, save_vectors(tmp_path / "a.npz", images, wrong), out=tmp_path / "a")
    after = run_pool(pool, out=tmp_path / "b")
    actual = compare_runs(before.folder, after.folder, metrics=["mrr"], out=tmp_path / "out")
    first = actual.result["differences"][0]
    assert (first["verdict"], first["difference"]["low"] > 0) == ("better", True)
    assert first["p_uncorrected"] == pytest.approx(2 / 2**10, abs=1e-12 if linked else 0.002)


def test_only_unseen_captions_are_compared(scored, siglip_eval_command, tmp_path):
    runs, scores, pairs = scored
    seen = [f"Kind  {n}." for n in range(20)] + ["own 0 <0>"]
    lines = [f"a.png,{text},train\n" for text in seen[:10]] + ["b.png,own 1 <0>,test\n"]
    (tmp_path / "one.csv").write_text("image,caption,split\n" + "".join(lines))
    (tmp_path / "one.yaml").write_text("data: {annotations: one.csv, split: train}")
    (tmp_path / "two.jsonl").write_text(json.dumps({"image": "a.png", "caption": seen[10:]}))
    (tmp_path / "two.yaml").write_text("data: {annotations: two.jsonl}")
    finished = siglip_eval_command(
        *("compare", runs[0].folder, runs[1].folder, "--out", tmp_path / "out"),
        *("--unseen-in", tmp_path / "one.yaml", "--unseen-in", tmp_path / "two.yaml"),
        *("--metric", "recall@5", "--metric", "mean_recall"),
    )
    assert "Only the 119 of 180 caption queries" in finished.out
    mean, fifth = json.loads((tmp_path / "out/comparison.json").read_text())["differences"]
    unseen_pairs = [
        (row_index, n) for row_index, (n, text) in enumerate(pairs) if text.startswith("own")
    ][1:]
    for role, matrix in zip(("baseline", "candidate"), scores, strict=True):
        above = np.array(
            [(matrix[row_index] > matrix[row_index, n]).sum() for row_index, n in unseen_pairs]
        )
        assert fifth[role]["value"] == pytest.approx((above < 5).mean())
        assert mean[role]["value"] == pytest.approx((above[:, None] < [1, 5, 10]).mean())
    assert mean["task"] == fifth["task"] == "text_to_image"
    assert "kind " not in (tmp_path / "out/comparison.html").read_text().split("<body")[1]


def test_training_data_that_leaves_no_caption_or_has_none_is_rejected(scored, tmp_path):
    directories = [run.folder for run in scored[0]]
    with pytest.raises(InputError, match="Every caption of the runs is also in"):
        compare_runs(
            *directories, unseen_in=scored[0][0].result["pool"]["file"], out=tmp_path / "out"
        )
    (tmp_path / "labels.csv").write_text("image,label\na.png,field\n")
    (tmp_path / "labels.yaml").write_text("data: {annotations: labels.csv}")
    with pytest.raises(InputError, match="has no captions"):
        compare_runs(*directories, unseen_in=[tmp_path / "labels.yaml"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
