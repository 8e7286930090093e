"""The input layers of the towers: pixels or token ids to a sequence of hidden states."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from siglip_eval.checkpoints.preprocessing.image_recipe import ImageRecipe
from siglip_eval.nn import kernels
from siglip_eval.nn.layers import Linear, TransformersConfig


class Embedding(nn.Embedding):
    """`nn.Embedding` whose rows are initialized to about unit norm."""

    def reset_parameters(self) -> None:
        """Draw the weight."""
        _init_normal(self.weight, std=self.embedding_dim**-0.5)


class FactorizedEmbedding(nn.Module):
    """A low-rank embedding table, which gives a large vocabulary few parameters.

    Args:
        vocab_size: The number of rows.
        rank: The width of the bottleneck.
        width: The width of the output.
    """

    def __init__(self, vocab_size: int, rank: int, width: int) -> None:
        super().__init__()
        self.narrow, self.widen = Embedding(vocab_size, rank), Linear(rank, width, bias=False)
        # Rows then start with the same norm as those of a full table.
        _init_normal(self.widen.weight, std=width**-0.5)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Map (batch, length) to (batch, length, width)."""
        states: Tensor = self.widen(self.narrow(input_ids))
        return states


class TextEmbeddings(nn.Module):
    """Token and position embeddings.

    Args:
        config: Gives `vocab_size`, `hidden_size` and `max_position_embeddings`.
        rank: The rank of a factorized token table, or None for a full one.
    """

    def __init__(self, config: TransformersConfig, rank: int | None = None) -> None:
        super().__init__()
        vocab_size, width = config["vocab_size"], config["hidden_size"]
        self.token_embedding = (
            FactorizedEmbedding(vocab_size, rank, width) if rank else Embedding(vocab_size, width)
        )
        self.position_embedding = Embedding(config["max_position_embeddings"], width)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Map (batch, length) to (batch, length, hidden_size)."""
        tokens: Tensor = self.token_embedding(input_ids)
        return tokens.float() + self.position_embedding.weight[: input_ids.shape[1]]


class PatchProjection(nn.Conv2d):
    """The patch convolution as a matmul, which is faster and has a deterministic gradient."""

    def flatten_weight(self) -> Tensor:
        """Return the weight as a linear layer's, for patches with channels last."""
        return self.weight.permute(0, 2, 3, 1).flatten(1)

    def forward(self, patches: Tensor) -> Tensor:
        """Map flattened patches, (..., patch_size² * 3), to (..., out_channels)."""
        return kernels.apply_linear(patches, self.flatten_weight(), self.bias)


class VisionEmbeddings(nn.Module):
    """Pixel normalization, then patch and position embeddings.

    Args:
        config: Gives `hidden_size`, `patch_size`, and `image_size` or NaFlex's `num_patches`.
        recipe: Gives the pixel normalization, and whether the model is NaFlex.
        class_token: Whether to prepend a class token, as CLIP does.

    Attributes:
        exportable: In export mode, the input is transformers' normalized `pixel_values`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, config: TransformersConfig, recipe: ImageRecipe, class_token: bool = False
    ) -> None:
        super().__init__()
        width, size = config["hidden_size"], config["patch_size"]
        self.patch_size, self.rescale, self.exportable = size, recipe.rescale, False
        self.is_naflex = recipe.fit == "patch-budget"
        for name, values in (("mean", recipe.mean), ("std", recipe.std)):
            # Tiled to a whole patch, because broadcasting over three channels is not vectorized.
            tiled = torch.tensor(values * size**2, dtype=torch.float32, device="cpu")
            self.register_buffer(name, tiled, persistent=False)
        self.patch_embedding: nn.Module
        if self.is_naflex:
            self.patch_embedding, patch_count = Linear(3 * size**2, width), config["num_patches"]
        else:
            projection = PatchProjection(3, width, size, size)
            _init_normal(projection.weight, std=(3 * size**2) ** -0.5)
            projection.bias = None if class_token else nn.Parameter(torch.zeros(width))
            self.patch_embedding, patch_count = projection, (config["image_size"] // size) ** 2
        self.class_embedding = nn.Parameter(torch.zeros(width)) if class_token else None
        self.position_embedding = Embedding(patch_count + class_token, width)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 (batch, height, width, 3) to (batch, tokens, hidden_size)."""
        size = self.patch_size
        if self.exportable:
            rows, columns = pixels.shape[2] // size, pixels.shape[3] // size
            pixels = pixels[:, :, : rows * size, : columns * size]
            patches = pixels.reshape(-1, 3, rows, size, columns, size).permute(0, 2, 4, 1, 3, 5)
            values = patches.reshape(-1, rows * columns, 3 * size**2)
        else:
            patches = pixels.unfold(1, size, size).unfold(2, size, size).permute(0, 1, 2, 4, 5, 3)
            rows, columns = patches.shape[1:3]
            values = patches.contiguous().flatten(3).flatten(1, 2).float()
            values = values.mul_(self.rescale).sub_(self.mean).div_(self.std)
        states: Tensor = self.patch_embedding(values).float()
        if self.class_embedding is not None:
            states = torch.cat([self.class_embedding.expand(states.shape[0], 1, -1), states], 1)
        positions: Tensor = self.position_embedding.weight
        if self.is_naflex:
            positions = interpolate_positions(positions, (rows, columns), "bilinear")
        return states + positions


def interpolate_positions(table: Tensor, grid: tuple[int, int], mode: str) -> Tensor:
    """Resize a square grid of position embeddings, as transformers does.

    Args:
        table: Shape (side², hidden_size).
        grid: The new numbers of rows and columns.
        mode: 'bicubic' for a fixed-resolution model, or 'bilinear', antialiased, for NaFlex.

    Returns:
        Shape (rows * columns, hidden_size).
    """
    square = table.T.unflatten(1, (math.isqrt(len(table)), -1))
    resized = functional.interpolate(square[None], grid, mode=mode, antialias=mode == "bilinear")
    return resized[0].flatten(1).T.contiguous()


def _init_normal(weight: Tensor, std: float) -> None:
    # On the meta device, normal_ imports torch._dynamo, which takes over a second.
    if not weight.is_meta:
        nn.init.normal_(weight, std=std)
