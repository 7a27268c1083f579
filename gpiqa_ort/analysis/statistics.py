"""Confidence intervals and tests for a macro average over languages. See docs/scoring.md.

Every language has the same weight. The repeats and translations of one item form a cluster, whose
correlated outcomes reduce the effective sample size.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpiqa_ort.analysis.estimates import DivergenceEstimate, Estimate

Interval = tuple[float, float]
Indices = NDArray[np.intp]
Values = NDArray[np.float64]  # one for each item
GroupKeys = Sequence[Hashable] | Indices
CONFIDENCE = 0.95
SIGNIFICANCE_LEVEL = 1 - CONFIDENCE
_Z_SCORE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_SIMULATION_COUNT = 1000


def to_percent(proportion: float) -> float:
    """Scale by 100, removing float noise (0.67 gives 67.0) and the sign of -0.0."""
    return round(100 * proportion, 10) + 0.0


def _factorize_keys(keys: GroupKeys) -> Indices:
    """Map `keys` to consecutive integer ids from 0."""
    if isinstance(keys, np.ndarray):
        return np.unique(keys, return_inverse=True)[1]
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys])


class SamplingDesign:
    """The language (stratum) and the cluster of each item. Every `values` has one per item."""

    def __init__(self, languages: GroupKeys, clusters: GroupKeys) -> None:
        self._language_ids = _factorize_keys(languages)
        self._cluster_ids = _factorize_keys(clusters)
        self._language_sizes = np.bincount(self._language_ids)
        self.language_count = len(self._language_sizes)
        self._weights = 1 / (self.language_count * self._language_sizes[self._language_ids])

    def select_items(self, indices: Indices) -> "SamplingDesign":
        return SamplingDesign(self._language_ids[indices], self._cluster_ids[indices])

    def _compute_language_means(self, values: ArrayLike) -> NDArray[np.floating]:
        return np.bincount(self._language_ids, np.asarray(values, float)) / self._language_sizes

    def compute_mean(self, values: ArrayLike) -> float:
        return float(np.mean(self._compute_language_means(values)))

    def compute_ratio(self, numerators: ArrayLike, denominators: ArrayLike) -> float:
        """Return the macro average of each language's sum of `numerators` over `denominators`."""
        means = map(self._compute_language_means, (numerators, denominators))
        return float(np.mean(np.divide(*means)))

    @functools.cached_property
    def _language_cluster_counts(self) -> Indices:
        pair_ids = self._cluster_ids * self.language_count + self._language_ids
        pairs, _ = np.unique(pair_ids, return_counts=True)  # the plain form imports numpy.ma
        return np.bincount(pairs % self.language_count)

    def estimate_ratio(self, numerators: Values, denominators: Values | None = None) -> Estimate:
        """Return `compute_ratio` with its cluster-robust error. `denominators` default to 1."""
        if denominators is None:
            denominators = np.ones(len(numerators))
        language_ids, cluster_counts = self._language_ids, self._language_cluster_counts
        totals = np.bincount(language_ids, denominators)
        ratios = np.bincount(language_ids, numerators) / totals
        mean = float(ratios.mean())
        # A language with one cluster has no variance of its own, so it is centred on `mean`.
        centers = np.where(cluster_counts > 1, ratios, mean)
        language_degrees = np.maximum(cluster_counts - 1, 1)
        scales = np.sqrt(cluster_counts / language_degrees) / (totals * self.language_count)
        residuals = (numerators - centers[language_ids] * denominators) * scales[language_ids]
        cluster_residuals = np.bincount(self._cluster_ids, residuals)
        cluster_count = len(cluster_residuals)
        standard_error = float(np.linalg.norm(cluster_residuals))
        if standard_error <= 1e-12 * abs(mean):
            return Estimate(mean, 0.0, cluster_count - 1, 0.0, cluster_count)
        variances = np.bincount(language_ids, np.square(residuals / standard_error))
        variance_shares = variances / variances.sum()
        satterthwaite_degrees = 1 / float((np.square(variance_shares) / language_degrees).sum())
        return Estimate(
            mean,
            standard_error,
            min(max(satterthwaite_degrees, 1), cluster_count - 1),
            float(((cluster_residuals / standard_error) ** 3).sum()),
            cluster_count,
        )

    def estimate_divergence(
        self, numerators: Values, denominators: Values | None = None
    ) -> DivergenceEstimate:
        return DivergenceEstimate(**vars(self.estimate_ratio(numerators, denominators)))

    def compute_design_effect(self, values: ArrayLike) -> float:
        """Return the factor, at least 1, by which clustering inflates the variance of the mean."""
        if self._cluster_ids.max() + 1 == len(self._cluster_ids):
            return 1.0
        item_means = self._compute_language_means(values)[self._language_ids]
        residuals = self._weights * (np.asarray(values, float) - item_means)
        if np.square(residuals).sum() < 1e-24:
            residuals = self._weights  # zero variance: assume perfect correlation in a cluster
        independent_variance = float(np.square(residuals).sum())
        clustered_variance = float(np.square(np.bincount(self._cluster_ids, residuals)).sum())
        return max(1.0, clustered_variance / independent_variance)

    def compute_effective_size(self, values: ArrayLike) -> float:
        return 1 / float(np.square(self._weights).sum()) / self.compute_design_effect(values)

    def compute_proportion_interval(self, successes: ArrayLike) -> Interval:
        return _compute_wilson_interval(
            self.compute_mean(successes), self.compute_effective_size(successes)
        )

    def compute_difference_interval(self, differences: ArrayLike) -> Interval:
        """Return Bonett and Price's adjusted Wald interval for `differences` of -1, 0 or 1."""
        differences = np.asarray(differences)
        size = self.compute_effective_size(differences)
        gain_rate, loss_rate = (
            (self.compute_mean(differences == sign) * size + 1) / (size + 2) for sign in (1, -1)
        )
        center = gain_rate - loss_rate
        half_width = _Z_SCORE * math.sqrt((gain_rate + loss_rate - center**2) / (size + 2))
        return max(center - half_width, -1.0), min(center + half_width, 1.0)

    def estimate_null_range(self, proportion: float) -> float:
        """Return the expected range of the language means if all have the same `proportion`."""
        if self.language_count == 1:
            return 0.0
        return _simulate_mean_range(tuple(self._language_sizes.tolist()), proportion)


