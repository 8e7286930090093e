"""Checking a pool against the images that a model or its ancestors were trained on."""

from collections import Counter
from pathlib import Path
from typing import Any

from siglip_eval.checkpoints.lineage import Lineage, read_lineage
from siglip_eval.core.cache import CacheStore
from siglip_eval.core.errors import CheckFailed, format_list
from siglip_eval.core.storage import hash_json
from siglip_eval.data.dedup.signatures import SIGNATURE_VERSION
from siglip_eval.data.pool import Pool
from siglip_eval.data.source import DataSource
from siglip_eval.data.training_images import find_near_duplicates, find_shared_keys
from siglip_eval.models.embedder import Embedder
from siglip_eval.models.pipeline import EmbeddingSource
from siglip_eval.report.image_lists import write_exclusions

_MAX_EXAMPLE_COUNT = 10


def get_lineage(model: EmbeddingSource) -> Lineage | None:
    """Read the record of a model's training images.

    Args:
        model: The opened model.

    Returns:
        The lineage, or None if this toolkit did not train the model.
    """
    return read_lineage(model.checkpoint.files) if isinstance(model, Embedder) else None


def find_training_overlap(lineage: Lineage, source: DataSource, pool: Pool) -> dict[int, str]:
    """Find the images of a pool that overlap the training images.

    Args:
        lineage: The model's training images.
        source: The settings that gave `pool`.
        pool: The pool to check.

    Returns:
        'same file', 'near-duplicate', 'item' or 'group', by index in `pool.images`.
    """
    if not lineage.tables:
        return {}
    overlap = find_shared_keys(lineage.tables.values(), source, pool.images)
    remaining = [index for index in range(len(pool.images)) if index not in overlap]
    images = [pool.images[index] for index in remaining]
    # The search decodes the pool, which a run with cached embeddings would not otherwise do.
    store = CacheStore("training-overlap", SIGNATURE_VERSION)
    key = hash_json([sorted(lineage.tables), [image.sha256 for image in images]])
    if (matches := store.get_json(key)) is None:
        matches = find_near_duplicates(lineage.tables.values(), images) if images else []
        store.put_json(key, matches)
    overlap |= {remaining[index]: "near-duplicate" for index in matches}
    return dict(sorted(overlap.items()))


def describe_training_overlap(
    lineage: Lineage | None, source: DataSource, pool: Pool
) -> dict[str, Any] | None:
    """Summarize a pool's overlap with the training images.

    Args:
        lineage: The model's training images, if they are recorded.
        source: The settings that gave `pool`.
        pool: The pool to check.

    Returns:
        The value of 'training_overlap' in result.json; None without `lineage`.
    """
    if lineage is None:
        return None
    overlap = find_training_overlap(lineage, source, pool)
    return {
        "images": len(overlap),
        "pool_images": len(pool.images),
        "kinds": dict(Counter(overlap.values())),
        "examples": [pool.images[index].ref.name for index in overlap][:_MAX_EXAMPLE_COUNT],
        "complete": lineage.complete,
    }


def validate_no_training_overlap(
    lineage: Lineage | None,
    source: DataSource,
    pool: Pool,
    role: str,
    output_directory: Path | None = None,
) -> None:
    """Validate that a pool does not overlap the training images of a model or its ancestors.

    Args:
        lineage: The model's training images.
        source: The settings that gave `pool`.
        pool: The pool to check.
        role: What the pool is for, such as 'test'.
        output_directory: Where the exclusion list goes. Default: a directory in runs/.

    Raises:
        CheckFailed: They overlap.
    """
    if not (lineage and (overlap := find_training_overlap(lineage, source, pool))):
        return
    excluded = [
        (pool.images[index], " + ".join(sorted(pool.images[index].splits)), kind, "training data")
        for index, kind in overlap.items()
    ]
    examples = [f"{kind}: {image.ref.location}" for image, _, kind, _ in excluded]
    fix = "Name a pool of images that it was not trained on."
    if len(excluded) < len(pool.images):
        directory = output_directory or Path(f"runs/overlap-{hash_json(pool.hash)[:8]}")
        path = directory / f"exclude-trained-{role}.csv"
        write_exclusions(path, excluded, pool.images, source)
        fix = f"To leave them out, add {path.absolute()} to 'exclude' under the pool's 'data'."
    raise CheckFailed(
        f"The {role} pool overlaps the data that the model or an ancestor was trained on, in "
        f"{len(excluded):,} of its {len(pool.images):,} images:"
        f"{format_list(examples[:_MAX_EXAMPLE_COUNT])}{fix}"
    )
