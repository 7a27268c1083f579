"""The recommendation and the ranking, in sentences for a reader who knows no statistics."""

from collections.abc import Iterator

from gpiqa_ort.analysis.comparison import RunComparison
from gpiqa_ort.analysis.ranking import Ranking, RankingMeasure
from gpiqa_ort.analysis.recommendation import Assessment, Candidate, Recommendation, Shortfall
from gpiqa_ort.analysis.thresholds import Requirements
from gpiqa_ort.analysis.verdict import Cause, Decision
from gpiqa_ort.report.notes import format_language_names
from gpiqa_ort.report.rows import format_megabytes
from gpiqa_ort.report.verdict_text import format_remedy

_MEASURE_FORMATS: dict[RankingMeasure, tuple[str, str]] = {  # description, format of a value
    "kl": ("KL divergence, lowest first", ".4f"),
    "drift": ("log-prob drift, lowest first", ".4f"),
    "bits_per_byte": ("bits per byte, lowest first", ".3f"),
    "accuracy": ("accuracy, highest first", ".1f"),
}
_DEFECT_DESCRIPTIONS = {
    Cause.ACCURACY_CHANGED: "it answers fewer questions correctly",
    Cause.LIMIT_EXCEEDED: "its predictions differ by more than the limits allow",
    Cause.BITS_PER_BYTE_CHANGED: "it predicts text less well",
    Cause.UNPARSED_INCREASED: "more of its replies contain no answer",
}


def format_headline(recommendation: Recommendation) -> str:
    if selected := recommendation.selected:
        return f"Ship {_describe_candidate(selected.candidate)}."
    assert recommendation.nearest
    return (
        f"No run qualifies. The nearest is {_describe_candidate(recommendation.nearest.candidate)}."
    )


def format_explanation(recommendation: Recommendation) -> list[str]:
    """Return why the selected run was chosen, and why each other notable run was not."""
    selected, requirements = recommendation.selected, recommendation.requirements
    sentences = list(_explain_selection(selected, recommendation)) if selected else []
    for assessment in recommendation.assessments:
        candidate = assessment.candidate
        subject = f"{candidate.name} ({_format_size(candidate.model.size_bytes)})"
        if assessment.shortfalls:
            reasons = _describe_shortfalls(assessment, requirements)
            sentences.append(f"{subject} {', and '.join(reasons)}.")
        elif assessment is not selected and _get_decision(candidate) is Decision.BETTER:
            sentences.append(
                f"{subject} is better than the baseline, but no smaller; to require its quality, "
                "give it as the first run."
            )
    return sentences


def format_ranking(ranking: Ranking) -> str:
    description, value_format = _MEASURE_FORMATS[ranking.measure]
    entries = ranking.entries
    order = ", ".join(f"{entry.name} {entry.value:{value_format}}" for entry in entries)
    ties = [
        f"{entry.name} and {other.name}"
        for rank, entry in enumerate(entries, 1)
        for other in entries[rank:]
        if other.name not in entry.significantly_ahead_of
    ]
    if not ties:
        significance = "Every difference is significant."
    elif not any(entry.significantly_ahead_of for entry in entries):
        significance = "No difference is significant."
    else:
        significance = f"The differences are significant, except between {'; '.join(ties)}."
    return f"Ranked by {description}: {order}. {significance}"


def _format_size(byte_count: float) -> str:
    return f"{format_megabytes(byte_count) if byte_count >= 1e7 else f'{byte_count / 1e6:.2g}'} MB"


def _describe_candidate(candidate: Candidate) -> str:
    model = candidate.model
    details = (model.format_precision(), _format_size(model.size_bytes))
    return f"{candidate.name} ({'; '.join(text for text in details if text != candidate.name)})"


def _get_decision(candidate: Candidate) -> Decision | None:
    return candidate.comparison.decision if candidate.comparison else None


def _explain_selection(selected: Assessment, recommendation: Recommendation) -> Iterator[str]:
    baseline, candidate = recommendation.assessments[0].candidate, selected.candidate
    has_requirements = recommendation.requirements != Requirements()
    if len(recommendation.assessments) == 1:
        suffix = "; it meets the requirements" * has_requirements
        yield f"It is the only run, so its quality was not compared with another's{suffix}."
        return
    if (comparison := candidate.comparison) is None:
        yield "It is the baseline, and no smaller run qualifies."
        return
    is_baseline_degraded = Shortfall.DEGRADED in recommendation.assessments[0].shortfalls
    relation = "better" if is_baseline_degraded else "not worse"
    yield (
        f"It is the smallest run that is {relation} than the baseline, {baseline.name} "
        f"({_format_size(baseline.model.size_bytes)})"
        f"{', and that meets the requirements' * has_requirements}."
    )
    if is_baseline_degraded:
        return
    if comparison.decision is Decision.INCONCLUSIVE:
        remedy = format_remedy(comparison.deciding_collection.verdict)
        yield f"It is not shown to be equivalent either: {remedy}."
        return
    sentence = f"It is {comparison.decision.value}"
    if (agreement := comparison.headline.overall.top1_agreement) is not None:
        origin = "reference" if comparison.headline.has_reference else "baseline"
        sentence += (
            f", and predicts the same next token as the {origin} {agreement:.0f}% of the time"
        )
    yield f"{sentence}."


def _describe_shortfalls(assessment: Assessment, requirements: Requirements) -> Iterator[str]:
    shortfalls = assessment.shortfalls
    if Shortfall.SIZE in shortfalls:
        yield f"is over the size limit of {_format_size(requirements.max_size_bytes or 0)}"
    if Shortfall.PEAK_MEMORY in shortfalls:
        yield (
            f"needs {_format_size(assessment.peak_memory_bytes or 0)} of memory "
            f"(limit {_format_size(requirements.max_peak_memory_bytes or 0)})"
        )
    if Shortfall.DECODE_RATE in shortfalls:
        yield (
            f"decodes {assessment.decode_rate:.1f} tokens per second "
            f"(minimum {requirements.min_decode_rate:g})"
        )
    if Shortfall.NOT_BENCHMARKED in shortfalls:
        yield "has no bench file to show its memory and speed"
    if Shortfall.DEGRADED in shortfalls:
        yield "is further from the original model than the limits allow"
    if Shortfall.QUALITY in shortfalls and (comparison := assessment.candidate.comparison):
        yield _describe_defect(comparison)


def _describe_defect(comparison: RunComparison) -> str:
    collection = comparison.deciding_collection
    cause, languages = collection.verdict.cause, collection.verdict.languages
    scopes = [] if collection is comparison.headline else [f"on the {collection.label} items"]
    if cause is Cause.LANGUAGE_DECIDED:
        cause = collection.language_verdicts[languages[0]].cause
        scopes.append(f"in {format_language_names(languages)}")
    elif languages and len(collection.languages) > 1:
        is_every_language = len(languages) == len(collection.languages)
        names = "every language" if is_every_language else format_language_names(languages)
        scopes.append(f"overall and in {names}")
    return f"{' '.join(['is worse', *scopes])}: {_DEFECT_DESCRIPTIONS[cause]}"
