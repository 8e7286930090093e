"""The permutation test and its intervals, against scipy, enumeration and simulation."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from benchmarks import difference_coverage as simulation
from siglip_eval.stats.bootstrap import Sample, bootstrap_means
from siglip_eval.stats.paired import compute_paired_differences

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_difference(group_means, sizes=1, resamples=10_000):
    groups = np.repeat(np.arange(len(group_means)), sizes)
    sample = Sample(np.asarray(group_means, float)[groups, None], groups)
    return compute_paired_differences([sample], resamples)[0]


def compute_scipy_p_value(sums, alternative="two-sided"):
    return stats.permutation_test(
        (sums,), np.sum, permutation_type="samples", alternative=alternative, rng=0
    ).pvalue


@pytest.mark.parametrize("seed", range(5))
def test_p_value_equals_scipys_exact_permutation_test(seed):
    rng = np.random.default_rng(seed)
    means, sizes = rng.integers(-2, 5, 11) / 5, rng.integers(1, 9, 11)
    expected = compute_scipy_p_value(means * sizes)
    assert compute_difference(means, sizes).p_uncorrected == pytest.approx(expected)


def test_bounds_invert_scipys_test_when_many_groups_differ():
    rng = np.random.default_rng(0)
    means, sizes = rng.normal(0.03, 0.3, 400).clip(-1, 1), rng.integers(1, 9, 400)
    difference = compute_difference(means, sizes)
    for bound, alternative, expected in (
        (difference.estimate.low, "greater", 0.025),
        (difference.estimate.high, "less", 0.025),
        (difference.one_sided_low, "greater", 0.05),
        (difference.one_sided_high, "less", 0.05),
    ):
        p_value = compute_scipy_p_value((means - bound) * sizes, alternative)
        assert p_value == pytest.approx(expected, abs=0.008)


@pytest.mark.parametrize("seed", range(3))
def test_interval_contains_every_shift_that_enumeration_retains(seed):
    rng = np.random.default_rng(seed)
    means, sizes = rng.uniform(-0.6, 1, 10), rng.integers(1, 9, 10)
    signs, shifts = np.array(list(product((1, -1), repeat=10))), np.linspace(-1, 1, 401)
    statistics = np.abs(signs @ ((means[:, None] - shifts) * sizes[:, None]))
    retained = shifts[(statistics >= statistics[0] - 1e-12).mean(0) > 0.05]
    estimate = compute_difference(means, sizes).estimate
    assert estimate.low <= retained.min() < retained.max() <= estimate.high


@pytest.mark.parametrize("group_count", [15, 120])
def test_binary_differences_agree_with_the_sign_test(group_count):
    for won, lost in product(range(11), range(4)):
        difference = compute_difference(
            [1] * won + [-1] * lost + [0] * (group_count - won - lost), resamples=2**14
        )
        expected = stats.binomtest(won, won + lost).pvalue if won + lost else 1
        assert difference.p_uncorrected == pytest.approx(
            expected, abs=1e-12 if group_count == 15 else 0.02
        )
        assert simulation.count_disagreements([difference]) == 0


@pytest.mark.parametrize("group_count", [15, 49, 500])
@pytest.mark.parametrize("lost", [0, 1, 2, 5])
def test_few_losses_get_the_clopper_pearson_bound(group_count, lost):
    difference = compute_difference([-1] * lost + [0] * (group_count - lost), sizes=5)
    expected = stats.binomtest(lost, group_count).proportion_ci().high
    assert -difference.estimate.low == pytest.approx(expected, rel=0.1 if lost else 1e-9)
    assert -difference.estimate.low >= expected - 1e-9
    one_sided = stats.binomtest(lost, group_count, alternative="less").proportion_ci().high
    assert -difference.one_sided_low >= one_sided - 1e-9


@pytest.mark.parametrize("group_count", [1, 2, 5, 6, 40])
@pytest.mark.parametrize("mean", [-1, -0.2, 0, 0.2, 1])
def test_identical_groups_get_a_positive_width(group_count, mean):
    difference = compute_difference([mean] * group_count, resamples=999)
    assert -1 <= difference.estimate.low < difference.estimate.high <= 1
    assert (difference.p_uncorrected <= 0.05) == (mean != 0 and group_count >= 6)
    assert simulation.count_disagreements([difference]) == 0


def test_a_broad_gain_on_49_unequal_groups_excludes_zero():
    rng = np.random.default_rng(0)
    sizes, means = np.geomspace(3, 80, 49).astype(int), rng.normal(0, 0.15, 49)
    means += 0.127 - np.average(means, weights=sizes)
    difference = compute_difference(means, sizes)
    assert difference.p_uncorrected < 0.001
    assert 0.03 < difference.estimate.low < 0.127 < difference.estimate.high < 0.25
    # A bound that lets absent groups cancel the whole gain includes zero on this sample.
    sample = Sample(means.repeat(sizes)[:, None], np.arange(49).repeat(sizes))
    assert bootstrap_means([sample], 200, limits=(-1, 1))[0][0].low < 0


@pytest.mark.parametrize("name", simulation.SCENARIOS)
@pytest.mark.parametrize("group_count", [15, 60, 500])
@pytest.mark.slow
def test_intervals_cover_the_true_difference_and_agree_with_p(name, group_count):
    scenario = simulation.SCENARIOS[name]
    differences = simulation.simulate_differences(scenario, group_count, False, 300, 199)
    # docs/evaluation.md states this limit: rare losses that exactly cancel a broad gain.
    min_coverage = 0.86 if name == "opposed_zero" and group_count < 500 else 0.92
    coverage = simulation.compute_coverage(differences, scenario.true_difference)
    assert coverage >= min_coverage
    assert simulation.count_disagreements(differences) == 0
    if group_count == 500 and not name.startswith("rare"):
        assert coverage <= 0.98
