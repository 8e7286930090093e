"""Optimizers against NumPy, unsharded and sharded. As a program, this file is one of two ranks."""

import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from siglip_eval.core.distributed import shutdown_process_group
from siglip_train.optim.config import RecipeConfig
from siglip_train.optim.optimizers import build_optimizer, set_learning_rates
from siglip_train.optim.recipes import resolve_recipe
from tests.support.paths import REPOSITORY_ROOT

OPTIMIZERS = ("adamw", "lion", "adafactor")
STEPS = 6


class Tower(nn.Module):
    """Odd sizes shard unevenly, and a first axis of 1 leaves one rank with nothing."""

    def __init__(self, mode="train", pretrained=False):
        super().__init__()
        self.mode, self.pretrained = mode, pretrained
        self.tokens = nn.Embedding(35, 33)
        self.positions = nn.Parameter(torch.randn(1, 34, 33))
        self.patches = nn.Conv2d(3, 33, 2)
        self.attention = nn.MultiheadAttention(33, 3)
        self.norm = nn.LayerNorm(33)
        self.requires_grad_(mode == "train")
        self.projection = nn.Linear(33, 32, bias=False).requires_grad_(mode != "frozen")

    def get_new_parameters(self):
        return self.projection.parameters()


class Model(nn.Module):
    def __init__(self, image=("train", False), text=("train", False)):
        super().__init__()
        torch.manual_seed(0)
        self.image, self.text = Tower(*image), Tower(*text)
        self.log_scale, self.bias = (
            nn.Parameter(torch.tensor(2.3)),
            nn.Parameter(torch.tensor(-9.0)),
        )


def build_recipe(from_checkpoint=False, **settings):
    config = RecipeConfig(**{"steps": STEPS, "warmup": 2, **settings})
    return resolve_recipe(config, from_checkpoint=from_checkpoint, epoch_size=1000)


def make_gradient(name, shape, step):
    rng = np.random.default_rng([step, *name.encode()])
    values = rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 2)
    if "tokens" in name:
        values[step::2] = 0
    return np.asarray(values, np.float32)


def run_steps(model, optimizer, recipe, steps, distribute=lambda grad, parameter: grad):
    for step in steps:
        set_learning_rates(optimizer, recipe, step)
        for name, parameter in model.named_parameters():
            grad = torch.from_numpy(make_gradient(name, parameter.shape, step))
            parameter.grad = distribute(grad, parameter)
        optimizer.step()


def adamw_directions(grads, beta1, beta2):
    for count in range(1, len(grads) + 1):
        ages = np.arange(count)[::-1]
        first = np.average(grads[:count], 0, beta1**ages)
        second = np.average(grads[:count] ** 2, 0, beta2**ages)
        yield first / (np.sqrt(second) + 1e-8)


def lion_directions(grads, beta1, beta2):
    momentum = 0
    for grad in grads:
        yield np.sign(beta1 * momentum + (1 - beta1) * grad)
        momentum = beta2 * momentum + (1 - beta2) * grad


def adafactor_directions(grads, beta1, beta2):
    """The full running mean of squares, replaced by Shazeer and Stern's rank-one fit."""
    squares = momentum = 0
    for count, grad in enumerate(grads, 1):
        beta2_t = min(1 - count**-0.8, beta2)
        squares = estimate = beta2_t * squares + (1 - beta2_t) * (grad**2 + 1e-30)
        if sum(size >= 32 for size in grad.shape) == 2:
            matrix = squares.reshape(squares.shape[-2:])
            estimate = np.outer(matrix.sum(1), matrix.sum(0)) / matrix.sum()
        momentum = beta1 * momentum + (1 - beta1) * grad / np.sqrt(estimate)
        yield momentum


