"""A sample mean with its sampling error, and one-sided confidence bounds at any level."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

INTERVAL_TAIL = 0.025  # the probability on each side of a 95% interval
_ASSUMED_VARIATION = 0.9  # the coefficient of variation between items, where few are known
_MAX_EXPONENT = 200.0  # keeps math.exp finite


def compute_normal_quantile(tail_probability: float) -> float:
    return -NormalDist().inv_cdf(tail_probability)


def compute_t_quantile(tail_probability: float, degrees_of_freedom: float) -> float:
    """Invert Wallace's (1959) normal approximation to Student's t. It errs on the large side."""
    correction = (8 * degrees_of_freedom + 3) / (8 * degrees_of_freedom + 1)
    exponent = (compute_normal_quantile(tail_probability) * correction) ** 2 / degrees_of_freedom
    return math.sqrt(degrees_of_freedom * math.expm1(min(exponent, _MAX_EXPONENT)))


@dataclass(frozen=True)
class Estimate:
    """A mean over `cluster_count` independent clusters of items."""

    mean: float
    standard_error: float
    degrees_of_freedom: float
    skewness: float  # of the sampling distribution of the mean
    cluster_count: float

    def scale_sample(self, factor: float) -> "Estimate":
        """Return the estimate expected from `factor` times as many items of the same kind."""
        return replace(
            self,
            standard_error=self.standard_error / math.sqrt(factor),
            degrees_of_freedom=(self.degrees_of_freedom + 1) * factor - 1,
            skewness=self.skewness / math.sqrt(factor),
            cluster_count=self.cluster_count * factor,
        )

    def compute_lower_bound(self, tail_probability: float = INTERVAL_TAIL) -> float:
        return self.mean - self._compute_half_width(tail_probability)

    def compute_upper_bound(self, tail_probability: float = INTERVAL_TAIL) -> float:
        return self.mean + self._compute_half_width(tail_probability)

    def _compute_half_width(self, tail_probability: float) -> float:
        if self.degrees_of_freedom < 1:
            return math.inf
        return compute_t_quantile(tail_probability, self.degrees_of_freedom) * self.standard_error


class DivergenceEstimate(Estimate):
    """The mean of non-negative, right-skewed values. Its bounds are computed on the log scale."""

    def compute_lower_bound(self, tail_probability: float = INTERVAL_TAIL) -> float:
        return self.mean / math.exp(self._compute_log_half_width(tail_probability, 0))

    def compute_upper_bound(self, tail_probability: float = INTERVAL_TAIL) -> float:
        # A sample that misses the rare large values understates the mean and its error together.
        # The first Edgeworth term corrects that, with at least the skewness of a gamma variable.
        assumed_error = _ASSUMED_VARIATION / math.sqrt(self.cluster_count)
        skewness = max(self.skewness, 2 * self._relative_error, 2 * assumed_error)
        correction = skewness * (2 * compute_normal_quantile(tail_probability) ** 2 + 1) / 6
        return self.mean * math.exp(self._compute_log_half_width(tail_probability, correction))

    @property
    def _relative_error(self) -> float:
        return min(self.standard_error / self.mean, 1.0) if self.mean > 0 else 0.0

    def _compute_log_half_width(self, tail_probability: float, quantile_correction: float) -> float:
        # With very few clusters the t quantile is so large that no divergence would be
        # significant. The cap adds _ASSUMED_VARIATION to the observed variation instead.
        cap = compute_normal_quantile(tail_probability) * math.sqrt(
            self._relative_error**2 + _ASSUMED_VARIATION**2 / self.cluster_count
        )
        if self.degrees_of_freedom < 1:
            return cap
        quantile = compute_t_quantile(tail_probability, self.degrees_of_freedom)
        return (
            min(quantile * self._relative_error, cap) + quantile_correction * self._relative_error
        )
