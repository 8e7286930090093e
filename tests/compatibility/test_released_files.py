"""Files that 0.2.1 stored still work, through the calls and attributes that its docs show."""

import base64
import json
import re
import threading
import typing
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import siglip_eval
import siglip_train
from siglip_eval.data.overlap import find_overlap
from siglip_eval.data.readers import read_rows
from siglip_eval.serve.limits import Limits
from siglip_train.records.curves import write_curves
from tests.compatibility import workflow
from tests.support.hub_server import read_directory_files

IMAGE = "data/images/test-0.png"
CARD_WARNING = "The vocabulary was trained on the training captions"


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with workflow.enter_workspace(workflow.extract_archive(tmp_path)) as server:
        yield server


def read_json(path):
    return json.loads(Path(path).read_text())


def compute_cosines(encoder, contract):
    return (encoder.encode_images([IMAGE]) @ encoder.encode_texts(contract["results"]["texts"]).T)[
        0
    ]


@pytest.mark.parametrize(("variant", "tolerance"), [("float32", 1e-5), ("int8", 0.03)])
def test_a_package_gives_its_vectors_and_keeps_its_fingerprint(variant, tolerance, contract):
    encoder = siglip_eval.load_encoder("out/package", variant=variant)
    expected = contract["results"]
    np.testing.assert_allclose(
        compute_cosines(encoder, contract), expected["package"], atol=tolerance
    )
    path = encoder.checkpoint.files.path(f"thresholds/{variant}.json")
    thresholds = siglip_eval.load_thresholds(path, encoder)
    assert thresholds.fingerprint == expected["fingerprints"][variant]


def test_the_snippets_of_a_published_model_card_run():
    card = Path("out/package/README.md").read_text()
    snippets = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    toolkit, reference, onnx_only = namespaces = [{} for _ in snippets]
    for snippet, namespace in zip(snippets, namespaces, strict=True):
        exec(
            snippet.replace("path/to/package", "out/package").replace("photo.jpg", IMAGE), namespace
        )
    assert "thresholds" in toolkit
    np.testing.assert_allclose(toolkit["cosines"], reference["cosines"], atol=0.03)
    np.testing.assert_allclose(toolkit["texts"], onnx_only["texts"], atol=1e-5)


@pytest.mark.slow
def test_the_canary_of_a_package_passes():
    siglip_eval.run_canary("out/package").check()


def test_a_lock_file_loads_its_variant_and_passes_its_canary(hub, contract):
    lock = read_json("out/model.lock.json")
    hub.add_repo(lock["repo"]).commit(
        read_directory_files(Path("out/package")), name=lock["commit"]
    )
    locked = siglip_eval.load_encoder("out/model.lock.json")
    local = siglip_eval.load_encoder("out/package", "int8")
    np.testing.assert_array_equal(*(compute_cosines(e, contract) for e in (locked, local)))
    workflow.run_command("siglip-pack canary out/model.lock.json")


def test_thresholds_apply_their_stored_values():
    path = "out/calibration/thresholds.json"
    stored = read_json(path)["calibration"]
    thresholds = siglip_eval.load_thresholds(path, siglip_eval.load_encoder("model"))
    margins = np.array([-1e-4, 1e-4])
    assert thresholds.match(stored["match"]["cosine"] + margins).tolist() == [False, True]
    abstentions = thresholds.abstain(stored["abstain"]["cosine"] + margins, gallery_size=2)
    assert abstentions.tolist() == [True, False]
    assert thresholds.can_abstain(2) and not thresholds.can_abstain(10_000)
    logit = stored["sigmoid"]["scale"] * 0.5 + stored["sigmoid"]["bias"]
    assert thresholds.probability([0.5]) == pytest.approx([1 / (1 + np.exp(-logit))])
    with pytest.raises(siglip_eval.InputError, match="weights"):
        siglip_eval.load_thresholds(path, siglip_eval.load_encoder("out/package"))


def test_an_index_is_searched_and_updated():
    encoder = siglip_eval.load_encoder("out/package", "int8")
    index = siglip_eval.open_index("out/index", encoder)
    item_ids = list(read_json("out/index/siglip_index.json")["items"])
    query = encoder.encode_texts(["red circle"])
    cosines = encoder.encode_images([f"data/{item_id}" for item_id in item_ids]) @ query[0]
    (hits,) = index.search(query, k=100)
    expected = dict(zip(item_ids, cosines.tolist(), strict=True))
    assert {hit.id: hit.cosine for hit in hits} == pytest.approx(expected, abs=0.02)
    index, _ = siglip_eval.update_index(
        "out/index", "train.yaml", model="out/package", variant="int8"
    )
    assert len(index.search(query, k=100)[0]) == 30 + 24


def test_an_index_is_served_with_its_thresholds(contract):
    options = {"index": "out/index", "port": 0, "limits": Limits()}
    with siglip_eval.open_server("out/package", "int8", **options) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
                body = {"text": "red circle", "k": 3, "thumbnails": True}
                response = client.post("/search", json=body).raise_for_status().json()
                image = base64.b64encode(Path(IMAGE).read_bytes()).decode()
                by_image = client.post("/search", json={"image": image}).raise_for_status().json()
        finally:
            server.should_exit = True
            thread.join()
    assert contract["results"]["fingerprints"]["int8"][:12] in json.dumps(response["model"])
    assert by_image["results"][0]["cosine"] == pytest.approx(1, abs=0.01)
    encoder = siglip_eval.load_encoder("out/package", "int8")
    thresholds = siglip_eval.load_thresholds("out/package/thresholds/int8.json", encoder)
    assert len(response["results"]) == 3 and isinstance(response["abstain"], bool)
    for hit in response["results"]:
        assert hit["probability"] == pytest.approx(thresholds.probability(hit["cosine"]), abs=1e-4)
        assert hit["match"] == thresholds.match(hit["cosine"]) and hit["thumbnail"]


