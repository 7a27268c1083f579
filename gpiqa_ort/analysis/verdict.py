"""Deciding whether a candidate is as good as its baseline. docs/scoring.md lists the rules."""

import bisect
import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gpiqa_ort.analysis.divergence import get_primary_measure
from gpiqa_ort.analysis.estimates import INTERVAL_TAIL, compute_normal_quantile
from gpiqa_ort.analysis.limits import LimitStatus, LimitTest
from gpiqa_ort.analysis.paired import AccuracyChange, Evidence
from gpiqa_ort.analysis.statistics import SIGNIFICANCE_LEVEL, compute_mcnemar_p
from gpiqa_ort.analysis.thresholds import Thresholds

# The one-sided probabilities of a false "worse". With the 2.5% of the overall accuracy interval,
# they add up to 5%. The last two are shared among the languages.
_OVERALL_SIGNIFICANCE = 0.01
_LANGUAGE_SIGNIFICANCE = 0.01
_LANGUAGE_ACCURACY_SIGNIFICANCE = 0.005
BITS_PER_BYTE_TOLERANCE = 0.01  # across checkpoints, as a fraction of the baseline's
# The sample sizes that are tried: 1 to 9,900,000, with two significant digits.
_ADDITIONAL_ITEM_COUNTS = sorted(
    {digits * 10**power for digits in range(1, 100) for power in range(6)}
)


class Decision(enum.Enum):
    """The values are the documented verdict strings, from the least favourable to the most."""

    WORSE = "worse"
    INCONCLUSIVE = "cannot tell"
    EQUIVALENT = "equivalent"
    BETTER = "better"


class Cause(enum.Enum):
    """The rule that produced a decision."""

    ACCURACY_CHANGED = enum.auto()
    LANGUAGE_DECIDED = enum.auto()  # the decision is that of `Verdict.languages`
    # Completion runs of one checkpoint:
    LIMIT_EXCEEDED = enum.auto()
    BASELINE_DEGRADED = enum.auto()
    WITHIN_LIMITS = enum.auto()
    LIMIT_UNSETTLED = enum.auto()
    ACCURACY_CONTRADICTS = enum.auto()  # an improvement whose accuracy is significantly lower
    # Completion runs of different checkpoints:
    BITS_PER_BYTE_CHANGED = enum.auto()
    # Prompted runs:
    UNPARSED_INCREASED = enum.auto()
    RESPONSES_UNCHANGED = enum.auto()
    # Wherever divergence does not decide:
    WITHIN_MARGIN = enum.auto()
    INTERVAL_TOO_WIDE = enum.auto()


@dataclass(frozen=True)
class Verdict:
    decision: Decision
    cause: Cause
    languages: tuple[str, ...] = ()  # those that decided an overall verdict
    # For "cannot tell": how many more items (of each of `languages`, if any) would settle it if
    # they behaved as the scored ones. None if no practical number would.
    additional_item_count: int | None = None


def decide_verdicts(
    languages: Mapping[str, Evidence], limit_test: LimitTest, thresholds: Thresholds
) -> tuple[Verdict, dict[str, Verdict]]:
    """Return the verdict for `limit_test.overall` and the verdict for each of `languages`."""
    language_verdicts = {
        code: _GroupRules(evidence, limit_test, thresholds, len(languages)).decide_verdict()
        for code, evidence in languages.items()
    }
    overall = limit_test.overall
    verdict = _GroupRules(overall, limit_test, thresholds, None).decide_verdict()

    def find_languages(decision: Decision) -> tuple[str, ...]:
        return tuple(code for code in languages if language_verdicts[code].decision is decision)

    # Each of two checkpoints is ahead in some language. Only the one behind overall is worse.
    loss = overall.likelihood_loss
    is_other_checkpoint_ahead = (
        loss is not None
        and not overall.divergences
        and (loss.mean < 0 or verdict.decision is Decision.BETTER)
    )
    if (worse := find_languages(Decision.WORSE)) and not is_other_checkpoint_ahead:
        cause = verdict.cause if verdict.decision is Decision.WORSE else Cause.LANGUAGE_DECIDED
        verdict = Verdict(Decision.WORSE, cause, worse)
    elif verdict.decision is Decision.EQUIVALENT:
        suspects = [
            code
            for code in find_languages(Decision.INCONCLUSIVE)
            if _is_suspect(languages[code], limit_test)
        ]
        if suspects and not limit_test.is_improvement:
            counts = [
                language_verdicts[code].additional_item_count or math.inf for code in suspects
            ]
            count = None if math.inf in counts else int(max(counts))
            verdict = Verdict(Decision.INCONCLUSIVE, Cause.LANGUAGE_DECIDED, (*suspects,), count)
        elif limit_test.is_improvement and (better := find_languages(Decision.BETTER)):
            verdict = Verdict(Decision.BETTER, Cause.LANGUAGE_DECIDED, better)
    return verdict, language_verdicts


