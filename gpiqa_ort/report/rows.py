"""Formatting results as table rows, for both the terminal and the page."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from gpiqa_ort.analysis.grouping import CollectionLabel, Grouping
from gpiqa_ort.analysis.outcomes import OutcomeCounts
from gpiqa_ort.analysis.summary import (
    ROBUST_METRIC,
    AccuracyStatistics,
    CollectionSummary,
    TextSummary,
)
from gpiqa_ort.benchmark.languages import get_language_metadata
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.report.tables import Row

if TYPE_CHECKING:  # `run` does not need these modules
    from gpiqa_ort.analysis.paired import PairedStatistics
    from gpiqa_ort.analysis.verdict import Verdict

GROUP_COLUMNS: dict[Grouping, str] = {
    "regions": "region",
    "resource_levels": "resource level",
    "families": "family",
    "languages": "language",
}
COLLECTION_TITLES: dict[CollectionLabel, str] = {
    "Global PIQA": "Global PIQA",
    "subset": "subset (not the whole benchmark)",
    "custom": "custom items",
    "sample": "sample (model-written; not the benchmark)",
    "text": "unlabelled text",
}


def format_megabytes(byte_count: float) -> str:
    return f"{byte_count / 1e6:.0f}"


def format_accuracy_cells(statistics: AccuracyStatistics) -> Row:
    """Return the accuracy, its interval, and the counts that qualify it."""
    lower, upper = statistics.interval
    return {
        "accuracy": f"{statistics.accuracy:.1f}",
        "low": f"{lower:.1f}",
        "high": f"{upper:.1f}",
        "prompts cut": str(statistics.counts.truncated_prompts or ""),
        "repeats": str(statistics.counts.repeats or ""),
        "calibrated on": str(statistics.counts.calibrated or ""),
    }


def _format_response_cells(counts: OutcomeCounts) -> Row:
    return {
        "right": str(counts.correct),
        "wrong": str(counts.incorrect),
        "unparsed": str(counts.unparsed),
        "cut off": str(counts.truncated_responses),
    }


def format_accuracy_rows(summary: CollectionSummary, grouping: Grouping) -> list[Row]:
    rows = []
    for group, statistics in summary.get_groups(grouping).items():
        display_name = get_language_metadata(group).name if grouping == "languages" else group
        row = {
            GROUP_COLUMNS[grouping]: group,
            "name": "" if display_name == group else display_name,
            "items": str(statistics.counts.total),
            **format_accuracy_cells(statistics),
        }
        if statistics.letter_counts:
            row["careful"] = f"{statistics.metrics[ROBUST_METRIC]:.1f}"
            row |= _format_response_cells(statistics.counts)
            row |= {letter: str(count) for letter, count in statistics.letter_counts.items()}
        rows.append(row)
    return rows


def format_text_rows(summary: TextSummary) -> list[Row]:
    return [
        {
            "language": code,
            "items": str(statistics.item_count),
            "bytes": str(statistics.byte_count),
            "tokens": str(statistics.token_count),
            "bits/byte": f"{statistics.bits_per_byte:.3f}",
            "perplexity": f"{statistics.perplexity:.1f}" if statistics.perplexity else "",
        }
        for code, statistics in summary.languages.items()
    ]


def format_change_cells(statistics: "PairedStatistics") -> Row:
    """Return only the cells that apply to the format, the collection and the checkpoints."""
    cells = {}
    if statistics.kl:
        cells["KL"] = f"{statistics.kl.mean:.4f}"
    if statistics.baseline_kl:
        cells["baseline KL"] = f"{statistics.baseline_kl.mean:.4f}"
    if statistics.top1_agreement is not None:
        cells["top-1 %"] = f"{statistics.top1_agreement:.1f}"
    if statistics.perplexity_ratio is not None:
        cells["ppl ratio"] = f"{statistics.perplexity_ratio:#.4g}"
    if drift := statistics.drift:
        cells["nats/choice"] = f"{drift.nats_per_choice:.3f}"
        cells["nats/byte"] = f"{drift.nats_per_byte:.4f}"
        if drift.relative_margin_change is not None:
            cells["margin drift"] = f"{drift.relative_margin_change:.0%}"
    elif statistics.bits_per_byte is not None:
        cells["baseline bits/byte"] = f"{statistics.baseline_bits_per_byte:.3f}"
        cells["bits/byte"] = f"{statistics.bits_per_byte:.3f}"
    if responses := statistics.response_changes:
        cells["replies differ"] = str(responses.changed_count)
    if change := statistics.accuracy_change:
        lower, upper = change.interval
        cells |= {
            "change": f"{change.difference:+.1f}",
            "low": f"{lower:+.1f}",
            "high": f"{upper:+.1f}",
            "lost": str(change.loss_count),
            "gained": str(change.gain_count),
            "McNemar p": f"{change.mcnemar_p:.3g}",
        }
        if change.holm_p is not None:
            cells["Holm p"] = f"{change.holm_p:.3g}"
    return cells


def format_change_rows(
    groups: Mapping[str, "PairedStatistics"],
    group_column: str,
    verdicts: Mapping[str, "Verdict"] | None = None,
) -> list[Row]:
    return [
        {group_column: group, "verdict": verdicts[group].decision.value if verdicts else ""}
        | format_change_cells(statistics)
        for group, statistics in groups.items()
    ]


def format_published_rows(matches: Iterable[Json]) -> list[Row]:
    """Format `matches` as `serialize_published_match` returns them."""
    return [
        {
            "published model": match["model"],
            "metric": match["metric"],
            "shared varieties": str(match["varieties"]),
            "published": f"{match['published']:.1f}",
            "this run": f"{match['ours']:.1f}",
            "caveat": match["caveat"] or "",
        }
        for match in matches
    ]


def format_allocation_rows(allocation: Json) -> list[Row]:
    """Format the `allocation` of an export record: one row for each weight format."""
    total = sum(counts["parameter_count"] for counts in allocation.values())
    return [
        {
            "format": name,
            "matrices": str(counts["matrix_count"]),
            "weights": f"{counts['parameter_count']:,}",
            "share": f"{counts['parameter_count'] / total:.1%}",
        }
        for name, counts in allocation.items()
    ]
