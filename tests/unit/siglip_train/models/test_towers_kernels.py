"""The fast kernels against torch's reference kernels, and autocast, checkpointing and compile."""

import pytest
import torch
from torch.nn import functional

from siglip_eval.nn import kernels
from tests.support import towers
from tests.support.towers import (
    build_test_model,
    compute_model_logits,
    create_model_inputs,
    perturb_parameters,
)


def create_random_tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def compute_outputs_and_gradients(function, tensors, dtype):
    leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
    outputs = function(*leaves)
    (weights,) = create_random_tensors(outputs.shape)
    return [
        tensor.double()
        for tensor in (outputs, *torch.autograd.grad(outputs, leaves, weights.to(dtype)))
    ]


def compute_gradients(model, half=False):
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        outputs = model.train()(*create_model_inputs(model))
    sum((output * create_random_tensors(output.shape)[0]).sum() for output in outputs).backward()
    return torch.cat(
        [parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad]
    )


def test_float32_linear():
    tensors = create_random_tensors((7, 50, 96), (130, 96), (130,))
    expected = compute_outputs_and_gradients(functional.linear, tensors, torch.float64)
    actual = compute_outputs_and_gradients(kernels.apply_linear, tensors, torch.float32)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("shape", [(5, 12, 196, 16), (3, 2, 7, 24)])
def test_bfloat16_attention(shape):
    tensors = [tensor.bfloat16() for tensor in create_random_tensors(shape, shape, shape)]
    expected = compute_outputs_and_gradients(
        functional.scaled_dot_product_attention, tensors, torch.float64
    )
    actual = compute_outputs_and_gradients(kernels.compute_attention, tensors, torch.bfloat16)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 0.01 * expected_tensor.norm()


@pytest.mark.parametrize(
    ("dtype", "atol", "rtol"), [(torch.float32, 2e-6, 1e-6), (torch.bfloat16, 5e-4, 2**-8)]
)
def test_gelu_is_within_rounding_of_the_tanh_form(dtype, atol, rtol):
    values = torch.linspace(-12, 12, 4000).view(40, -1).to(dtype)
    expected = functional.gelu(values.double(), approximate="tanh")
    actual = kernels.apply_activation(values, "gelu_tanh").double()
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


@pytest.fixture(params=["official", "lora", "backbones"])
def model(request, tiny_model, tmp_path):
    if request.param == "official":
        settings = {"preset": "tiny", "token_bottleneck": 8}
    elif request.param == "lora":
        settings = {"checkpoint": str(tiny_model()), "image": "lora", "text": "lora"}
    else:
        directories = {"image": towers.dinov2(tmp_path / "a"), "text": towers.bert(tmp_path / "b")}
        settings = {tower: {"backbone": str(directory)} for tower, directory in directories.items()}
    return perturb_parameters(build_test_model(tmp_path, **settings, dropout=0))


def test_autocast_gradients_are_close_to_float32(model):
    exact, half = compute_gradients(model), compute_gradients(model, half=True)
    assert half.dtype == torch.float32
    assert 0 < (half - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("half", [False, True])
def test_activation_checkpointing_is_bit_exact_under_dropout(model, half):
    without_dropout, names = compute_gradients(model, half), list(model.state_dict())
    for tower in (model.image, model.text):
        tower.set_dropout(0.2)
    plain = compute_gradients(model, half)
    model.enable_activation_checkpointing()
    assert torch.equal(compute_gradients(model, half), plain)
    assert not torch.equal(plain, without_dropout)
    assert list(model.state_dict()) == names


@pytest.mark.verify
def test_compiled_blocks_give_the_same_gradients(model):
    expected = compute_gradients(model)
    model.enable_activation_checkpointing()
    for block in (*model.image.blocks, *model.text.blocks):
        block.compile()
    assert (compute_gradients(model) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.verify
@pytest.mark.parametrize("name", ["siglip-base-patch16-224", "siglip2-base-patch16-224"])
def test_released_checkpoints(name, real_data, tmp_path):
    model = build_test_model(tmp_path, checkpoint=f"google/{name}")
    with torch.no_grad():
        actual = towers.compute_transformers_logits(
            towers.export_test_model(model, tmp_path / "export")
        )
        torch.testing.assert_close(compute_model_logits(model), actual, atol=2e-3, rtol=0)
        exact = model(*create_model_inputs(model))[:2]
        with torch.autocast("cpu", torch.bfloat16):
            half = model(*create_model_inputs(model))[:2]
    assert min(map(torch.min, map(functional.cosine_similarity, exact, half))) > 0.999
