"""The image and text towers of SigLIP, SigLIP 2 and CLIP.

Where a tower pools one token, its last block computes only that token.
"""

from torch import Tensor, nn

from siglip_eval.checkpoints.preprocessing.image_recipe import ImageRecipe
from siglip_eval.nn.embeddings import TextEmbeddings, VisionEmbeddings
from siglip_eval.nn.layers import (
    Encoder,
    Linear,
    PoolingHead,
    TransformersConfig,
    create_layer_norm,
    select_token,
)


class SiglipVisionTower(nn.Module):
    """transformers' `SiglipVisionModel`, or `Siglip2VisionModel` for NaFlex.

    Args:
        config: The `vision_config`.
        recipe: The image preprocessing, of which the tower does the normalization.
    """

    def __init__(self, config: TransformersConfig, recipe: ImageRecipe) -> None:
        super().__init__()
        self.embeddings, self.encoder = VisionEmbeddings(config, recipe), Encoder(config)
        self.post_layernorm, self.head = create_layer_norm(config), PoolingHead(config)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 (batch, height, width, 3) to (batch, hidden_size)."""
        pooled: Tensor = self.head(self.post_layernorm(self.encoder(self.embeddings(pixels))))
        return pooled


class SiglipTextTower(nn.Module):
    """transformers' `SiglipTextModel`, which pools the last token, padding or not.

    Args:
        config: The `text_config`.
        token_rank: The rank of a factorized token table, or None for a full one.
    """

    def __init__(self, config: TransformersConfig, token_rank: int | None = None) -> None:
        super().__init__()
        self.embeddings, self.encoder = TextEmbeddings(config, token_rank), Encoder(config)
        self.final_layer_norm = create_layer_norm(config)
        self.head = Linear(config["hidden_size"], config["projection_size"])

    def forward(self, input_ids: Tensor) -> Tensor:
        """Map (batch, max_position_embeddings) to (batch, projection_size)."""
        states = self.encoder(self.embeddings(input_ids), -1)
        pooled: Tensor = self.head(self.final_layer_norm(states))
        return pooled


class ClipVisionTower(nn.Module):
    """transformers' `CLIPVisionModel`, which pools the class token.

    Args:
        config: The `vision_config`.
        recipe: The image preprocessing, of which the tower does the normalization.
    """

    def __init__(self, config: TransformersConfig, recipe: ImageRecipe) -> None:
        super().__init__()
        self.embeddings = VisionEmbeddings(config, recipe, class_token=True)
        self.pre_layrnorm = create_layer_norm(config)  # The checkpoints have this misspelling.
        self.encoder, self.post_layernorm = Encoder(config), create_layer_norm(config)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 (batch, height, width, 3) to (batch, hidden_size)."""
        states = self.pre_layrnorm(self.embeddings(pixels))
        pooled: Tensor = self.post_layernorm(self.encoder(states, 0))
        return pooled


class ClipTextTower(nn.Module):
    """transformers' `CLIPTextModel`, which is causal and pools the first end token.

    Args:
        config: The `text_config`.
        eos_token_id: The id of the end token.

    Attributes:
        exportable: In export mode the last block computes every token, and needs no mask.
    """

    def __init__(self, config: TransformersConfig, eos_token_id: int) -> None:
        super().__init__()
        self.embeddings, self.encoder = TextEmbeddings(config), Encoder(config, causal=True)
        self.final_layer_norm = create_layer_norm(config)
        self.eos_token_id, self.exportable = eos_token_id, False

    def forward(self, input_ids: Tensor) -> Tensor:
        """Map (batch, length) to (batch, hidden_size)."""
        # The start token may have the same id.
        index = (input_ids[:, 1:] == self.eos_token_id).int().argmax(1) + 1
        states = self.embeddings(input_ids)
        if self.exportable:
            states = select_token(self.encoder(states), index)
        else:
            states = self.encoder(states, index)
        pooled: Tensor = self.final_layer_norm(states)
        return pooled