@pytest.mark.parametrize("name", ["finetune", "hold-out", "scratch"])
def test_a_paused_run_ends_where_the_release_did(name, contract):
    run_directory, expected = Path("paused", name), contract["results"][name]
    paused = siglip_eval.load_encoder(max(run_directory.glob("checkpoints/step-*")))
    assert np.abs(compute_cosines(paused, contract) - expected).max() > 1e-3
    records = (run_directory / "records.jsonl").read_text()
    siglip_train.train(f"{name}.yaml", run_directory)
    assert (run_directory / "records.jsonl").read_text().startswith(records)
    final = siglip_eval.load_encoder(run_directory / "final")
    np.testing.assert_allclose(compute_cosines(final, contract), expected, atol=1e-4)
    (run_directory / "curves.html").unlink()
    write_curves(run_directory)
    assert (run_directory / "curves.html").is_file()


def test_a_paused_study_ends_where_the_release_did_and_repeats(contract):
    def read_trials():
        return {
            p.parent.name: read_json(p) for p in Path("paused/study").glob("trials/*/trial.json")
        }

    finished = read_trials()
    study = siglip_train.run_study("scratch-study.yaml", "paused/study")
    trials = read_trials()
    assert len(finished) == 2 and finished.items() <= trials.items()
    dev_scores = {name: trial["dev"] for name, trial in trials.items()}
    assert dev_scores == pytest.approx(contract["results"]["study"])
    assert study.report.is_file() and len(study.result["arms"]) == 2
    assert siglip_train.run_study("scratch-study.yaml", "paused/study", repeat=2).problems == []


@pytest.mark.slow
def test_the_card_states_a_vocabulary_that_the_release_trained_by_default():
    checkpoint = "paused/scratch/checkpoints/step-00000001"
    siglip_eval.build_package(checkpoint, "test.yaml", "package", variants=["float32"])
    assert CARD_WARNING in Path("package/README.md").read_text()


def test_a_result_compares_with_a_new_one_and_does_not_differ():
    run = siglip_eval.run_pool("test.yaml", out="scores")
    stored = siglip_eval.load_run("out/scores")
    recalls = [r.result["retrieval"]["text_to_image"]["recall@1"]["value"] for r in (run, stored)]
    assert recalls[0] == pytest.approx(recalls[1])
    comparison = siglip_eval.compare_runs("out/scores", "scores", margin=0.5)
    assert comparison.passed and comparison.result["differences"]


def test_a_split_keeps_its_rows():
    siglip_eval.split_pool("dev.yaml", "out/again", previous="out/split")
    for name in ("train", "dev", "calibration", "test"):
        pools = [siglip_eval.open_pool(f"out/{d}/{name}.yaml")[1] for d in ("split", "again")]
        assert pools[0].hash == pools[1].hash


def test_pools_have_their_documented_attributes():
    config, pool = siglip_eval.open_pool("test.yaml")
    rows = list(read_rows(config.data))
    assert all(row.where and row.label in row.caption for row in rows)
    assert {caption.text for caption in pool.captions} == {row.caption for row in rows}
    assert all(image.ref.read() == Path("data", image.id).read_bytes() for image in pool.images)
    assert find_overlap(pool, pool)
    assert not siglip_eval.audit_pool("test.yaml", against="dev.yaml").overlap
    Path("all.yaml").write_text("data: {annotations: data/unsplit.jsonl}")
    overlap = siglip_eval.audit_pool("test.yaml", against="all.yaml").overlap
    assert overlap and overlap.describe()


def test_results_have_their_documented_attributes():
    targets = siglip_eval.Targets(prior=0.05, false_positive_rate=0.3, abstention=0.5)
    result = siglip_eval.calibrate("dev.yaml", "test.yaml", targets=targets, out="calibration")
    assert result.test["calibrated"]["recall"] and result.thresholds.missed == []
    scores = siglip_eval.score_retrieval(np.eye(2), np.eye(2)[[0, 0, 1]], image_of_text=[0, 0, 1])
    assert scores.to_dict()["text_to_image"]["recall@1"]["value"] == 1
    release_type = typing.get_type_hints(siglip_eval.publish_package)["return"]
    assert {"commit", "canary"} <= typing.get_type_hints(release_type).keys()
    assert issubclass(siglip_eval.InputError, ValueError)


def test_the_loss_report_has_its_documented_fields():
    inputs = torch.eye(2), torch.eye(2)[[0, 0, 1]], torch.tensor(2.3), torch.tensor(-10.0)
    loss, report = siglip_train.loss_with_report("sigmoid", *inputs, [0, 1], [0, 0, 1])
    assert loss.item() == pytest.approx(float(report.numerator / report.divisor))
    assert float(report.positive_sum + report.negative_sum) == pytest.approx(
        float(report.numerator)
    )
    pair_counts = {"positive_pairs": 3, "negative_pairs": 3, "ignored_pairs": 0}
    assert {name: int(getattr(report, name)) for name in pair_counts} == pair_counts
    assert pair_counts.items() <= report.to_dict().items() and report.convention