@functools.cache
def _simulate_mean_range(sizes: tuple[int, ...], proportion: float) -> float:
    counts = np.random.default_rng(0).binomial(sizes, proportion, (_SIMULATION_COUNT, len(sizes)))
    return float(np.ptp(counts / sizes, axis=1).mean())


def _compute_wilson_interval(proportion: float, sample_size: float) -> Interval:
    shrinkage = _Z_SCORE**2 / sample_size
    half_width = math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    lower, upper = (
        (proportion + shrinkage / 2 + sign * half_width) / (1 + shrinkage) for sign in (-1, 1)
    )
    return max(0.0, min(lower, proportion)), min(1.0, max(upper, proportion))


def compute_binomial_cdf(success_count: int, trial_count: int, probability: float) -> float:
    """Return the probability of at most `success_count` successes."""
    counts = np.arange(success_count + 1)
    log_binomials = np.zeros(len(counts))
    log_binomials[1:] = np.log((trial_count - counts[:-1]) / counts[1:]).cumsum()
    log_powers = counts * math.log(probability) + (trial_count - counts) * math.log1p(-probability)
    return float(np.exp(log_binomials + log_powers).sum())


def compute_mcnemar_p(loss_count: int, gain_count: int) -> float:
    """Return the exact two-sided p-value for the two counts of discordant pairs."""
    total = loss_count + gain_count
    return min(1.0, 2 * compute_binomial_cdf(min(loss_count, gain_count), total, 0.5))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(1.0, float(p_value)) for p_value in adjusted]
