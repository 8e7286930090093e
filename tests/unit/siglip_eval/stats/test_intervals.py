"""Seeded simulations, where the true value is known."""

import numpy as np
import pytest
from scipy import stats

from siglip_eval.stats.bootstrap import Sample, bootstrap_means, estimate_median
from siglip_eval.stats.classification import build_class_mean_sample
from siglip_eval.stats.paired import compute_paired_differences


def draw_correlated_hits(generator, groups, truth, trials):
    """A column for each trial. A group's queries share its difficulty; groups differ in size."""
    owner = np.repeat(np.arange(groups), generator.integers(3, 8, groups))
    probability = generator.beta(1.5 * truth, 1.5 * (1 - truth), (groups, trials))
    return (generator.random((len(owner), trials)) < probability[owner]).astype(float), owner


def compute_coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


@pytest.mark.parametrize(("groups", "truth"), [(40, 0.5), (100, 0.7), (500, 0.7), (300, 0.95)])
def test_group_intervals_cover_95_percent_where_caption_intervals_fail(groups, truth):
    hits, owner = draw_correlated_hits(np.random.default_rng(0), groups, truth, trials=1500)
    (by_group,) = bootstrap_means([Sample(hits, owner)], 2000)
    (by_caption,) = bootstrap_means([Sample(hits, np.arange(len(owner)))], 1000)
    assert 0.93 <= compute_coverage(by_group, truth) <= 0.97
    assert compute_coverage(by_caption, truth) < 0.85


@pytest.mark.parametrize(("groups", "truth"), [(1, 0.5), (2, 0.8), (5, 0.9), (12, 0.7), (50, 0.99)])
def test_few_groups_and_rare_misses_still_get_a_bound_that_holds(groups, truth):
    hits, owner = draw_correlated_hits(np.random.default_rng(1), groups, truth, trials=1500)
    (estimates,) = bootstrap_means([Sample(hits, owner)], 1000)
    assert compute_coverage(estimates, truth) >= 0.94
    assert all(0 <= estimate.low < estimate.high <= 1 for estimate in estimates)


def test_all_hits_and_no_hits_get_the_exact_bound_for_their_groups():
    values = np.tile([1.0, 0.0], (200, 1))
    ((hits, misses),) = bootstrap_means([Sample(values, np.arange(200) // 5)])
    exact = stats.binomtest(40, 40).proportion_ci().low
    assert (hits.low, hits.high) == pytest.approx((exact, 1))
    assert (misses.low, misses.high) == pytest.approx((0, 1 - exact))


def test_the_median_ranks_interval_holds():
    generator, owner = np.random.default_rng(2), np.arange(500) // 5
    estimates = [
        estimate_median(
            np.exp(5 + generator.normal(size=100)[owner] + generator.normal(size=500)), owner
        )
        for _ in range(1000)
    ]
    assert 0.93 <= compute_coverage(estimates, np.exp(5)) <= 0.975


def test_the_class_mean_interval_holds_for_unequal_classes():
    generator, recalls = np.random.default_rng(3), np.linspace(0.3, 0.95, 12)
    classes = np.repeat(np.arange(12), np.geomspace(8, 90, 12).astype(int))
    samples = [
        build_class_mean_sample(
            1.0 * (generator.random(len(classes)) < recalls[classes]),
            classes,
            np.arange(len(classes)),
        )
        for _ in range(1000)
    ]
    estimates = [estimate for (estimate,) in bootstrap_means(samples, 1000)]
    assert 0.93 <= compute_coverage(estimates, recalls.mean()) <= 0.97


def draw_model_differences(generator, advantage=0.0):
    """Differences in six correlated metrics. Each model has its own luck with each group."""
    owner = np.arange(600) // 4
    shared = generator.normal(size=150)[owner] + generator.normal(size=600)
    samples = []
    for _ in range(2):
        first, second = (
            shared + 0.6 * generator.normal(size=150)[owner] + 0.4 * generator.normal(size=600)
            for _ in range(2)
        )
        gaps = [1.0 * (second + advantage > bar) - (first > bar) for bar in (0, -0.7, -1.2)]
        samples += [Sample(gap[:, None], owner) for gap in gaps]
    return samples


@pytest.mark.slow
def test_equal_models_are_called_different_5_percent_of_the_time():
    generator = np.random.default_rng(4)
    trials = [
        compute_paired_differences(draw_model_differences(generator), 399, seed)
        for seed in range(1000)
    ]
    assert (
        0.03 <= np.mean([min(result.p_corrected for result in t) <= 0.05 for t in trials]) <= 0.07
    )
    assert np.mean([min(result.p_uncorrected for result in t) <= 0.05 for t in trials]) > 0.13
    assert 0.93 <= compute_coverage([t[0].estimate for t in trials], 0) <= 0.97
    assert np.mean([t[0].one_sided_low > 0 for t in trials]) <= 0.07


def test_the_detectable_difference_is_found_four_times_in_five():
    generator, spread = np.random.default_rng(5), np.sqrt(2 + 0.6**2 + 0.4**2)
    size = np.mean(
        [
            compute_paired_differences(draw_model_differences(generator)[:1], 399)[0].detectable
            for _ in range(30)
        ]
    )
    advantage = spread * stats.norm.ppf(0.5 + size)
    differences = [
        compute_paired_differences(draw_model_differences(generator, advantage)[:1], 399)[0]
        for _ in range(400)
    ]
    assert 0.7 <= np.mean([result.p_corrected <= 0.05 for result in differences]) <= 0.88


def test_p_values_match_the_sign_test_and_are_never_zero():
    signs = np.array([1.0] * 14 + [-1.0] * 5 + [0.0] * 30)[:, None]
    (difference,) = compute_paired_differences([Sample(signs, np.arange(49))], 40_000)
    assert difference.p_corrected == pytest.approx(stats.binomtest(14, 19).pvalue, abs=0.005)
    (clear,) = compute_paired_differences([Sample(np.ones((99, 1)), np.arange(99))], 999)
    assert clear.p_corrected == 1 / 1000
    (same,) = compute_paired_differences([Sample(np.zeros((99, 1)), np.arange(99))], 999)
    assert same.p_corrected == 1
    assert same.estimate.low < 0 < same.estimate.high
