"""SigLipLoss against the latest release of open_clip."""

import importlib
import inspect
import sys
from types import ModuleType

import pytest
import torch

from siglip_train import SigLipLoss
from tests.support.peers import PEERS_DIRECTORY, require_peer
from tests.support.problems import assert_close, get_loss_and_gradients, make_problem


@pytest.fixture
def peer_loss_class(monkeypatch):
    """open_clip's unmodified SigLipLoss, imported without torchvision.

    An installed torchvision changes the pixels that transformers produces. The loss does not use
    it, so this bypasses open_clip/__init__.py, and substitutes the one torchvision class that
    open_clip.utils imports for its batch normalization helpers.
    """
    package_directory = PEERS_DIRECTORY / "open_clip/open_clip"
    require_peer(package_directory)
    package, operators = ModuleType("peer_open_clip"), ModuleType("torchvision.ops.misc")
    package.__path__ = [str(package_directory)]
    operators.FrozenBatchNorm2d = torch.nn.Module
    for module in (package, operators):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return importlib.import_module("peer_open_clip.loss").SigLipLoss


def test_equals_open_clip_where_it_is_installed(peer_loss_class):
    for method in ("__init__", "forward"):
        names = list(inspect.signature(getattr(peer_loss_class, method)).parameters)
        assert (
            list(inspect.signature(getattr(SigLipLoss, method)).parameters)[: len(names)] == names
        )
    leaves = make_problem(0, 50, 50).rounded(torch.float32).leaves(torch.float32)
    images, texts, log_scale, bias = leaves
    actual, expected = (
        get_loss_and_gradients(loss_class()(images, texts, log_scale.exp(), bias), leaves)
        for loss_class in (SigLipLoss, peer_loss_class)
    )
    assert_close(actual, expected, 1e-5)
