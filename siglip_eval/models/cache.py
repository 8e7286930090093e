"""The disk cache of embeddings and token ids."""

from collections.abc import Mapping
from typing import Any

from siglip_eval.core.cache import CacheStore
from siglip_eval.core.storage import FORMAT_VERSION

# Increment this when a change to decoding, tokenizing or the towers alters their outputs.
_ENGINE_VERSION = 1


class EmbeddingCache(CacheStore):
    """The cached outputs of one tower or tokenizer.

    Args:
        identity: Everything that determines those outputs; it selects the cache file.
    """

    def __init__(self, identity: Mapping[str, Any]) -> None:
        super().__init__("embeddings", [FORMAT_VERSION, _ENGINE_VERSION, identity])
