"""The error rates of the intervals and of the gate, in seeded simulations of 136 languages."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from gpiqa_ort.analysis import verdict
from gpiqa_ort.analysis.comparison import _add_holm_p_values
from gpiqa_ort.analysis.estimates import compute_t_quantile
from gpiqa_ort.analysis.grouping import ItemGroup
from gpiqa_ort.analysis.limits import LimitTest
from gpiqa_ort.analysis.paired import Evidence, PairedItems, PairedStatistics
from gpiqa_ort.analysis.statistics import SamplingDesign
from gpiqa_ort.analysis.thresholds import Thresholds
from tests.support.synthetic_runs import MODEL

LANGUAGE_COUNT = 136
THRESHOLDS = Thresholds()


class Simulation:
    """Items of lognormal divergence. If `is_parallel`, an item's translations are correlated."""

    def __init__(self, item_count, is_parallel):
        self.rng = np.random.default_rng(0)
        self.shape = LANGUAGE_COUNT, item_count
        languages, rows = np.indices(self.shape).reshape(2, -1)
        self.clusters = rows if is_parallel else np.arange(len(rows))
        design = SamplingDesign(languages, self.clusters)
        self.all_items = ItemGroup(np.arange(len(rows)), design)
        self.languages = [
            ItemGroup(indices, design.select_items(indices))
            for indices in self.all_items.indices.reshape(self.shape)
        ]

    def draw_divergences(self, language_means):
        """The coefficient of variation is 0.8, and the skewness is 2.9."""
        size = len(self.clusters)
        logs = self.rng.normal(0, 0.5, size)[self.clusters] + self.rng.normal(0, 0.5, size)
        return np.repeat(language_means, self.shape[1]) * np.exp(logs - 0.25)

    def draw_kl(self, language_means):
        token_counts = self.rng.integers(10, 80, len(self.clusters)).astype(float)
        return self.draw_divergences(language_means) * token_counts, token_counts

    def is_worse(self, kl_fractions, drift_fractions):
        """The arguments are each language's fraction of a limit. A tenth of the answers flip."""
        kl_sums, token_counts = self.draw_kl(kl_fractions * THRESHOLDS.max_kl)
        drifts = self.draw_divergences(drift_fractions * THRESHOLDS.max_drift)
        correct = self.rng.random(len(drifts)) < 0.5
        baseline, candidate = (
            SimpleNamespace(flags=SimpleNamespace(correct=values), predictions=values)
            for values in (correct, correct ^ (self.rng.random(len(drifts)) < 0.1))
        )
        pair = PairedItems(baseline, candidate, None, None)

        def collect_evidence(group):
            indices, design = group.indices, group.design
            divergences = {
                "kl": design.estimate_divergence(kl_sums[indices], token_counts[indices]),
                "drift": design.estimate_divergence(drifts[indices]),
            }
            statistics = PairedStatistics(len(indices), pair._compare_accuracy(group))
            return Evidence(statistics, False, divergences["drift"], divergences, {})

        limit_test = LimitTest(
            THRESHOLDS.divergence_limits, MODEL, MODEL, True, collect_evidence(self.all_items)
        )
        languages = _add_holm_p_values(dict(enumerate(map(collect_evidence, self.languages))))
        overall_verdict, _ = verdict.decide_verdicts(languages, limit_test, THRESHOLDS)
        return overall_verdict.decision is verdict.Decision.WORSE


@pytest.fixture(autouse=True)
def _skip_sample_size_search(monkeypatch):
    """The search changes no decision, and would take most of the time."""
    monkeypatch.setattr(verdict, "_ADDITIONAL_ITEM_COUNTS", [])


@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.parametrize("item_count", [4, 100])
def test_kl_intervals_cover_the_true_mean(item_count, is_parallel):
    simulation = Simulation(item_count, is_parallel)
    language_means = np.geomspace(0.003, 0.2, LANGUAGE_COUNT)

    def covers(group, mean, kl_sums, token_counts):
        kl = group.design.estimate_divergence(kl_sums[group.indices], token_counts[group.indices])
        return kl.compute_lower_bound() <= mean <= kl.compute_upper_bound()

    overall_results, language_results = [], []
    for trial in range(400):
        sample = simulation.draw_kl(language_means)
        overall_results.append(covers(simulation.all_items, language_means.mean(), *sample))
        for index in range(trial % 17, LANGUAGE_COUNT, 17):
            group = simulation.languages[index]
            language_results.append(covers(group, language_means[index], *sample))
    # The lower bounds are 95% less about two standard errors of the simulation.
    assert 0.93 <= np.mean(overall_results) <= 0.99
    assert 0.94 <= np.mean(language_results) <= 0.99


@pytest.mark.parametrize(
    ("item_count", "is_parallel", "limit_fraction"),
    [(100, False, 0.15), (100, True, 0.999), (4, False, 0.999)],
)
def test_undamaged_candidate_rarely_fails(item_count, is_parallel, limit_fraction):
    simulation = Simulation(item_count, is_parallel)
    fractions = np.full(LANGUAGE_COUNT, limit_fraction)
    assert np.mean([simulation.is_worse(fractions, fractions) for _ in range(100)]) <= 0.05


def test_one_language_at_twice_the_kl_limit_is_caught():
    simulation = Simulation(100, is_parallel=False)
    fractions = np.full(LANGUAGE_COUNT, 0.15)
    damaged_fractions = np.where(np.arange(LANGUAGE_COUNT) == 7, 2, fractions)
    results = [simulation.is_worse(damaged_fractions, fractions) for _ in range(60)]
    assert np.mean(results) >= 0.95


@pytest.mark.parametrize("degrees_of_freedom", [3, 10, 99, 13_000])
@pytest.mark.parametrize("tail_probability", [0.025, 0.003, 2e-5])
def test_t_quantile_is_close_to_scipy_and_not_smaller(degrees_of_freedom, tail_probability):
    expected = stats.t.isf(tail_probability, degrees_of_freedom)
    ratio = compute_t_quantile(tail_probability, degrees_of_freedom) / expected
    assert 0.9999 <= ratio <= (1.3 if degrees_of_freedom < 10 else 1.03)
