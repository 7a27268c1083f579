"""The accuracy and throughput of one run. Accuracies and intervals are in percent."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase

import msgspec
import numpy as np
from msgspec import field

from gpiqa_ort.analysis.chance import compute_chances, find_languages_above_chance
from gpiqa_ort.analysis.grouping import (
    CollectionLabel,
    Grouping,
    build_sampling_design,
    get_collection_label,
    group_by_collection,
    group_by_metadata,
    group_items,
)
from gpiqa_ort.analysis.outcomes import (
    Likelihoods,
    OutcomeCounts,
    OutcomeFlags,
    compute_choice_scores,
    to_perplexity,
)
from gpiqa_ort.analysis.statistics import Indices, to_percent
from gpiqa_ort.benchmark.items import Coverage
from gpiqa_ort.evaluation.records import Record, RunMetrics
from gpiqa_ort.evaluation.run_reader import Run
from gpiqa_ort.evaluation.settings import METRICS, Scoring

ROBUST_METRIC = "careful"  # the stored name of exact match under robust answer extraction


class AccuracyStatistics(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The macro average over the languages of a group of items."""

    accuracy: float
    interval: list[float]
    language_count: int = field(name="varieties")
    metrics: dict[str, float]
    counts: OutcomeCounts
    letter_counts: dict[str, int] | None = field(default=None, name="letters")  # prompted format


class LanguageGap(msgspec.Struct, frozen=True):
    """The accuracy difference between the best and the worst language."""

    best_language: str = field(name="best")
    worst_language: str = field(name="worst")
    points: float
    expected_points: float = field(name="by_chance")  # if all languages had the same accuracy


class CollectionSummary(AccuracyStatistics, frozen=True, kw_only=True):
    """The statistics of one collection. Collections are never averaged together."""

    label: CollectionLabel
    chance: float
    majority_baseline: float
    regions: dict[str, AccuracyStatistics]
    resource_levels: dict[str, AccuracyStatistics]
    families: dict[str, AccuracyStatistics]
    languages: dict[str, AccuracyStatistics]
    gap: LanguageGap
    languages_above_chance: list[str]  # significantly, allowing for the number of languages

    def get_groups(self, grouping: Grouping) -> dict[str, AccuracyStatistics]:
        groups: dict[str, AccuracyStatistics] = getattr(self, grouping)
        return groups


class TextStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """The likelihood of unlabelled text, as a macro average over its languages."""

    item_count: int = field(name="items")
    byte_count: int = field(name="bytes")
    token_count: int = field(name="tokens")
    bits_per_byte: float
    perplexity: float | None


class TextSummary(TextStatistics, frozen=True, kw_only=True):
    languages: dict[str, TextStatistics]


class ThroughputRates(msgspec.Struct, frozen=True):
    """A rate is None if its phase took no time."""

    items_per_second: float | None
    tokens_per_second: float | None
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None


class RunSummary(msgspec.Struct, frozen=True):
    coverage: Coverage  # of the run's own items: a shard is never complete
    collections: list[CollectionSummary]  # of labelled items
    text: TextSummary | None
    rates: ThroughputRates

    @property
    def headline(self) -> CollectionSummary | None:
        return self.collections[0] if self.collections else None


def summarize_run(run: Run) -> RunSummary:
    manifest = run.manifest
    coverage = manifest.coverage
    if manifest.shard and manifest.shard.of > 1:
        coverage = dataclasses.replace(coverage, complete=False, limited=True)
    records = {
        name: [run.records[index] for index in indices]
        for name, indices in group_by_collection(run.records).items()
    }
    text = _summarize_text(records.pop("text"), coverage) if "text" in records else None
    collections = [
        _summarize_collection(collection, manifest.settings, coverage)
        for collection in records.values()
    ]
    return RunSummary(coverage, collections, text, _compute_rates(run.timing))


