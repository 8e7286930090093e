"""The oracle itself is held to closed forms, finite differences and torch's own losses."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from siglip_train.losses import oracle
from tests.support.problems import FEATURES, make_problem


@pytest.mark.parametrize("objective", ["sigmoid", "softmax"])
@pytest.mark.parametrize("normalize", [True, False])
def test_gradients_match_finite_differences(objective, normalize):
    problem = make_problem(1, 5, 7, FEATURES, width=3)
    point = [np.array(x) for x in (problem.image, problem.text, 0.3, problem.bias)]
    pairs = problem.pairs()
    result = oracle.compute_loss_and_gradients(*point, pairs, objective, normalize)
    for value, gradient in zip(point, result[1:], strict=True):
        for index in np.ndindex(value.shape):
            losses = []
            for step in (1e-6, -2e-6):
                value[index] += step
                losses.append(
                    oracle.compute_loss_and_gradients(*point, pairs, objective, normalize).loss
                )
            value[index] += 1e-6
            slope = (losses[0] - losses[1]) / 2e-6
            assert np.asarray(gradient)[index] == pytest.approx(slope, abs=1e-7)


def test_values_match_torch_cross_entropies():
    problem = make_problem(2, 9, 9)
    image, text = (F.normalize(torch.tensor(rows)) for rows in (problem.image, problem.text))
    logits = math.exp(problem.log_scale) * image @ text.T + problem.bias
    binary = F.binary_cross_entropy_with_logits(logits, torch.eye(9).double(), reduction="sum") / 9
    clip = sum(F.cross_entropy(side, torch.arange(9)) for side in (logits, logits.T)) / 2
    assert problem.expected("sigmoid").loss == pytest.approx(binary.item(), rel=1e-12)
    assert problem.expected("softmax").loss == pytest.approx(clip.item(), rel=1e-12)
