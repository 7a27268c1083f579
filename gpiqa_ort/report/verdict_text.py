"""The sentence that explains a verdict."""

from collections.abc import Sequence

from gpiqa_ort.analysis.comparison import CollectionComparison
from gpiqa_ort.analysis.paired import PairedStatistics
from gpiqa_ort.analysis.thresholds import Thresholds
from gpiqa_ort.analysis.verdict import Cause, Decision, Verdict
from gpiqa_ort.report.notes import format_language_names

# Each reason is a list of clauses. A clause that does not apply to the runs is left out.
_REASON_CLAUSES = {
    Cause.ACCURACY_CHANGED: ("accuracy", "divergence", "bits_per_byte", "responses"),
    Cause.LIMIT_EXCEEDED: ("divergence", "accuracy"),
    Cause.BASELINE_DEGRADED: ("direction", "divergence", "accuracy"),
    Cause.WITHIN_LIMITS: ("divergence", "accuracy"),
    Cause.LIMIT_UNSETTLED: ("divergence", "accuracy", "unsettled"),
    Cause.ACCURACY_CONTRADICTS: ("direction", "accuracy", "contradiction"),
    Cause.BITS_PER_BYTE_CHANGED: ("bits_per_byte", "accuracy"),
    Cause.UNPARSED_INCREASED: ("parsing", "accuracy", "responses"),
    Cause.RESPONSES_UNCHANGED: ("identical",),
    Cause.WITHIN_MARGIN: ("accuracy", "bits_per_byte", "responses"),
    Cause.INTERVAL_TOO_WIDE: ("accuracy", "divergence", "bits_per_byte", "responses"),
}
_FIXED_CLAUSES = {
    "direction": "it is closer to the original model than the baseline is",
    "unsettled": "an interval includes its limit",
    "contradiction": "the two findings disagree",
    "identical": "every reply is the same",
}


def format_margin_threshold(thresholds: Thresholds) -> str:
    return f"{100 * thresholds.max_margin_fraction:g}%"


def format_verdict(comparison: CollectionComparison, thresholds: Thresholds) -> str:
    return f"{comparison.verdict.decision.value}: {format_reason(comparison, thresholds)}"


def format_reason(comparison: CollectionComparison, thresholds: Thresholds) -> str:
    verdict = comparison.verdict
    if verdict.cause is Cause.LANGUAGE_DECIDED:
        code, *other_codes = verdict.languages
        cause = comparison.language_verdicts[code].cause
        clauses = _format_clauses(cause, comparison.languages[code], thresholds)
        clauses[0] = f"in {format_language_names([code])}, {clauses[0]}"
        if other_codes:
            clauses.append(f"likewise in {format_language_names(other_codes)}")
    else:
        clauses = _format_clauses(verdict.cause, comparison.overall, thresholds)
    if verdict.decision is Decision.INCONCLUSIVE:
        clauses.append(format_remedy(verdict))
    if comparison.overall.response_changes and verdict.decision is Decision.INCONCLUSIVE:
        clauses.append("completion runs are far more sensitive, so compare those too")
    return "; ".join(clauses)


def format_remedy(verdict: Verdict) -> str:
    """Say how many more items would settle an inconclusive `verdict`."""
    if (count := verdict.additional_item_count) is None:
        return "more items like these would not settle it"
    scope = _format_scope(verdict.languages)
    return f"about {count:,} more item{'s' * (count > 1)}{scope} would settle it"


def _format_scope(languages: Sequence[str]) -> str:
    if not languages:
        return ""
    return f" in {'each of ' * (len(languages) > 1)}{format_language_names(languages)}"


def _format_clauses(
    cause: Cause, statistics: PairedStatistics, thresholds: Thresholds
) -> list[str]:
    clauses = dict(_FIXED_CLAUSES)
    if change := statistics.accuracy_change:
        lower, upper = change.interval
        clauses["accuracy"] = (
            f"accuracy moved {change.difference:+.1f} points ({lower:+.1f} to {upper:+.1f})"
        )
    if statistics.drift:
        clauses["divergence"] = _format_divergence(statistics, thresholds)
    elif statistics.bits_per_byte is not None:
        clauses["bits_per_byte"] = (
            f"as a different checkpoint, it needs {statistics.bits_per_byte:.3f} bits per byte "
            f"against the baseline's {statistics.baseline_bits_per_byte:.3f}"
        )
    if changes := statistics.response_changes:
        clauses["responses"] = (
            f"{changes.changed_count:,} of {statistics.item_count:,} replies differ"
        )
        clauses["parsing"] = (
            f"{changes.newly_unparsed_count} replies lost their answer and "
            f"{changes.newly_parsed_count} gained one"
        )
    return [clauses[name] for name in _REASON_CLAUSES[cause] if name in clauses]


def _format_divergence(statistics: PairedStatistics, thresholds: Thresholds) -> str:
    drift = statistics.drift
    assert drift
    text = (
        f"log-probs drifted {drift.nats_per_byte:.4f} nats per byte "
        f"(limit {thresholds.max_drift:g})"
    )
    if drift.relative_margin_change is not None:
        text += (
            f" and margins {drift.relative_margin_change:.0%} "
            f"(limit {format_margin_threshold(thresholds)})"
        )
    if not (kl := statistics.kl):
        return text
    details = f"{kl.interval[0]:.4f} to {kl.interval[1]:.4f}; limit {thresholds.max_kl:g}"
    origin = ""
    if statistics.baseline_kl:
        origin = " from the reference"
        details += f"; the baseline's is {statistics.baseline_kl.mean:.4f}"
    return f"KL{origin} is {kl.mean:.4f} nats per token ({details}), {text}"
