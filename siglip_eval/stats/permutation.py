"""The paired permutation test over groups, and the confidence bounds that invert it.

Exchanging the two models within a subset of the groups gives a mean difference at least as large
as the observed one exactly when that subset's own mean is at most zero. The same holds for any
hypothesized difference in place of zero (Hartigan's subsample theorem). The sorted subset means are
therefore the whole p-value function, and both the p-value and the bounds are read from them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from siglip_eval.stats.bootstrap import Values, compute_effective_group_count

TIE_TOLERANCE = 1e-9
_MASK_CHUNK_SIZE = 1 << 21


@dataclass(frozen=True)
class PermutationTest:
    """The permutation distribution of one metric's mean difference.

    Attributes:
        weights: Total query weight of each group.
        sums: Weighted sum of each group's differences, which are each between -1 and 1.
        subset_weights: Total of `weights` over the exchanged groups, for each permutation.
        subset_sums: Total of `sums` over the same groups.
    """

    weights: Values
    sums: Values
    subset_weights: Values
    subset_sums: Values

    @property
    def mean(self) -> float:
        """The observed mean difference."""
        return float(np.clip(self.sums.sum() / self.weights.sum(), -1, 1))

    def compute_p_value(self) -> float:
        """Return the two-sided p-value of the hypothesis that the models are exchangeable."""
        count = min((means <= 0).sum() for means in self._sorted_means.values())
        return min(1.0, float(count / len(self.subset_sums)))

    def compute_bounds(self, tail: float) -> tuple[float, float]:
        """Invert the test.

        Args:
            tail: Error probability of each bound, below 0.5.

        Returns:
            The lower and the upper bound. They exclude zero if and only if the p-value is at most
            `2 * tail`.
        """
        return self._compute_lower_bound(1, tail), -self._compute_lower_bound(-1, tail)

    @cached_property
    def _sorted_means(self) -> dict[int, Values]:
        """For each sign, the means of the signed differences over all subsets and complements."""
        weights = np.append(self.subset_weights, self.weights.sum() - self.subset_weights)
        sums = np.append(self.subset_sums, self.sums.sum() - self.subset_sums)
        sums[np.abs(sums) < TIE_TOLERANCE] = 0
        is_nonempty = weights > TIE_TOLERANCE * self.weights.sum()
        means = np.sort((sums[is_nonempty] / weights[is_nonempty]).clip(-1, 1))
        # An empty subset reproduces the observed statistic under every hypothesis.
        empty = np.full(len(sums) - len(means), -1.0)
        return {1: np.append(empty, means), -1: np.append(empty, -means[::-1])}

    def _compute_lower_bound(self, sign: int, tail: float) -> float:
        means = self._sorted_means[sign]
        p_values = np.arange(1, len(means) + 1) / len(means)
        bound = invert_p_values(means, p_values, compute_effective_group_count(self.weights), tail)
        if sign * self.sums.sum() < -TIE_TOLERANCE:
            return min(bound, -self._compute_binomial_bound(tail))
        return bound

    def _compute_binomial_bound(self, tail: float) -> float:
        """Clopper-Pearson upper bound on the absolute mean, as a count of equal-sized events.

        Permutation assumes symmetry, but a count of rare events has a long tail away from zero.
        """
        event_size = (self.sums**2).sum() / np.abs(self.sums).sum()
        event_count = abs(self.sums.sum()) / event_size
        other_count = self.weights.sum() / event_size - event_count
        if other_count < TIE_TOLERANCE:
            return 1.0
        return float(betaincinv(event_count + 1, other_count, 1 - tail))


def invert_p_values(
    means: Values, p_values: Values, group_count: float, tail: float, limit: float = 1
) -> float:
    """Find the smallest difference that a one-sided test does not reject.

    No test sees a kind of group that is absent from the sample. If a fraction q of all groups has
    the difference `-limit` and the rest have mean m, the sample contains none of the former and
    looks this favourable with probability (1 - q) ** group_count * p(m). Every pair (q, m) for
    which that exceeds `tail` is retained. Without any difference, p(0) is 1 and the result is the
    exact Clopper-Pearson bound.

    Absent groups may cancel at most half of a positive m. The bound is therefore positive if and
    only if the test rejects zero.

    Args:
        means: Hypothesized mean differences.
        p_values: For each of `means`, the one-sided p-value against a larger difference. At least
            one must exceed `tail`.
        group_count: Effective number of groups.
        tail: Error probability of the bound.
        limit: Largest absolute difference that one query can have.

    Returns:
        The lower confidence bound.
    """
    is_retained = p_values > tail
    means = means[is_retained]
    absent_fraction = 1 - (tail / p_values[is_retained]) ** (1 / group_count)
    bounds = means - absent_fraction * (means + limit)
    return float(np.where(means > 0, np.maximum(bounds, means / 2), bounds).min())


def sum_group_subsets(totals: Values, resamples: int, seed: int) -> Values:
    """Sum the rows of `totals` over the groups that each permutation exchanges.

    Args:
        totals: One row for each group.
        resamples: Number of random permutations. If no more than that exist, all are enumerated.
        seed: Seed of the random permutations.

    Returns:
        One row for each permutation. The first is the identity, so no p-value is zero.
    """
    return np.concatenate([mask @ totals for mask in _generate_masks(len(totals), resamples, seed)])


def _generate_masks(group_count: int, resamples: int, seed: int) -> Iterator[NDArray[np.bool]]:
    # A subset stands for its complement too, so enumeration never includes the last group.
    if (subset_count := 1 << (group_count - 1)) <= resamples + 1:
        yield (np.arange(subset_count)[:, None] >> np.arange(group_count) & 1).astype(bool)
        return
    yield np.zeros((1, group_count), bool)
    rng, row_count = np.random.default_rng(seed), max(16, _MASK_CHUNK_SIZE // group_count)
    for start in range(0, resamples, row_count):
        yield rng.integers(2, size=(min(row_count, resamples - start), group_count), dtype=bool)
