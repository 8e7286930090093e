import shutil

import pytest
import torch

from siglip_eval import load_encoder
from siglip_eval.checkpoints import tensor_schema
from siglip_eval.checkpoints.checkpoint import Checkpoint, open_checkpoint
from siglip_eval.core.errors import CheckFailed
from siglip_eval.pack.parity.source_model import load_source_model
from tests.support.checkpoint_helpers import (
    assert_matches_model,
    load_model,
    read_state_dict,
    update_tensors,
)
from tests.support.packages import build_test_package
from tests.unit.siglip_eval.checkpoints.test_adapters import CONFIGS, save_adapter


@pytest.fixture
def directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def build_float32(tiny_pools, tmp_path):
    return lambda model: build_test_package(
        model, tiny_pools, tmp_path / "package", calibration=None, variants="float32"
    )


def test_build_fails_if_the_loader_ignores_an_adapter(directory, build_float32, monkeypatch):
    expected = save_adapter(load_model(directory), directory, CONFIGS["lora"]())
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "has_adapter", False)
        with pytest.raises(CheckFailed, match="vision block 0"):
            build_float32(directory)
    package = build_float32(directory).folder
    assert not list(package.glob("adapter*"))
    assert_matches_model(package, expected)
    assert load_encoder(package).checkpoint.metadata == open_checkpoint(directory).metadata


def test_build_fails_if_the_loader_changes_a_tensor(directory, build_float32, monkeypatch):
    read_weights, name = Checkpoint.read_weights, "text_model.encoder.layers.1.mlp.fc2.weight"

    def read_faulty_weights(checkpoint):
        weights = read_weights(checkpoint)
        weights[name] = weights[name].sign()
        return weights

    monkeypatch.setattr(Checkpoint, "read_weights", read_faulty_weights)
    with pytest.raises(CheckFailed, match="text block 1"):
        build_float32(directory)


def test_build_fails_if_the_loader_overlooks_a_tensor(directory, build_float32, monkeypatch):
    update_tensors(directory, {"text_model.head.SCB": torch.ones(32)})

    def drop_unknown_tensor(weights, *_, **__):
        weights.pop("text_model.head.SCB", None)

    monkeypatch.setattr(tensor_schema, "validate_tensors", drop_unknown_tensor)
    with pytest.raises(CheckFailed, match=r"text_model\.head\.SCB is unused"):
        build_float32(directory)


def test_training_checkpoint_file_builds(directory, tiny_model, build_float32):
    state = {f"module.{name}": t for name, t in read_state_dict(tiny_model(seed=1)).items()}
    torch.save({"state_dict": state}, directory / "epoch_3.pt")
    package = build_float32(directory / "epoch_3.pt").folder
    assert_matches_model(package, load_model(tiny_model(seed=1)))


def test_scalar_scale_and_bias_reach_the_reference(directory):
    update_tensors(directory, {"logit_scale": torch.tensor(2.0), "logit_bias": torch.tensor(-3.0)})
    checkpoint = open_checkpoint(directory)
    model = load_source_model(checkpoint, checkpoint.read_weights())
    assert (float(model.logit_scale), float(model.logit_bias)) == (2, -3)
