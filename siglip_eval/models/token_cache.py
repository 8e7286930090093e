"""Token ids through the cache: loading SigLIP 2's vocabulary alone takes a second."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from siglip_eval.checkpoints.preprocessing.text_recipe import TextRecipe, TokenIds
from siglip_eval.models.cache import EmbeddingCache

# Past this many texts, tokenizing afresh costs less than looking them up.
_MAX_CACHED_TEXTS = 30_000
# Increment this when the same recipe and files give other ids.
_VERSION = 2


def tokenize_cached(
    recipe: TextRecipe, texts: Sequence[str], use_cache: bool = True
) -> tuple[TokenIds, NDArray[np.bool_]]:
    """Tokenize texts, caching the whole list under one key.

    Args:
        recipe: The text normalization and tokenizer.
        texts: The texts.
        use_cache: Whether to read and write the disk cache.

    Returns:
        The token ids, and whether each text was truncated.
    """
    if not use_cache or not 0 < len(texts) <= _MAX_CACHED_TEXTS:
        return recipe.encode_with_truncation_flags(texts)
    cache = EmbeddingCache(
        {"tokens": recipe.describe(), "files": recipe.file_hashes, "version": _VERSION}
    )
    key = hashlib.sha256(repr(list(texts)).encode()).digest()
    if stored := cache.get([key]).get(key):
        table = np.frombuffer(stored, "<i4").reshape(len(texts), -1)
        return table[:, :-1], table[:, -1].astype(bool)
    ids, truncated = recipe.encode_with_truncation_flags(texts)
    cache.put({key: np.column_stack([ids, truncated]).astype("<i4").tobytes()})
    return ids, truncated
