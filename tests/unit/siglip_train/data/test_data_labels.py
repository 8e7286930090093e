"""The loss's view of each batch, against a matrix worked out pair by pair from the rows."""

import random

import numpy as np
import pytest
import torch

from siglip_train.data.config import TrainingSource
from siglip_train.data.mixture import open_mixture
from siglip_train.losses.api import loss_with_report
from siglip_train.losses.oracle import label_pairs
from tests.support.data_helpers import (
    create_flat_png,
    create_manifest_source,
    create_shard_source,
    decode_batch_texts,
    decode_image_numbers,
    load_test_batches,
)
from tests.support.data_samples import write_sample_csv, write_sample_file


def compute_verdicts(batch):
    """'+', '-' or '?' for each pair of the batch, as the loss will take it."""
    pairs = label_pairs(**{name: ids.numpy() for name, ids in batch.labels.items()})
    return np.where(pairs.positive, "+", np.where(pairs.negative, "-", "?")).tolist()


def seen_verdicts(loaded):
    seen = {}
    for batch in loaded:
        for image, row in zip(decode_image_numbers(batch), compute_verdicts(batch), strict=True):
            for text, verdict in zip(decode_batch_texts(batch), row, strict=True):
                seen.setdefault((image, text), set()).add(verdict)
    return {pair: "".join(sorted(observed)) for pair, observed in seen.items()}


def random_source(directory, rng):
    """Few pictures and wordings, so that both repeat. Gives each pair's verdict too."""
    rows = []
    for file in range(12):
        picture, item = (
            rng.randrange(16),
            rng.choice(["", "", *(directory.name + n for n in "123")]),
        )
        for caption_index in range(rng.randint(1, 3)):
            text = rng.choice([str.lower, str.upper])(f"text {rng.randrange(25)}")
            ids = {
                "file": f"f{file}",
                "image_id": f"f{file}",
                "caption_id": f"c{file}-{caption_index}",
            }
            rows.append({"image": picture, "caption": text, "item": item, "group": "g", **ids})
    judged = {
        (rng.choice(rows)["caption_id"], rng.choice(rows)["image_id"]): verdict
        for verdict in ["positive", "ignore", "negative"] * 15
    }
    header = [("caption_id", "image_id", "judgment")]
    judgments = write_sample_csv(
        directory / "j.csv", header + [(*pair, v) for pair, v in judged.items()]
    )
    facts = []
    for image in rows:
        for caption in rows:
            together = image["file"] == caption["file"] or image["item"] == caption["item"] != ""
            usual = "positive" if together else "negative"
            verdict = judged.get((caption["caption_id"], image["image_id"]), usual)
            facts.append((image["image"], caption["caption"].lower(), verdict))
    return create_manifest_source(directory, rows, judgments=judgments), facts


@pytest.mark.parametrize("seed", range(6))
def test_every_pair_gets_the_verdict_that_the_data_gives(tmp_path, seed):
    rng = random.Random(seed)
    sources, facts = zip(*(random_source(tmp_path / name, rng) for name in "ab"), strict=True)
    facts = {fact for each in facts for fact in each}
    loaded = load_test_batches(
        open_mixture(sources), 12, 10, captions_per_image=1 + seed % 2, seed=seed
    )
    seen = seen_verdicts(loaded)
    assert set(seen.values()) == {"+", "-", "?"}
    for pair, verdict in seen.items():
        ignored = "?" if (*pair, "ignore") in facts else "-"
        assert verdict == ("+" if (*pair, "positive") in facts else ignored), pair

    for batch in loaded:
        embeds = torch.ones(len(batch.images), 2), torch.ones(len(batch.texts), 2)
        _, report = loss_with_report("sigmoid", *embeds, 0.0, 0.0, **batch.labels)
        counts = [np.equal(compute_verdicts(batch), sign).sum() for sign in "+-?"]
        assert [report.positive_pairs, report.negative_pairs, report.ignored_pairs] == counts


