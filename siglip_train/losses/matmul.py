"""Matmul accumulation that never rounds its result below float32."""

import torch
from torch import Tensor

from siglip_eval.nn.kernels import HALF_DTYPES, matmul, prefers_onednn


def accumulate_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total` in place, with the fastest available kernel.

    Args:
        total: The accumulator, in float32 or wider.
        left: The left operand.
        right: The right operand.
    """
    if not left.is_cuda and (left.dtype != total.dtype or prefers_onednn(left, right)):
        total += matmul(left, right)
    elif left.dtype in HALF_DTYPES:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        torch.addmm(total, left, right, out=total)


def get_grad_scale(dtype: torch.dtype) -> float:
    """Select the factor that keeps logit gradients, which lie in [-1, 1], from underflowing.

    Args:
        dtype: The matmul dtype.

    Returns:
        2**15 for float16, otherwise 1.
    """
    return 2.0**15 if dtype == torch.float16 else 1.0
