"""Named recipes. Section numbers are those of the SigLIP paper, arXiv 2303.15343."""

from dataclasses import dataclass, replace
from typing import Literal

OptimizerName = Literal["adamw", "lion", "adafactor"]

_PAPER_BATCH_SIZE = 32_768


def convert_big_vision_decay(weight_decay: float, lr: float) -> float:
    """Convert a weight decay from big_vision, which does not multiply it by the learning rate.

    Args:
        weight_decay: The value in big_vision's convention.
        lr: The peak learning rate.

    Returns:
        The equivalent value in PyTorch's convention.
    """
    return weight_decay / lr


@dataclass(frozen=True)
class Preset:
    """The default hyperparameters of a named recipe."""

    optimizer: OptimizerName
    lr: float
    weight_decay: float
    batch_size: int
    max_warmup_steps: int
    steps: int
    """With `epochs`, the minimum step count."""
    epochs: float | None = None
    pretrained_lr: float | None = None
    lora_lr: float | None = None


def _examples_to_steps(examples: float) -> int:
    return round(examples / _PAPER_BATCH_SIZE)


_SIGLIP = Preset(  # Section 4.6, appendices A and C
    optimizer="adafactor",
    lr=1e-3,
    weight_decay=convert_big_vision_decay(1e-4, lr=1e-3),
    batch_size=_PAPER_BATCH_SIZE,
    max_warmup_steps=_examples_to_steps(200e6),
    steps=_examples_to_steps(40e9),
)

PRESETS = {
    "small": Preset(
        optimizer="adamw",
        lr=1e-3,
        weight_decay=0.1,
        batch_size=128,
        max_warmup_steps=2_000,
        steps=200,
        epochs=10,
        pretrained_lr=1e-4,
    ),
    "finetune": Preset(
        optimizer="adamw",
        lr=1e-5,
        weight_decay=0.0,
        batch_size=32,
        max_warmup_steps=500,
        steps=20,
        epochs=1,
        lora_lr=1e-4,
    ),
    "siglit": Preset(  # Section 4.4
        optimizer="lion",
        lr=1e-4,
        weight_decay=convert_big_vision_decay(1e-7, lr=1e-4),
        batch_size=_PAPER_BATCH_SIZE,
        max_warmup_steps=6_500,
        steps=65_000,
    ),
    "siglip": _SIGLIP,
    "msiglip": replace(_SIGLIP, steps=_examples_to_steps(30e9)),  # Section 4.3
    "high-resolution": replace(  # Section 4.6
        _SIGLIP, lr=_SIGLIP.lr / 100, weight_decay=0.0, steps=_examples_to_steps(5e9)
    ),
}