def compute_expected_weights(name, start, optimizer, beta1):
    directions = globals()[f"{optimizer}_directions"]
    grads = np.array([make_gradient(name, start.shape, step) for step in range(STEPS)], np.float64)
    is_kernel = name.endswith(("patches.weight", "proj_weight", "proj.weight", "projection.weight"))
    factors = [0.5, 1, *(1 + np.cos(np.pi * np.arange(4) / 4)) / 2]
    lr = 0.03 if name.startswith("text") else 0.01
    weights = start.astype(np.float64)
    for factor, direction in zip(factors, directions(grads, beta1, 0.7), strict=True):
        weights = weights - factor * (lr * direction + 0.02 * is_kernel * weights)
    return weights


def oracle_recipe(optimizer, beta1=0.9):
    rates = {"lr": 0.01, "text_lr": 0.03, "big_vision_weight_decay": 0.02}
    return build_recipe(optimizer=optimizer, beta1=beta1, beta2=0.7, **rates)


def assert_matches_oracle(weights, optimizer, beta1=0.9):
    # Adafactor's momentum is rounded to bfloat16, and the oracle's is not.
    tolerance = 4e-4 if optimizer == "adafactor" and beta1 else 3e-6
    for name, start in Model().state_dict().items():
        expected = compute_expected_weights(name, start.numpy(), optimizer, beta1)
        np.testing.assert_allclose(weights[name], expected, atol=tolerance, rtol=0, err_msg=name)


