"""Settings of hard negative mining."""

from dataclasses import dataclass

from siglip_eval.core.errors import InputError

_MAX_PER_IMAGE = 100


@dataclass(frozen=True)
class MiningSettings:
    """The number of negatives per image, and the score margin below its own captions."""

    per_image: int = 5
    margin: float = 0.3
    """A fraction of the score gap between an image's own captions and the mean caption. Unlike a
    difference of cosines, it means the same for every model."""

    def __post_init__(self) -> None:
        if not 1 <= self.per_image <= _MAX_PER_IMAGE:
            raise InputError(f"--per-image is {self.per_image}. Give 1 to {_MAX_PER_IMAGE}.")
        if not 0 <= self.margin < 1:
            raise InputError(f"--margin is {self.margin}. Give a number from 0 to below 1.")
