"""Fill in `sigmoid_loss`, then run `siglip-train check THIS_FILE.py:sigmoid_loss`.

The check stops at the first stage that fails, so build in its order: labels, value, gradients,
chunking, two ranks. Delete a keyword you do not support, and the cases that need it are skipped.
"""

from torch import Tensor


def sigmoid_loss(
    image_embeds: Tensor,
    text_embeds: Tensor,
    log_scale: Tensor,
    bias: Tensor,
    image_groups: Tensor | None = None,
    text_groups: Tensor | None = None,
    image_valid: Tensor | None = None,
    text_valid: Tensor | None = None,
    tile_size: int | None = None,
) -> Tensor:
    """Compute the sigmoid loss L, where z is +1 for a positive pair and -1 for a negative.

        s[i, j] = exp(a) * image_embeds[i] . text_embeds[j] + b
        L = (sum over real pairs of softplus(-z[i, j] * s[i, j])) / (number of real images)

    When torch.distributed is initialized, each rank holds a part of the batch, and parts may differ
    in size. Averaged over the ranks, as DDP does, the values and the gradients must equal those of
    one process on the whole batch.

    Args:
        image_embeds: [n, d] unit rows: the anchors.
        text_embeds: [m, d] unit rows: the candidates.
        log_scale: The scalar a.
        bias: The scalar b.
        image_groups: [n] ids. Equal ids are positives.
        text_groups: [m] ids. Without ids, image i is paired with text i.
        image_valid: [n] booleans, False for padding.
        text_valid: [m] booleans, False for padding.
        tile_size: The maximum number of rows to process at a time.

    Returns:
        L, as a scalar tensor.
    """
    raise NotImplementedError("write the loss here")
