"""A plain, correct sigmoid loss, and the same loss with one well-known mistake at a time.

siglip-train check examples/loss_mistakes.py:correct
siglip-train check examples/loss_mistakes.py:stop_gradient_gather
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import softplus


def _compute_loss(
    mistake: str | None,
    image_embeds: Tensor,
    text_embeds: Tensor,
    log_scale: Tensor,
    bias: Tensor,
    image_groups: Tensor | None = None,
    text_groups: Tensor | None = None,
    image_valid: Tensor | None = None,
    text_valid: Tensor | None = None,
    tile_size: int = 1024,
) -> Tensor:
    if image_groups is None or text_groups is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
        image_groups = text_groups = torch.arange(len(image_embeds)) + rank * 2**32
    if mistake != "padding counted" and image_valid is not None:
        image_embeds, image_groups = image_embeds[image_valid], image_groups[image_valid]
    if mistake != "padding counted" and text_valid is not None:
        text_embeds, text_groups = text_embeds[text_valid], text_groups[text_valid]

    divisor = float(len(image_embeds))
    if dist.is_initialized() and mistake != "local-only negatives":
        text_embeds = _all_gather(text_embeds, carry_gradient=mistake != "stop-gradient gather")
        text_groups = _all_gather(text_groups)
        if mistake != "rank-local divisor":
            divisor = len(_all_gather(image_groups)) / dist.get_world_size()
    if mistake == "mean over n²":
        divisor *= len(text_embeds)
    if mistake == "bias sign flipped":
        bias = -bias

    total = image_embeds.new_zeros(())
    for embeds, groups in zip(
        image_embeds.split(tile_size), image_groups.split(tile_size), strict=True
    ):
        positive = groups[:, None] == text_groups
        if mistake == "second caption as negative":
            positive &= positive.cumsum(1) == 1
        logits = log_scale.exp() * embeds @ text_embeds.T + bias
        signed_logits = torch.where(positive, -logits, logits)
        terms = (
            torch.log(1 + signed_logits.exp())
            if mistake == "naive log(1+exp)"
            else softplus(signed_logits)
        )
        total = total + terms.sum() / (len(embeds) if mistake == "chunk-local divisor" else divisor)
    return total


def _all_gather(rows: Tensor, carry_gradient: bool = False) -> Tensor:
    """Gather all ranks' rows: each fills its own slice of a zero matrix, and these are summed."""
    rank, sizes = dist.get_rank(), torch.zeros(dist.get_world_size(), dtype=torch.int64)
    sizes[rank] = len(rows)
    dist.all_reduce(sizes)
    parts = [rows.new_zeros(size, *rows.shape[1:]) for size in sizes.tolist()]
    parts[rank] = rows
    local_rows = torch.cat(parts)
    global_rows = _AllReduceSum.apply(local_rows)
    return global_rows if carry_gradient else local_rows + (global_rows - local_rows).detach()


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return _AllReduceSum.forward(ctx, gradient)


correct = partial(_compute_loss, None)
mean_over_pairs = partial(_compute_loss, "mean over n²")
bias_sign_flipped = partial(_compute_loss, "bias sign flipped")
naive_log = partial(_compute_loss, "naive log(1+exp)")
second_caption_as_negative = partial(_compute_loss, "second caption as negative")
padding_counted = partial(_compute_loss, "padding counted")
chunk_local_divisor = partial(_compute_loss, "chunk-local divisor")
stop_gradient_gather = partial(_compute_loss, "stop-gradient gather")
local_only_negatives = partial(_compute_loss, "local-only negatives")
rank_local_divisor = partial(_compute_loss, "rank-local divisor")