def _is_suspect(evidence: Evidence, limit_test: LimitTest) -> bool:
    """Return whether a language looks worse, although not significantly."""
    if evidence.divergences:
        measure, estimate = get_primary_measure(evidence.divergences)
        if estimate.mean > limit_test.limits[measure]:
            return True
    return _has_suspect_accuracy(evidence.statistics.accuracy_change)


def _has_suspect_accuracy(change: AccuracyChange | None) -> bool:
    if change is None or change.holm_p is None:
        return False
    return change.difference < 0 and change.holm_p < SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class _GroupRules:
    """The rules for all items, or for one of `language_count` languages."""

    evidence: Evidence
    limit_test: LimitTest
    thresholds: Thresholds
    language_count: int | None

    @property
    def _significance(self) -> float:
        if self.language_count is None:
            return _OVERALL_SIGNIFICANCE
        return _LANGUAGE_SIGNIFICANCE / self.language_count

    @property
    def _is_accuracy_within_margin(self) -> bool:
        change = self.evidence.statistics.accuracy_change
        return change is None or max(map(abs, change.interval)) <= self.thresholds.margin

    def decide_verdict(self) -> Verdict:
        """Apply the first rule that matches."""
        accuracy_decision = self._decide_from_accuracy()
        if accuracy_decision is Decision.WORSE and not self.limit_test.is_improvement:
            return Verdict(Decision.WORSE, Cause.ACCURACY_CHANGED)
        if self.evidence.divergences:
            return self._decide_from_divergence(accuracy_decision)
        if accuracy_decision:
            return Verdict(accuracy_decision, Cause.ACCURACY_CHANGED)
        if self.evidence.likelihood_loss:
            return self._decide_from_likelihood()
        return self._decide_from_responses()

    def _decide_from_accuracy(self) -> Decision | None:
        change = self.evidence.statistics.accuracy_change
        if change is None or self._is_accuracy_within_margin:
            return None
        if change.holm_p is None:
            is_significant = change.interval[1] < 0 or change.interval[0] > 0
        else:
            is_significant = change.holm_p < 2 * _LANGUAGE_ACCURACY_SIGNIFICANCE
        if is_significant and change.difference < 0:
            return Decision.WORSE
        return Decision.BETTER if is_significant and self.evidence.candidate_beats_chance else None

    def _decide_from_divergence(self, accuracy_decision: Decision | None) -> Verdict:
        status = self._get_limit_status()
        if status is LimitStatus.EXCEEDED:
            return Verdict(Decision.WORSE, Cause.LIMIT_EXCEEDED)
        if accuracy_decision is Decision.WORSE:
            return Verdict(Decision.INCONCLUSIVE, Cause.ACCURACY_CONTRADICTS)
        if status is LimitStatus.UNCERTAIN:
            count = self._count_additional_items(
                lambda factor: self._get_limit_status(factor) is not LimitStatus.UNCERTAIN
            )
            return Verdict(Decision.INCONCLUSIVE, Cause.LIMIT_UNSETTLED, (), count)
        if status is LimitStatus.IMPROVED:
            return Verdict(Decision.BETTER, Cause.BASELINE_DEGRADED)
        if accuracy_decision is Decision.BETTER:
            return Verdict(Decision.BETTER, Cause.ACCURACY_CHANGED)
        is_suspect = _has_suspect_accuracy(self.evidence.statistics.accuracy_change)
        if is_suspect and not self._is_accuracy_within_margin:
            count = self._count_additional_items(self._would_accuracy_differ)
            return Verdict(Decision.INCONCLUSIVE, Cause.INTERVAL_TOO_WIDE, (), count)
        return Verdict(Decision.EQUIVALENT, Cause.WITHIN_LIMITS)

    def _get_limit_status(self, sample_factor: float = 1) -> LimitStatus:
        divergences, increases = (
            {name: estimate.scale_sample(sample_factor) for name, estimate in estimates.items()}
            for estimates in (self.evidence.divergences, self.evidence.increases)
        )
        evidence = replace(self.evidence, divergences=divergences, increases=increases)
        is_language = self.language_count is not None
        return self.limit_test.get_status(evidence, self._significance, is_language)

    def _decide_from_likelihood(self) -> Verdict:
        decision = self._compare_bits_per_byte()
        if decision in {Decision.WORSE, Decision.BETTER}:
            return Verdict(decision, Cause.BITS_PER_BYTE_CHANGED)
        if decision is Decision.EQUIVALENT and self._is_accuracy_within_margin:
            return Verdict(decision, Cause.WITHIN_MARGIN)

        def is_settled(factor: float) -> bool:
            decision = self._compare_bits_per_byte(factor)
            if decision is Decision.EQUIVALENT and self._would_accuracy_match(factor):
                return True
            is_changed = decision in {Decision.WORSE, Decision.BETTER}
            return is_changed or self._would_accuracy_differ(factor)

        count = self._count_additional_items(is_settled)
        return Verdict(Decision.INCONCLUSIVE, Cause.INTERVAL_TOO_WIDE, (), count)

    def _compare_bits_per_byte(self, sample_factor: float = 1) -> Decision:
        loss, bits = self.evidence.likelihood_loss, self.evidence.statistics.baseline_bits_per_byte
        assert loss and bits is not None
        loss = loss.scale_sample(sample_factor)
        tolerance = BITS_PER_BYTE_TOLERANCE * bits * math.log(2)
        if loss.mean > tolerance and loss.compute_lower_bound(self._significance) > 0:
            return Decision.WORSE
        if loss.mean < -tolerance and loss.compute_upper_bound(self._significance) < 0:
            return Decision.BETTER
        if -tolerance <= loss.compute_lower_bound() and loss.compute_upper_bound() <= tolerance:
            return Decision.EQUIVALENT
        return Decision.INCONCLUSIVE

    def _decide_from_responses(self) -> Verdict:
        changes = self.evidence.statistics.response_changes
        assert changes
        unparsed_count, parsed_count = changes.newly_unparsed_count, changes.newly_parsed_count
        max_p = SIGNIFICANCE_LEVEL if self.language_count is None else 2 * self._significance
        if (
            unparsed_count > parsed_count
            and compute_mcnemar_p(unparsed_count, parsed_count) < max_p
        ):
            return Verdict(Decision.WORSE, Cause.UNPARSED_INCREASED)
        if not changes.changed_count:
            return Verdict(Decision.EQUIVALENT, Cause.RESPONSES_UNCHANGED)
        # A model at chance has the same accuracy however much it is damaged.
        beats_chance = self.evidence.candidate_beats_chance
        if beats_chance and self._is_accuracy_within_margin:
            return Verdict(Decision.EQUIVALENT, Cause.WITHIN_MARGIN)
        count = None
        if not self._is_accuracy_within_margin:
            count = self._count_additional_items(
                lambda factor: (
                    self._would_accuracy_differ(factor) or self._would_accuracy_match(factor)
                )
            )
        return Verdict(Decision.INCONCLUSIVE, Cause.INTERVAL_TOO_WIDE, (), count)

    def _would_accuracy_match(self, sample_factor: float) -> bool:
        change = self.evidence.statistics.accuracy_change
        if change is None:
            return True
        half_width = _get_half_width(change) / math.sqrt(sample_factor)
        return abs(change.difference) + half_width <= self.thresholds.margin

    def _would_accuracy_differ(self, sample_factor: float) -> bool:
        change = self.evidence.statistics.accuracy_change
        if change is None:
            return False
        half_width = _get_half_width(change) / math.sqrt(sample_factor)
        if self.language_count:
            tail = _LANGUAGE_ACCURACY_SIGNIFICANCE / self.language_count
            half_width *= compute_normal_quantile(tail) / compute_normal_quantile(INTERVAL_TAIL)
        return abs(change.difference) > half_width

    def _count_additional_items(self, is_settled: Callable[[float], bool]) -> int | None:
        """Return the fewest more items for which `is_settled(sample size factor)` holds."""
        item_count = self.evidence.statistics.item_count
        counts = _ADDITIONAL_ITEM_COUNTS
        index = bisect.bisect_left(counts, True, key=lambda n: is_settled(1 + n / item_count))
        return counts[index] if index < len(counts) else None


def _get_half_width(change: AccuracyChange) -> float:
    return (change.interval[1] - change.interval[0]) / 2
