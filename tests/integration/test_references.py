"""Released models on real data, against figures measured elsewhere."""

import json

import pytest

from siglip_eval import compare_runs, run_pool

pytestmark = pytest.mark.verify
SIGLIP, SIGLIP2 = "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"
# Recall@1, 5 and 10 from transformers' model and pixels in float32: text to image, then back.
COCO500 = {
    SIGLIP: ([70.82, 92.61, 97.76], [84.2, 96.6, 98.8]),
    SIGLIP2: ([75.42, 94.80, 98.68], [86.8, 98.6, 99.6]),
}


@pytest.fixture
def scored(real_data, tmp_path, monkeypatch):
    # The user's own cache, so that a second `make verify` is quick.
    monkeypatch.delenv("SIGLIP_CACHE")

    def score(model, config, **options):
        (tmp_path / "pool.yaml").write_text(json.dumps(config, default=str))
        return run_pool(tmp_path / "pool.yaml", model, out=tmp_path / model, **options)

    return score


def coco500(real_data):
    directory = real_data / "coco500"
    return {"data": {"annotations": directory / "captions.json", "images": directory / "images"}}


@pytest.mark.parametrize("model", COCO500)
def test_coco500_recalls_are_within_one_query(scored, real_data, model):
    retrieval = scored(model, coco500(real_data)).result["retrieval"]
    for task, expected in zip(("text_to_image", "image_to_text"), COCO500[model], strict=True):
        found = [100 * retrieval[task][f"recall@{k}"]["value"] for k in (1, 5, 10)]
        assert found == pytest.approx(expected, abs=100 / retrieval[task]["queries"])


def test_siglip_2_is_better_on_coco500(scored, real_data, tmp_path):
    runs = [scored(model, coco500(real_data)).folder for model in COCO500]
    first = compare_runs(*runs, out=tmp_path / "comparison").result["differences"][0]
    assert (first["task"], first["metric"], first["verdict"]) == (
        "text_to_image",
        "recall@1",
        "better",
    )
    assert first["difference"]["low"] < 0.7542 - 0.7082 < first["difference"]["high"]


def test_cifar10_is_near_open_clips_published_accuracy(scored, real_data):
    config = {
        "data": {"annotations": real_data / "cifar10/test.parquet"},
        "zero_shot": {"templates": real_data / "cifar10/templates.json"},
    }
    zero_shot = scored(SIGLIP, config, precision="bfloat16").result["zero_shot"]
    assert (zero_shot["queries"], len(zero_shot["templates"])) == (10_000, 18)
    assert 100 * zero_shot["top1"]["value"] == pytest.approx(92.34, abs=0.3)
