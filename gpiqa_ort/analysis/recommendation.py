"""Selecting the run to ship: the smallest that is not worse and meets the requirements."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpiqa_ort.analysis.comparison import RunComparison
from gpiqa_ort.analysis.ranking import Ranking, rank_runs
from gpiqa_ort.analysis.thresholds import Requirements
from gpiqa_ort.analysis.verdict import Cause, Decision
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.evaluation.bench_file import BenchFile, LatencyMeasurement
from gpiqa_ort.model.directory import ModelSummary

_PREFERRED_PROMPT_LENGTH = 128
_MIN_WORSE_RATIO = 2.0  # the shortfall of a run that is worse in accuracy or bits per byte


class Shortfall(enum.Enum):
    """A reason why a run does not qualify."""

    QUALITY = enum.auto()
    DEGRADED = enum.auto()  # a candidate shows that the baseline is degraded; this run does not
    SIZE = enum.auto()
    PEAK_MEMORY = enum.auto()
    DECODE_RATE = enum.auto()
    NOT_BENCHMARKED = enum.auto()


@dataclass(frozen=True)
class Candidate:
    name: str  # unique among the candidates
    model: ModelSummary
    comparison: RunComparison | None  # None for the baseline


@dataclass(frozen=True)
class Assessment:
    candidate: Candidate
    peak_memory_bytes: float | None  # the largest of any setting on any machine
    decode_rate: float | None  # tokens per second, on the slowest machine
    shortfalls: dict[Shortfall, float]  # the factor by which each requirement is missed


@dataclass(frozen=True)
class Recommendation:
    selected: Assessment | None
    nearest: Assessment | None  # set only if no run qualifies
    assessments: list[Assessment]  # the baseline's first
    requirements: Requirements
    ranking: Ranking | None  # None for a single run


def select_measurement(bench: BenchFile) -> LatencyMeasurement:
    """Return the measurement nearest to a typical prompt length, with the most threads."""
    return min(
        bench.measurements,
        key=lambda row: (abs(row.prompt_tokens - _PREFERRED_PROMPT_LENGTH), -row.threads),
    )


def recommend_run(
    candidates: Sequence[Candidate], benches: Sequence[BenchFile], requirements: Requirements
) -> Recommendation:
    """`candidates` begins with the baseline. A bench file belongs to the runs of its weights."""
    assessments = [_assess_candidate(candidate, benches, requirements) for candidate in candidates]
    _disqualify_degraded_runs(assessments)
    if all(Shortfall.NOT_BENCHMARKED in assessment.shortfalls for assessment in assessments):
        raise GpiqaError(
            "--max-peak-memory and --min-decode-rate need bench files of these runs' models; write "
            "them with `gpiqa bench MODEL --out FILE` and give them after the runs"
        )
    samples = {
        candidate.name: candidate.comparison.headline.ranking_sample
        for candidate in candidates
        if candidate.comparison
    }
    ranking = rank_runs(candidates[0].name, samples) if samples else None
    selected = min(
        (assessment for assessment in assessments if not assessment.shortfalls),
        key=_get_selection_key,
        default=None,
    )
    nearest = None
    if selected is None:
        nearest = min(assessments, key=lambda assessment: math.prod(assessment.shortfalls.values()))
    return Recommendation(selected, nearest, assessments, requirements, ranking)


def _disqualify_degraded_runs(assessments: Sequence[Assessment]) -> None:
    """If a candidate shows that the baseline is beyond a limit, only better runs qualify.

    The recommendation is then the same whichever of the two runs is given first.
    """
    comparisons = (assessment.candidate.comparison for assessment in assessments)
    limit_ratios = [
        comparison.headline.limit_ratio
        for comparison in comparisons
        if comparison
        and comparison.decision is Decision.BETTER
        and Cause.BASELINE_DEGRADED in _get_causes(comparison)
    ]
    for assessment in assessments if limit_ratios else ():
        comparison = assessment.candidate.comparison
        if not comparison or comparison.decision not in {Decision.BETTER, Decision.WORSE}:
            assessment.shortfalls[Shortfall.DEGRADED] = max(*limit_ratios, _MIN_WORSE_RATIO)


def _get_causes(comparison: RunComparison) -> set[Cause]:
    """Return the headline's cause, and those of the languages that decided it."""
    verdict, language_verdicts = comparison.headline.verdict, comparison.headline.language_verdicts
    return {verdict.cause, *(language_verdicts[code].cause for code in verdict.languages)}


def _get_selection_key(assessment: Assessment) -> tuple[int, int]:
    """Order by size, and then by decision. The baseline counts as equivalent."""
    comparison = assessment.candidate.comparison
    decision = comparison.decision if comparison else Decision.EQUIVALENT
    return assessment.candidate.model.size_bytes, -list(Decision).index(decision)


def _assess_candidate(
    candidate: Candidate, benches: Sequence[BenchFile], requirements: Requirements
) -> Assessment:
    benches = [bench for bench in benches if bench.model.weights == candidate.model.weights]
    peak_memory_bytes = max(
        (row.peak_memory_bytes for bench in benches for row in bench.measurements), default=None
    )
    decode_rate = min(
        (select_measurement(bench).decode_tokens_per_second for bench in benches), default=None
    )
    shortfalls = {}
    if candidate.comparison and candidate.comparison.decision is Decision.WORSE:
        limit_ratio = candidate.comparison.deciding_collection.limit_ratio
        shortfalls[Shortfall.QUALITY] = limit_ratio if limit_ratio > 1 else _MIN_WORSE_RATIO
    for shortfall, value, maximum in (
        (Shortfall.SIZE, candidate.model.size_bytes, requirements.max_size_bytes),
        (Shortfall.PEAK_MEMORY, peak_memory_bytes, requirements.max_peak_memory_bytes),
        (Shortfall.DECODE_RATE, requirements.min_decode_rate, decode_rate),
    ):
        if value is not None and maximum is not None and value > maximum:
            shortfalls[shortfall] = value / maximum if maximum else math.inf
    if requirements.needs_bench and not benches:
        shortfalls[Shortfall.NOT_BENCHMARKED] = math.inf
    return Assessment(candidate, peak_memory_bytes, decode_rate, shortfalls)