def _summarize_text(records: Sequence[Record], coverage: Coverage) -> TextSummary:
    likelihoods, design = Likelihoods(records), build_sampling_design(records, coverage)

    def compute_statistics(indices: Indices) -> TextStatistics:
        group_design, token_counts = design.select_items(indices), likelihoods.token_counts
        nats_per_token = likelihoods.compute_nats_per_token(indices, group_design)
        return TextStatistics(
            item_count=len(indices),
            byte_count=int(likelihoods.byte_counts[indices].sum()),
            token_count=0 if token_counts is None else int(token_counts[indices].sum()),
            bits_per_byte=likelihoods.compute_bits_per_byte(indices, group_design),
            perplexity=None if nats_per_token is None else to_perplexity(nats_per_token),
        )

    groups = group_by_metadata(records, "languages")
    return TextSummary(
        **msgspec.structs.asdict(compute_statistics(np.arange(len(records)))),
        languages={code: compute_statistics(indices) for code, indices in groups.items()},
    )


def _summarize_collection(
    records: Sequence[Record], scoring: Scoring, coverage: Coverage
) -> CollectionSummary:
    labels = np.array([record.label for record in records])
    is_prompted = scoring.format == "prompted"
    if is_prompted:
        flags = OutcomeFlags(records, None)
        robust_correct = np.array([record.careful_prediction == record.label for record in records])
        correct_by_metric = {"exact_match": flags.correct, ROBUST_METRIC: robust_correct}
    else:
        scores = {metric: compute_choice_scores(records, metric) for metric in METRICS}
        flags = OutcomeFlags(records, scores[scoring.metric])
        correct_by_metric = {metric: scores[metric].argmax(1) == labels for metric in METRICS}
    design = build_sampling_design(records, coverage)

    def compute_statistics(indices: Indices) -> AccuracyStatistics:
        group_design = design.select_items(indices)
        correct = flags.correct[indices]
        return AccuracyStatistics(
            accuracy=to_percent(group_design.compute_mean(correct)),
            interval=list(map(to_percent, group_design.compute_proportion_interval(correct))),
            language_count=group_design.language_count,
            metrics={
                metric: to_percent(group_design.compute_mean(metric_correct[indices]))
                for metric, metric_correct in correct_by_metric.items()
            },
            counts=flags.count_outcomes(indices),
            letter_counts=(
                _count_letters([records[i] for i in indices.tolist()]) if is_prompted else None
            ),
        )

    def summarize_groups(grouping: Grouping) -> dict[str, AccuracyStatistics]:
        groups = group_by_metadata(records, grouping)
        return {name: compute_statistics(indices) for name, indices in groups.items()}

    overall, chances = compute_statistics(np.arange(len(records))), compute_chances(records)
    languages = summarize_groups("languages")
    best_language = max(languages, key=lambda code: languages[code].accuracy)
    worst_language = min(languages, key=lambda code: languages[code].accuracy)
    return CollectionSummary(
        **msgspec.structs.asdict(overall),
        label=get_collection_label(records[0].collection, coverage),
        chance=to_percent(design.compute_mean(chances)),
        majority_baseline=to_percent(
            max(design.compute_mean(labels == label) for label in set(labels.tolist()))
        ),
        regions=summarize_groups("regions"),
        resource_levels=summarize_groups("resource_levels"),
        families=summarize_groups("families"),
        languages=languages,
        gap=LanguageGap(
            best_language,
            worst_language,
            round(languages[best_language].accuracy - languages[worst_language].accuracy, 10),
            to_percent(design.estimate_null_range(overall.accuracy / 100)),
        ),
        languages_above_chance=find_languages_above_chance(
            flags.correct, chances, group_items(records, design, "languages")
        ),
    )


def _count_letters(records: Sequence[Record]) -> dict[str, int]:
    prediction_counts = Counter(record.prediction for record in records)
    choice_count = max(len(record.solutions) for record in records)
    return {ascii_uppercase[choice]: prediction_counts[choice] for choice in range(choice_count)}


def _compute_rates(timing: RunMetrics) -> ThroughputRates:
    def compute_rate(count: int, seconds: float) -> float | None:
        return count / seconds if seconds > 1e-9 else None

    return ThroughputRates(
        compute_rate(timing.items, timing.eval_seconds),
        compute_rate(timing.tokens, timing.eval_seconds),
        compute_rate(timing.prefill_tokens, timing.prefill_seconds),
        compute_rate(timing.decode_tokens, timing.decode_seconds),
    )
