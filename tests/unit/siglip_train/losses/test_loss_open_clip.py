import pytest

from siglip_eval.core.errors import InputError
from siglip_train import SigLipLoss
from tests.support.problems import assert_close, get_loss_and_gradients, make_problem


def call_loss(module, leaves, **options):
    return module(leaves[0], leaves[1], leaves[2].exp(), leaves[3], **options)


def test_takes_the_exponentiated_scale_and_does_not_normalize():
    problem = make_problem(0, 7, 7)
    leaves = problem.leaves()
    output = call_loss(SigLipLoss(cache_labels=True, chunk_size=2), leaves, output_dict=True)
    assert list(output) == ["contrastive_loss"]
    assert_close(
        get_loss_and_gradients(output["contrastive_loss"], leaves),
        problem.expected(normalize=False),
    )


def test_takes_richer_labels_and_no_bias():
    problem = make_problem(0, 7, 9, ["groups", "keys"])
    problem.bias = 0.0
    loss = call_loss(SigLipLoss(), [*problem.leaves()[:3], None], **problem.labels)
    assert loss.item() == pytest.approx(problem.expected(normalize=False).loss)


def test_invalid_world_size_and_dist_impl_are_rejected():
    with pytest.raises(InputError, match="world_size is 2"):
        call_loss(SigLipLoss(world_size=2), make_problem(0, 2, 2).leaves())
    with pytest.raises(InputError, match="Did you mean 'shift'"):
        SigLipLoss(dist_impl="shifted")
