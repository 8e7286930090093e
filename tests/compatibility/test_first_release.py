"""What users stored with a release must open whole for ever."""

import json
from pathlib import Path

import numpy as np
import pytest

import siglip_eval
import siglip_train
from siglip_eval.checkpoints.checkpoint import open_checkpoint
from siglip_eval.core.config import load_config
from siglip_eval.pack.provenance import describe_origin
from siglip_train.trainer.config import TrainConfig
from siglip_train.trainer.initialization import build_parent_identity
from tests.compatibility.files import unpack


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))


def test_a_run_compares_with_a_new_one_and_does_not_differ():
    old, new = siglip_eval.load_run("scored"), siglip_eval.run_pool("test.yaml", out="again")
    assert new.result["model"]["weights_hash"] == old.result["model"]["weights_hash"]
    for task, columns in old.queries.items():
        for name in ("positive_score", "negative_score", "rank"):
            np.testing.assert_allclose(new.queries[task][name], columns[name], atol=1e-5)
    comparison = siglip_eval.compare_runs("scored", "again", margin=0)
    assert comparison.passed and len(comparison.result["differences"]) == 6


def test_a_result_keeps_every_value():
    assert siglip_eval.load_run("scored").result == json.loads(
        Path("scored/result.json").read_text()
    )


def test_a_final_checkpoint_keeps_its_lineage():
    origin = describe_origin(open_checkpoint("finished/final"), None)
    [phase] = origin["training"]["phases"]
    assert (phase["step"], phase["parent"]["name"]) == (4, "model")


def test_thresholds_fit_their_model_and_keep_their_values():
    written = json.loads(Path("calibrated/thresholds.json").read_text())
    thresholds = siglip_eval.load_thresholds("calibrated/thresholds.json", "model")
    assert thresholds.to_dict()["calibration"] == written["calibration"]
    assert thresholds.match([0.9337, 0.9338]).tolist() == [False, True]
    with pytest.raises(siglip_eval.InputError, match="weights"):
        siglip_eval.load_thresholds("calibrated/thresholds.json", "finished/final")


def test_a_pin_holds_and_explains_a_drift():
    config, pool = siglip_eval.open_pool("test.yaml")
    assert config.hash == pool.hash
    Path("images/test3.ppm").write_bytes(Path("images/dev3.ppm").read_bytes())
    with pytest.raises(siglip_eval.InputError, match=r"bytes changed: images/test3\.ppm"):
        siglip_eval.open_pool("test.yaml")


def test_a_split_keeps_its_rows():
    siglip_eval.split_pool("train.yaml", "again", previous="split")
    assert Path("again/test.jsonl").read_text() == Path("split/test.jsonl").read_text()


def test_a_stopped_run_with_mined_negatives_ends_where_the_release_did():
    def embeddings(model):
        return siglip_eval.load_encoder(model).encode_texts(["red train0", "blue dev 7", "grey"])

    before = Path("stopped/records.jsonl").read_text()
    halfway, expected = map(embeddings, ("stopped/checkpoints/step-00000002", "finished/final"))
    training = siglip_train.train("finetune.yaml", "stopped")
    assert training.step == 4 and Path("stopped/records.jsonl").read_text().startswith(before)
    assert np.abs(embeddings(training.final) - expected).max() < 1e-4
    assert np.abs(halfway - expected).max() > 1e-3


@pytest.mark.parametrize("content", [b'{"loss": 2}\n{"loss": 1}\n', b"", b'{"by": "Jos\xe9"}'])
def test_a_base_model_may_hold_another_tools_unreadable_training_file(content):
    Path("model/training.json").write_bytes(content)
    parent = build_parent_identity(load_config(Path("finetune.yaml"), TrainConfig), None)
    assert (parent["name"], parent["base_models"]) == ("model", [])


def test_a_lineage_that_was_cut_short_does_not_pass_for_another_tools():
    path = Path("finished/final/training.json")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(siglip_eval.InputError, match="not valid JSON"):
        describe_origin(open_checkpoint("finished/final"), None)
