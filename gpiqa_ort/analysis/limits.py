"""Testing a group's divergence against the limits, and finding which run it counts against."""

import enum
import functools
import re
from dataclasses import dataclass

from gpiqa_ort.analysis.divergence import get_primary_measure
from gpiqa_ort.analysis.paired import Evidence
from gpiqa_ort.analysis.thresholds import DivergenceMeasure
from gpiqa_ort.model.directory import ModelSummary

# The largest divergence that quantization alone explains: at 8 bits and more, and below that.
_MAX_FINE_QUANTIZATION_ERROR = {"kl": 0.05, "drift": 0.03}
_MAX_COARSE_QUANTIZATION_ERROR = {"kl": 1.0, "drift": 0.25}
# A change of likelihood shows a direction if it is at least this fraction of the drift.
_MIN_DIRECTED_FRACTION = 0.25
# Quantization raises the likelihood of some languages by luck. A language of an otherwise improved
# candidate counts as damaged only if its loss exceeds both of these.
_MIN_LANGUAGE_LOSS_FRACTION = 0.5
_MIN_LANGUAGE_LOSS = 0.02  # nats per byte
_COARSE_BIT_COUNT = 4  # also for formats that quantize whole tensors of activations
_MIN_MEAN_BIT_DIFFERENCE = 0.2  # in bits per weight; zero points alone add about 0.13
_ROUNDING_TOLERANCE = 1e-12


class LimitStatus(enum.Enum):
    WITHIN = enum.auto()  # every mean, and the primary measure's 95% interval, is inside
    EXCEEDED = enum.auto()  # a measure is significantly over its limit, against the candidate
    IMPROVED = enum.auto()  # the divergence counts against the baseline
    UNCERTAIN = enum.auto()


@dataclass(frozen=True)
class LimitTest:
    """The tests for one collection of one pair of runs."""

    limits: dict[DivergenceMeasure, float]
    baseline: ModelSummary
    candidate: ModelSummary
    is_candidate_trained: bool
    overall: Evidence

    @functools.cached_property
    def is_improvement(self) -> bool:
        """Whether the candidate, over all items, is closer to the original model."""
        if increases := self.overall.increases:
            return get_primary_measure(increases)[1].compute_upper_bound() < 0
        return bool(self.overall.divergences) and self._favors_candidate(self.overall, None)

    def get_status(self, evidence: Evidence, significance: float, is_language: bool) -> LimitStatus:
        """`significance` bounds the probability of a false EXCEEDED, over all the measures."""
        tail = significance / len(evidence.divergences)
        exceeded = [
            measure
            for measure, estimate in evidence.divergences.items()
            if estimate.compute_lower_bound(tail) > self.limits[measure]
        ]
        # The secondary measures vary far more between items, so only their means must be inside.
        primary_measure, primary_estimate = get_primary_measure(evidence.divergences)
        upper_bounds = {name: estimate.mean for name, estimate in evidence.divergences.items()}
        upper_bounds[primary_measure] = primary_estimate.compute_upper_bound()
        unsettled = [name for name, bound in upper_bounds.items() if bound > self.limits[name]]
        if evidence.increases:
            return self._get_status_from_reference(evidence, tail, exceeded, unsettled)
        if not unsettled:
            return LimitStatus.WITHIN
        if self._favors_candidate(evidence, tail if is_language else None):
            return LimitStatus.IMPROVED
        return LimitStatus.EXCEEDED if exceeded else LimitStatus.UNCERTAIN

    def _get_status_from_reference(
        self,
        evidence: Evidence,
        tail: float,
        exceeded: list[DivergenceMeasure],
        unsettled: list[DivergenceMeasure],
    ) -> LimitStatus:
        increases, limits = evidence.increases, self.limits
        for measure in exceeded:
            allowance = limits[measure] if self.is_improvement else _ROUNDING_TOLERANCE
            if increases[measure].compute_lower_bound(tail) > allowance:
                return LimitStatus.EXCEEDED
        exceeded_by_baseline = {
            measure
            for measure, estimate in evidence.divergences.items()
            if estimate.mean - increases[measure].mean > limits[measure]
        }
        if exceeded_by_baseline and get_primary_measure(increases)[1].compute_upper_bound() < 0:
            return LimitStatus.IMPROVED
        if all(
            measure in exceeded_by_baseline
            and increases[measure].compute_upper_bound() <= limits[measure]
            for measure in unsettled
        ):
            return LimitStatus.WITHIN
        return LimitStatus.UNCERTAIN

    def _favors_candidate(self, evidence: Evidence, language_tail: float | None) -> bool:
        """Infer the direction without a reference. `language_tail` is None for all items."""
        loss, drift = evidence.likelihood_loss, evidence.divergences["drift"].mean
        assert loss
        measure, divergence = get_primary_measure(evidence.divergences)
        if language_tail is None:
            if loss.compute_lower_bound() > _MIN_DIRECTED_FRACTION * drift:
                return False
            distance = divergence.mean
        else:
            min_loss = max(_MIN_LANGUAGE_LOSS_FRACTION * drift, _MIN_LANGUAGE_LOSS)
            if loss.compute_lower_bound(language_tail) > min_loss:
                return False
            if self.is_improvement and self._has_likelihood_gain(self.overall):
                return True
            distance = divergence.compute_lower_bound(language_tail)
        baseline_bits, candidate_bits = map(_get_bit_count, (self.baseline, self.candidate))
        is_coarse = min(baseline_bits, candidate_bits) < 8
        errors = _MAX_COARSE_QUANTIZATION_ERROR if is_coarse else _MAX_FINE_QUANTIZATION_ERROR
        bit_increase = candidate_bits - baseline_bits or self._get_mean_bit_increase()
        wider = self.candidate if bit_increase > 0 else self.baseline
        if bit_increase and distance <= errors[measure] and not wider.modified_since_export:
            return wider is self.candidate
        return self._has_likelihood_gain(evidence)

    def _get_mean_bit_increase(self) -> float:
        """Return the change in bits per weight, or 0 if it does not order the two files.

        Within one precision, a better quantizer can outweigh it, which the likelihood then shows.
        """
        if not self.baseline.bits_per_weight or not self.candidate.bits_per_weight:
            return 0
        increase = self.candidate.bits_per_weight - self.baseline.bits_per_weight
        is_contradicted = increase * _get_likelihood_direction(self.overall) < 0
        return 0 if is_contradicted or abs(increase) < _MIN_MEAN_BIT_DIFFERENCE else increase

    def _has_likelihood_gain(self, evidence: Evidence) -> bool:
        # Destroying a model can raise its likelihoods, by making its predictions uniform.
        return self.is_candidate_trained and _get_likelihood_direction(evidence) > 0


def _get_likelihood_direction(evidence: Evidence) -> int:
    """Return 1 if the candidate's likelihood is clearly higher, -1 if clearly lower, or else 0."""
    loss, drift = evidence.likelihood_loss, evidence.divergences["drift"].mean
    assert loss
    if abs(loss.mean) <= _MIN_DIRECTED_FRACTION * drift:
        return 0
    return int(loss.compute_upper_bound() < 0) - int(loss.compute_lower_bound() > 0)


def _get_bit_count(model: ModelSummary) -> int:
    match = re.fullmatch(r"(?:fp|int)(\d{1,2})", model.precision)
    return int(match[1]) if match else _COARSE_BIT_COUNT
