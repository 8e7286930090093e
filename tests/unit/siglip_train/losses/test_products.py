"""Both matmul kernels, regardless of which one this CPU would select."""

import pytest
import torch

from siglip_eval.nn import kernels
from siglip_train.losses import matmul


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accumulated_matmul_matches_float64(onednn, dtype, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch lacks oneDNN")
    monkeypatch.setattr(kernels, "_PREFERS_ONEDNN", onednn)
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(150, 160, generator=generator).to(dtype) for _ in range(2))
    total = torch.ones(160, 160)
    matmul.accumulate_matmul(total, left.T, right)
    expected = 1 + left.double().T @ right.double()
    torch.testing.assert_close(total.double(), expected, rtol=0, atol=1e-4)
