import subprocess
import sys

import pytest
import torch

from siglip_train import loss_with_report
from tests.support.paths import REPOSITORY_ROOT
from tests.support.problems import PeakMemory


def growth(objective, keyed=False, **options):
    """How much more memory four times the batch takes."""
    peaks = []
    for n in (128, 512):
        image, text = (torch.randn(n, 64, requires_grad=True) for _ in range(2))
        if keyed:
            options.update(image_keys=torch.arange(n) // 2, text_keys=torch.arange(n) % 7)
        with PeakMemory() as memory:
            loss_with_report(objective, image, text, 1, -1, tile_size=96, **options)[0].backward()
        peaks.append(memory.peak)
    return peaks[1] / peaks[0]


@pytest.mark.parametrize("objective", ["sigmoid", "softmax"])
@pytest.mark.parametrize(
    "options", [{}, {"keyed": True}, {"negatives": "uniform", "negative_ratio": 4}]
)
def test_memory_is_linear(objective, options):
    assert 1 < growth(objective, **options) <= 4


def test_the_same_measure_finds_the_dense_path_quadratic():
    assert growth("sigmoid", backend="dense") > 9


@pytest.mark.verify
def test_65536_pairs_fit_in_2_gb():
    script = REPOSITORY_ROOT / "benchmarks" / "loss_memory.py"
    printed = subprocess.check_output([sys.executable, script, "65536"], text=True)
    assert float(printed.split("peak ")[1].split()[0]) < 2
