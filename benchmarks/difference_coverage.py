"""Coverage of a paired difference's 95% interval, simulated where the true difference is known.

python benchmarks/difference_coverage.py     # prints the table of docs/benchmarks.md
python benchmarks/difference_coverage.py --gate     # pass rates of the build gate
"""

import argparse
from dataclasses import dataclass

import numpy as np

from siglip_eval.stats.bootstrap import Sample, bootstrap_means, build_macro_average_sample
from siglip_eval.stats.paired import SIGNIFICANCE_LEVEL, Difference, compute_paired_differences

GROUP_COUNTS = (15, 30, 50, 100, 200, 500)
_TRIALS_PER_BATCH = 20


@dataclass(frozen=True)
class Scenario:
    """A population of groups.

    Attributes:
        title: Row title in the table.
        kinds: For each kind of group, its frequency and the probabilities that one of its queries
            is won and lost.
    """

    title: str
    kinds: tuple[tuple[float, float, float], ...]

    @property
    def true_difference(self) -> float:
        """The population's mean difference."""
        return sum(frequency * (won - lost) for frequency, won, lost in self.kinds)

    def draw_sample(self, group_count: int, equal_sizes: bool, rng: np.random.Generator) -> Sample:
        """Draw groups of 5 queries, or of log-normal sizes with a median of 5."""
        sizes = np.ceil(rng.lognormal(1.5, 0.8, group_count)).astype(int)
        groups = np.repeat(np.arange(group_count), 5 if equal_sizes else sizes)
        kinds = np.array(self.kinds)
        _, won, lost = rng.choice(kinds, group_count, p=kinds[:, 0])[groups].T
        uniform = rng.random(len(groups))
        return Sample((1.0 * (uniform < won) - (uniform >= 1 - lost))[:, None], groups)


SCENARIOS = {
    "equal": Scenario("Equal models", ((0.5, 0.3, 0.05), (0.5, 0.05, 0.3))),
    "gain": Scenario("A broad gain", ((0.6, 0.35, 0.05), (0.4, 0.05, 0.2))),
    "rare_queries": Scenario("Rare: 1% of queries lost, 0.5% won", ((1, 0.005, 0.01),)),
    "rare_losses": Scenario("Rare: 2% of groups lose every query", ((0.02, 0, 1), (0.98, 0, 0))),
    "skewed_gain": Scenario(
        "Skewed: 10% of groups win 80%, the rest are equal", ((0.1, 0.8, 0), (0.9, 0.03, 0.03))
    ),
    "opposed_gain": Scenario(
        "Skewed: 5% lose every query, the rest win 20%", ((0.05, 0, 1), (0.95, 0.25, 0.05))
    ),
    "opposed_zero": Scenario(
        "Skewed: 10% lose 90%, the rest win 10%", ((0.1, 0, 0.9), (0.9, 0.15, 0.05))
    ),
}


def simulate_differences(
    scenario: Scenario, group_count: int, equal_sizes: bool, trial_count: int, resamples: int
) -> list[Difference]:
    """Draw `trial_count` seeded samples from `scenario`, and test each of them."""
    rng = np.random.default_rng([group_count, equal_sizes])
    samples = [scenario.draw_sample(group_count, equal_sizes, rng) for _ in range(trial_count)]
    return [
        difference
        for start in range(0, trial_count, _TRIALS_PER_BATCH)
        for difference in compute_paired_differences(
            samples[start : start + _TRIALS_PER_BATCH], resamples, seed=start
        )
    ]


def compute_coverage(differences: list[Difference], true_difference: float) -> float:
    """Return the fraction of the intervals that contain `true_difference`."""
    estimates = [difference.estimate for difference in differences]
    return float(np.mean([bounds.low <= true_difference <= bounds.high for bounds in estimates]))


def count_disagreements(differences: list[Difference]) -> int:
    """Count the intervals that contradict their uncorrected p-value."""
    return sum(
        (difference.estimate.low <= 0 <= difference.estimate.high)
        == (difference.p_uncorrected <= SIGNIFICANCE_LEVEL)
        for difference in differences
    )


def print_gate_pass_rates(resamples: int, trial_count: int = 400, image_count: int = 500) -> None:
    """Print how often the gate's bound, and a bootstrap bound, is within a margin of one point."""
    rng = np.random.default_rng(0)
    groups = [np.arange(image_count).repeat(5), np.arange(image_count)]
    print("| Queries won, % | Lost, % | Passes, % | With a bootstrap bound, % |\n|--:|--:|--:|--:|")
    for won, lost in ((0.005, 0.005), (0.01, 0.01), (0.015, 0.015), (0.01, 0.02), (0.01, 0.03)):
        bounds = []
        for seed in range(trial_count):
            probabilities = (won, lost, 1 - won - lost)
            values = [rng.choice((1.0, -1.0, 0.0), len(ids), p=probabilities) for ids in groups]
            samples = [build_macro_average_sample(values, groups)]
            (difference,) = compute_paired_differences(samples, resamples, seed)
            [[estimate]] = bootstrap_means(samples, resamples, seed, confidence=0.9, limits=(-1, 1))
            bounds.append((difference.one_sided_low, estimate.low))
        rates = 100 * (np.array(bounds) >= -0.01).mean(0)
        print(f"| {100 * won:g} | {100 * lost:g} | {rates[0]:.0f} | {rates[1]:.0f} |")


def main() -> None:
    """Print the coverage table in Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--resamples", type=int, default=1000)
    parser.add_argument("--gate", action="store_true")
    arguments = parser.parse_args()
    if arguments.gate:
        print_gate_pass_rates(arguments.resamples)
        return
    print(f"| Differences | True, points | {' | '.join(map(str, GROUP_COUNTS))} |")
    print("|---|" + "--:|" * (1 + len(GROUP_COUNTS)))
    disagreement_count = 0
    for scenario in SCENARIOS.values():
        cells = []
        for group_count in GROUP_COUNTS:
            coverages = []
            for equal_sizes in (True, False):
                differences = simulate_differences(
                    scenario, group_count, equal_sizes, arguments.trials, arguments.resamples
                )
                disagreement_count += count_disagreements(differences)
                coverages.append(compute_coverage(differences, scenario.true_difference))
            cells.append(" / ".join(f"{100 * coverage:.1f}" for coverage in coverages))
        points = round(100 * scenario.true_difference, 1) + 0.0
        print(f"| {scenario.title} | {points:+.1f} | {' | '.join(cells)} |", flush=True)
    print(f"\nIntervals that contradict their p-value: {disagreement_count}")


if __name__ == "__main__":
    main()
