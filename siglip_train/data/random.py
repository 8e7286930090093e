"""Random number generators that depend only on a seed, a stream and indices."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """Independent random streams. The values enter the seed, so they must not change."""

    EPOCH_ORDER = 1
    WINDOW_ORDER = 2
    BATCH_ORDER = 3
    AUGMENTATION = 4
    REPEATS = 5
    MISALIGNMENT = 6
    IMAGE_NOISE = 7
    TEXT_NOISE = 8


def create_rng(seed: int, stream: RandomStream, *indices: int) -> np.random.Generator:
    """Create a deterministic random number generator.

    Args:
        seed: The run's seed.
        stream: The random stream.
        *indices: The position in the stream, such as an epoch or a step.

    Returns:
        The generator.
    """
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(stream, *indices)))