@pytest.mark.parametrize("beta1", [0.9, 0.0])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_equal_numpy_with_big_visions_decay(name, beta1):
    model, recipe = Model(), oracle_recipe(name, beta1)
    run_steps(model, build_optimizer(model, recipe), recipe, range(STEPS))
    assert_matches_oracle(model.state_dict(), name, beta1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_tensors_alone_resume_bit_for_bit(name):
    recipe = oracle_recipe(name)
    model, resumed = Model(), Model()
    first, second = build_optimizer(model, recipe), build_optimizer(resumed, recipe)
    run_steps(model, first, recipe, range(3))
    resumed.load_state_dict(model.state_dict())
    for old, new in zip(model.parameters(), resumed.parameters(), strict=True):
        stored = safetensors.torch.load(safetensors.torch.save(first.state[old]))
        second.state[new] = {key: tensor.clone() for key, tensor in stored.items()}
    run_steps(model, first, recipe, range(3, STEPS))
    run_steps(resumed, second, recipe, range(3, STEPS))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_adafactor_keeps_a_quarter_of_adamws_bytes():
    sizes = {}
    for name in ("adamw", "adafactor"):
        model, recipe = Model(), build_recipe(optimizer=name)
        model.image.projection = nn.Linear(512, 512)
        optimizer = build_optimizer(model, recipe)
        run_steps(model, optimizer, recipe, range(2))
        state = optimizer.state[model.image.projection.weight]
        sizes[name] = sum(tensor.nbytes for tensor in state.values())
    assert sizes["adafactor"] / sizes["adamw"] == pytest.approx(0.25, abs=0.01)


NEW, LOADED = ("train", False), ("train", True)
FROZEN, LORA = ("frozen", True), ("lora", True)
EXPLICIT_DECAY = {"lr": 1.0, "weight_decay": 0.5}


@pytest.mark.parametrize(
    ("towers", "settings", "backbone", "projection", "text"),
    [
        ((NEW, NEW), {"lr": 1.0}, (1, 0.1), (1, 0.1), (1, 0.1)),
        ((LOADED, NEW), {"lr": 1.0}, (0.1, 0), (1, 0.1), (1, 0.1)),
        ((LOADED, NEW), EXPLICIT_DECAY, (0.1, 0), (1, 0.5), (1, 0.5)),
        (
            (LOADED, NEW),
            {**EXPLICIT_DECAY, "decay_pretrained": True},
            (0.1, 0.5),
            (1, 0.5),
            (1, 0.5),
        ),
        ((LOADED, NEW), {"lr": 1.0, "image_lr": 0.3}, (0.3, 0), (1, 0.1), (1, 0.1)),
        ((LOADED, LOADED), {"lr": 1.0}, (1, 0), (1, 0.1), (1, 0)),
        ((LOADED, LOADED), EXPLICIT_DECAY, (1, 0.5), (1, 0.5), (1, 0.5)),
        ((LOADED, LOADED), {}, (1e-4, 0), (1e-3, 0.1), (1e-4, 0)),
        ((FROZEN, LOADED), {"lr": 1.0}, None, None, (1, 0)),
        ((LORA, NEW), {"lr": 1.0}, None, (1, 0.1), (1, 0.1)),
        ((LORA, LOADED), {"lr": 1.0, "lora_lr": 3.0}, None, (3, 0.1), (1, 0)),
        ((LORA, LOADED), {"lr": 1.0, "image_lr": 2.0}, None, (2, 0.1), (1, 0)),
    ],
)
def test_lr_and_weight_decay_of_each_parameter_group(towers, settings, backbone, projection, text):
    model, recipe = Model(*towers), build_recipe(**settings)
    optimizer = build_optimizer(model, recipe)
    rates = set_learning_rates(optimizer, recipe, 1)
    actual = {
        parameter: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    assert set(actual) == {parameter for parameter in model.parameters() if parameter.requires_grad}
    assert actual.get(model.image.patches.weight) == backbone
    assert actual.get(model.image.projection.weight) == projection
    assert actual[model.text.patches.weight] == text
    assert actual[model.log_scale] == actual[model.bias] == (recipe.lr, 0)
    assert rates == {"image": (backbone or projection or [0])[0], "text": text[0]}
    assert set_learning_rates(optimizer, recipe, 0) == {
        tower: rate / 2 for tower, rate in rates.items()
    }


def test_a_frozen_bias_is_in_no_group():
    model = Model()
    model.bias.requires_grad_(False)
    groups = build_optimizer(model, build_recipe()).param_groups
    assert model.bias not in {parameter for group in groups for parameter in group["params"]}


def run_rank(directory, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    def distribute(tensor, parameter):
        if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
            return tensor
        return distribute_tensor(tensor, mesh, parameter.placements, src_data_rank=None)

    def gather_full_tensor(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    store = f"file://{directory}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for name in OPTIMIZERS:
        model, recipe = Model(), oracle_recipe(name)
        fully_shard(model.image, mesh=mesh)
        fully_shard(model.text, mesh=mesh, ignored_params={model.text.norm.bias})
        first, second = build_optimizer(model, recipe), build_optimizer(model, recipe)
        run_steps(model, first, recipe, range(3), distribute)
        for parameter, state in first.state.items():
            for key, tensor in state.items():
                if isinstance(tensor, DTensor):
                    assert (tensor.placements, tensor.shape) == ((Shard(0),), parameter.shape)
                second.state[parameter][key] = distribute(gather_full_tensor(tensor), parameter)
        run_steps(model, second, recipe, range(3, STEPS), distribute)
        weights = {key: gather_full_tensor(tensor) for key, tensor in model.state_dict().items()}
        safetensors.torch.save_file(weights, f"{directory}/{name}-{rank}.safetensors")
    shutdown_process_group()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "tests.unit.siglip_train.optim.test_optim_updates", directory]
    root = REPOSITORY_ROOT
    ranks = [subprocess.Popen([*command, rank], env=env, cwd=root) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return directory


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.multiprocess
def test_sharded_and_resumed_equals_unsharded(sharded, name):
    model, recipe = Model(), oracle_recipe(name)
    run_steps(model, build_optimizer(model, recipe), recipe, range(STEPS))
    for rank in range(2):
        weights = safetensors.torch.load_file(sharded / f"{name}-{rank}.safetensors")
        assert_matches_oracle(weights, name)
        for key, expected in model.state_dict().items():
            # Sums in another order can tip the rounding of a few bfloat16 momenta.
            assert ((weights[key] - expected).abs() > 1e-6).float().mean() < 0.01, key


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
