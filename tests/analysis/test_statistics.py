"""Intervals and tests, compared with scipy and statsmodels and with a seeded simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from gpiqa_ort.analysis.grouping import build_sampling_design
from gpiqa_ort.analysis.statistics import (
    SamplingDesign,
    apply_holm_correction,
    compute_binomial_cdf,
    compute_mcnemar_p,
)
from gpiqa_ort.benchmark.items import Coverage
from tests.support.synthetic_runs import make_item


@given(st.integers(0, 500), st.integers(1, 501))
def test_single_language_interval_matches_wilson(success_count, failure_count):
    successes = [True] * success_count + [False] * failure_count
    design = SamplingDesign(["x"] * len(successes), range(len(successes)))
    expected = proportion_confint(success_count, len(successes), method="wilson")
    assert design.compute_proportion_interval(successes) == pytest.approx(expected, abs=1e-9)


@given(st.integers(0, 3000), st.integers(1, 3000))
def test_mcnemar_p_matches_exact_binomial_test(loss_count, gain_count):
    expected = stats.binomtest(loss_count, loss_count + gain_count).pvalue
    assert compute_mcnemar_p(loss_count, gain_count) == pytest.approx(
        expected, rel=1e-6, abs=1e-200
    )


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20))
def test_holm_correction_matches_statsmodels(p_values):
    expected = multipletests(p_values, method="holm")[1]
    assert apply_holm_correction(p_values) == pytest.approx(expected)


def test_null_range_over_136_languages_is_26_points():
    design = SamplingDesign(np.repeat(range(136), 100).tolist(), range(13600))
    assert design.estimate_null_range(0.5) == pytest.approx(0.26, abs=0.005)


@pytest.mark.parametrize("split", ["nonparallel", "parallel"])
def test_intervals_have_nominal_coverage(split):
    """In the parallel split, translations share their difficulty and their quantization error."""
    rng, sizes = np.random.default_rng(0), [100, 100, 60] * 5
    items = [
        make_item(index, f"l{language_index}_x")
        for language_index, size in enumerate(sizes)
        for index in range(size)
    ]
    if split == "nonparallel":
        items = [make_item(index, item.language) for index, item in enumerate(items)]
    design = build_sampling_design(items, Coverage(split))
    indices = np.array([item.index for item in items])
    language_effects = np.repeat(rng.normal(0.3, 0.3, len(sizes)), sizes)

    def simulate_runs():
        item_effects, errors = (rng.normal(size=indices.max() + 1)[indices] for _ in range(2))
        uniforms = rng.random(len(indices))
        logits = language_effects + 1.5 * item_effects
        baseline_correct = uniforms < special.expit(logits)
        candidate_correct = uniforms < special.expit(logits - 0.1 + 0.6 * errors)
        return baseline_correct, candidate_correct.astype(int) - baseline_correct

    successes, differences = zip(*(simulate_runs() for _ in range(1500)), strict=True)
    for trials, compute_interval in (
        (successes, design.compute_proportion_interval),
        (differences, design.compute_difference_interval),
    ):
        true_mean = np.mean(list(map(design.compute_mean, trials)))
        covered = [lower <= true_mean <= upper for lower, upper in map(compute_interval, trials)]
        assert 0.93 <= np.mean(covered) <= 0.97
    assert (design.compute_design_effect(successes[0]) > 3) == (split == "parallel")


@pytest.mark.parametrize(
    "arguments", [(0, 0, 0.5), (0, 4, 0.75), (33, 100, 0.5), (100, 100, 0.75), (6700, 13_600, 0.5)]
)
def test_binomial_cdf_matches_scipy(arguments):
    assert compute_binomial_cdf(*arguments) == pytest.approx(stats.binom.cdf(*arguments), rel=1e-9)