@pytest.mark.parametrize("streamed", [False, True])
def test_a_caption_that_was_not_drawn_still_matches_and_nothing_chains(tmp_path, streamed):
    rows = [
        {"image": 1, "caption": ["c1", "c2"], "group": "g"},
        {"image": 2, "caption": ["C2", "c3"], "group": "g"},
    ]
    source = (
        create_shard_source(tmp_path, rows, 1)
        if streamed
        else create_manifest_source(tmp_path, rows)
    )
    loaded = [batch for seed in range(8) for batch in load_test_batches(source, 2, 2, seed=seed)]
    assert {"c1", "c2"} in [set(decode_batch_texts(batch)) for batch in loaded]
    assert seen_verdicts(loaded) == {
        **{(1, "c1"): "+", (1, "c2"): "+", (1, "c3"): "-"},
        **{(2, "c1"): "-", (2, "c2"): "+", (2, "c3"): "+"},
    }


def test_an_item_holds_across_shards_and_for_the_same_wording(tmp_path):
    rows = [
        {"image": 1, "caption": "front", "item": "shoe"},
        {"image": 2, "caption": "back", "item": "shoe"},
        {"image": 3, "caption": "back"},
    ]
    seen = seen_verdicts(load_test_batches(create_shard_source(tmp_path, rows, 1), 1, 3))
    assert {pair for pair in seen if seen[pair] != "+"} == {(3, "front")}


def test_an_item_stays_positive_when_duplicates_are_negative(tmp_path):
    rows = [{"image": n, "caption": f"view {n}", "item": f"item {n // 2}"} for n in range(4)]
    [batch] = load_test_batches(create_manifest_source(tmp_path, rows), 1, 4)
    ids = {name: values.numpy() for name, values in batch.labels.items()}
    assert label_pairs(**ids, duplicates="negative").positive.sum() == 8


def test_an_items_name_in_two_sources_is_left_undecided(tmp_path):
    first = create_manifest_source(tmp_path / "a", [{"image": 1, "caption": "one", "item": "7"}])
    second = create_manifest_source(tmp_path / "b", [{"image": 2, "caption": "two", "item": "7"}])
    seen = seen_verdicts(load_test_batches(open_mixture([first, second]), 1, 2))
    assert seen == {(1, "one"): "+", (2, "two"): "+", (1, "two"): "?", (2, "one"): "?"}


def test_images_of_a_class_match_all_its_prompts(tmp_path):
    for number in range(8):
        write_sample_file(
            tmp_path / ("tennis_court", "beach")[number % 2] / f"{number}.png",
            create_flat_png(number),
        )
    source = TrainingSource(images=tmp_path, templates=["a {c}", "{c} from above"])
    seen = seen_verdicts(load_test_batches(source, 8, 4))
    texts = {"a tennis court", "tennis court from above", "a beach", "beach from above"}
    assert {text for _, text in seen} == texts
    for (image, text), verdict in seen.items():
        assert verdict == ("+" if ("beach" in text) == bool(image % 2) else "-")


def test_queries_with_judgments_are_trained_as_positives(tmp_path):
    for number in range(3):
        write_sample_file(tmp_path / "corpus" / f"{number}.png", create_flat_png(number))
    source = TrainingSource(
        images=tmp_path / "corpus",
        queries=write_sample_file(tmp_path / "queries.tsv", "q1\tred\nq2\tblue\n"),
        judgments=write_sample_file(
            tmp_path / "qrels.txt", "q1 0 0.png 1\nq2 0 1.png 1\nq1 0 1.png -1\n"
        ),
    )
    mixture = open_mixture([source])
    assert mixture.build_manifest()["sources"][0]["images_without_captions"] == 1
    seen = seen_verdicts(load_test_batches(mixture, 1, 2))
    assert seen == {(0, "red"): "+", (1, "blue"): "+", (1, "red"): "?", (0, "blue"): "-"}
