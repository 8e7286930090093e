"""Histograms of positive and negative pair scores, for a run's report."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from siglip_eval.stats.scores import Vectors, compute_pair_scores

_BIN_COUNT = 60
_MAX_PAIR_COUNT = 4_000_000


def compute_score_histograms(
    queries: Vectors, candidates: Vectors, positives: csr_array, ignored: csr_array, seed: int
) -> dict[str, Any]:
    """Count positive and negative scores in shared bins.

    In a large pool, only the negatives of a random subset of the queries are counted.

    Args:
        queries: Unit-norm query embeddings.
        candidates: Unit-norm candidate embeddings.
        positives: Mask of positive pairs, queries by candidates.
        ignored: Mask of pairs that are neither positive nor negative.
        seed: Seed of the query subset.

    Returns:
        The value of 'histograms' in result.json.
    """
    positive_scores = compute_pair_scores(queries, candidates, *positives.nonzero())
    query_count = max(1, _MAX_PAIR_COUNT // len(candidates))
    rows = np.sort(np.random.default_rng(seed).permutation(len(queries))[:query_count])
    not_negative = positives + ignored
    negative_scores = (queries[rows] @ candidates.T)[~not_negative[rows].toarray()]
    # The padding gives a constant scorer bins of some width.
    low = float(min(positive_scores.min(), negative_scores.min(initial=1)) - 1e-3)
    high = float(max(positive_scores.max(), negative_scores.max(initial=-1)) + 1e-3)
    counts, edges = np.histogram(negative_scores, _BIN_COUNT, (low, high))
    return {
        "edges": edges.tolist(),
        "positives": np.histogram(positive_scores, _BIN_COUNT, (low, high))[0].tolist(),
        "negatives": counts.tolist(),
        "all_negatives": len(queries) * len(candidates) - int(not_negative.count_nonzero()),
    }
