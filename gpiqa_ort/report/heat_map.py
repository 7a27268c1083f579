"""The heat map of the first screen: a row for each language and a column for each candidate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gpiqa_ort.analysis.comparison import CollectionComparison
from gpiqa_ort.analysis.paired import PairedStatistics
from gpiqa_ort.analysis.summary import CollectionSummary
from gpiqa_ort.analysis.thresholds import Thresholds
from gpiqa_ort.analysis.verdict import Decision, Verdict
from gpiqa_ort.common.iterables import group_by
from gpiqa_ort.report.data import MIN_LANGUAGE_ITEM_COUNT, ReportData
from gpiqa_ort.report.language_labels import create_language_labels
from gpiqa_ort.report.tables import format_count

Tone = Literal["neutral", "positive", "uncertain", "negative"]  # CSS classes

# The symbol carries the verdict where colour cannot.
_DECISION_STYLES: dict[Decision, tuple[str, Tone]] = {
    Decision.WORSE: ("✕", "negative"),
    Decision.INCONCLUSIVE: ("?", "uncertain"),
    Decision.EQUIVALENT: ("✓", "positive"),
    Decision.BETTER: ("↑", "positive"),
}
_SATURATION_RATIO = 8  # the multiple of a limit at which a cell is darkest
_MAX_HEADER_LENGTH = 10
_VISIBLE_ROW_COUNT = 9  # follows the max-height in page.css


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    tone: Tone = "neutral"
    level: float = 0  # colour intensity, from 0 to 1


@dataclass(frozen=True)
class HeatMap:
    title: str
    columns: list[Cell]
    rows: list[tuple[Cell, list[Cell]]]  # header and cells
    has_total: bool  # the first row is of all languages
    caption: str


def create_decision_cell(decision: Decision, detail: str = "", level: float = 0) -> Cell:
    symbol, tone = _DECISION_STYLES[decision]
    return Cell(f"{symbol} {decision.value}", detail, tone, level)


def build_heat_maps(data: ReportData) -> Iterator[HeatMap]:
    """Yield a heat map for each collection that has an accuracy or a comparison."""
    summaries: dict[str, CollectionSummary] = {
        summary.label: summary for summary in data.entries[0].summary.collections
    }
    comparisons = group_by(
        [
            (entry.name, collection)
            for entry in data.entries
            if entry.comparison
            for collection in entry.comparison.collections
        ],
        lambda pair: pair[1].label,
    )
    labels = dict.fromkeys([*summaries, *comparisons])
    for label in labels:
        title = "Results by language" + (f": {label}" if len(labels) > 1 else "")
        yield _build_heat_map(title, summaries.get(label), dict(comparisons.get(label, ())), data)


def _build_heat_map(
    title: str,
    summary: CollectionSummary | None,
    comparisons: dict[str, CollectionComparison],
    data: ReportData,
) -> HeatMap:
    """`summary` is the baseline's, and is None for unlabelled text."""
    if summary:
        item_counts = {code: group.counts.total for code, group in summary.languages.items()}
    else:
        groups = next(iter(comparisons.values())).languages
        item_counts = {code: group.item_count for code, group in groups.items()}
    has_total, codes = len(item_counts) > 1, list(item_counts)
    max_item_count = max(item_counts.values())
    if is_too_small := summary and has_total and max_item_count < MIN_LANGUAGE_ITEM_COUNT:
        verdicts = [comparison.verdict for comparison in comparisons.values()]
        codes = [code for code in codes if any(code in verdict.languages for verdict in verdicts)]
    codes.sort(key=lambda code: _rank_language(code, summary, comparisons, data.thresholds))
    language_labels = create_language_labels(codes)

    def build_row(code: str | None) -> tuple[Cell, list[Cell]]:
        item_count = sum(item_counts.values()) if code is None else item_counts[code]
        name = "All languages" if code is None else language_labels[code]
        cells = [_create_accuracy_cell(summary, code)] if summary else []
        cells += (
            _create_change_cell(comparison, code, data.thresholds)
            for comparison in comparisons.values()
        )
        return Cell(name, format_count(item_count, "question" if summary else "passage")), cells

    short_names = _shorten_names([data.entries[0].name, *comparisons])
    columns = [Cell("Language")]
    if summary:
        columns.append(Cell(short_names[0], "right answers"))
    columns += (Cell(name, f"against {short_names[0]}") for name in short_names[1:])
    sentences = []
    if is_too_small:
        sentences.append(
            f"No language has more than {format_count(max_item_count, 'question')}, which is too "
            f"few to report it separately{' unless it decided a verdict' if codes else ''}."
        )
    if len(codes) > _VISIBLE_ROW_COUNT:
        sentences.append(f"Worst first; scroll the table for all {len(codes)} languages.")
    elif len(codes) > 1:
        sentences.append("Worst first.")
    sentences += _describe_cells(comparisons, data)
    rows = list(map(build_row, [None, *codes] if has_total else codes))
    return HeatMap(title, columns, rows, has_total, " ".join(sentences))


def _shorten_names(names: list[str]) -> list[str]:
    """Remove the leading words that long `names` share, such as a sweep's checkpoint name."""
    prefix = names[0] if max(map(len, names)) > _MAX_HEADER_LENGTH else ""
    while prefix := prefix.rpartition("-")[0]:
        if all(name.startswith(f"{prefix}-") for name in names):
            return [name.removeprefix(f"{prefix}-") or name for name in names]
    return names


def _get_result(
    comparison: CollectionComparison, code: str | None
) -> tuple[PairedStatistics, Verdict]:
    """Return the result of the language `code`, or the overall result if it is None."""
    if code is None:
        return comparison.overall, comparison.verdict
    return comparison.languages[code], comparison.language_verdicts[code]


def _rank_language(
    code: str,
    summary: CollectionSummary | None,
    comparisons: dict[str, CollectionComparison],
    thresholds: Thresholds,
) -> tuple[list[int], float, float]:
    """Return a sort key that puts the worst language first: by verdicts, then by magnitude."""
    results = [_get_result(comparison, code) for comparison in comparisons.values()]
    decisions = list(Decision)  # from the least favourable
    ratios = [_compute_limit_ratio(statistics, thresholds) or 0 for statistics, _ in results]
    changes = [
        statistics.accuracy_change.difference
        for statistics, _ in results
        if statistics.accuracy_change
    ]
    return (
        sorted(decisions.index(verdict.decision) for _, verdict in results),
        -max(ratios, default=0),
        min(changes, default=summary.languages[code].accuracy if summary else 0),
    )


def _compute_limit_ratio(statistics: PairedStatistics, thresholds: Thresholds) -> float | None:
    """Return the largest ratio of a divergence to its limit, or None if none was measured."""
    pairs: list[tuple[float | None, float]] = []
    if statistics.kl:
        pairs.append((statistics.kl.mean, thresholds.max_kl))
    if drift := statistics.drift:
        pairs.append((drift.nats_per_byte, thresholds.max_drift))
        pairs.append((drift.relative_margin_change, thresholds.max_margin_fraction))
    return max(
        (value / limit for value, limit in pairs if value is not None and limit), default=None
    )


def _create_accuracy_cell(summary: CollectionSummary, code: str | None) -> Cell:
    if code is None:
        return Cell(f"{summary.accuracy:.0f}%", f"guessing: {summary.chance:.0f}%")
    statistics = summary.languages[code]
    text = f"{statistics.accuracy:.0f}%"
    if code in summary.languages_above_chance:
        return Cell(text, "beats guessing", "positive")
    is_too_small = statistics.counts.total < MIN_LANGUAGE_ITEM_COUNT
    return Cell(text, "too few to tell" if is_too_small else "could be guessing")


def _create_change_cell(
    comparison: CollectionComparison, code: str | None, thresholds: Thresholds
) -> Cell:
    statistics, verdict = _get_result(comparison, code)
    if verdict.languages and (language_count := len(comparison.languages)) > 1:
        # The mean over all languages may be inside the limits, so it would not explain the verdict.
        fraction = len(verdict.languages) / language_count
        detail = f"in {len(verdict.languages)} of {language_count}"
        return create_decision_cell(verdict.decision, detail, fraction / 2)
    if (ratio := _compute_limit_ratio(statistics, thresholds)) is not None:
        if verdict.decision is Decision.WORSE:
            level = min(1, math.log(max(ratio, 1), _SATURATION_RATIO))
        else:
            level = max(0, 1 - ratio)
        return create_decision_cell(verdict.decision, f"{ratio:,.1f}× limit", level)
    if change := statistics.accuracy_change:
        return create_decision_cell(verdict.decision, f"{change.difference:+.1f} points")
    return create_decision_cell(verdict.decision, f"{statistics.bits_per_byte:.3f} bits/byte")


def _describe_cells(
    comparisons: dict[str, CollectionComparison], data: ReportData
) -> Iterator[str]:
    if not comparisons:
        return
    overall = [comparison.overall for comparison in comparisons.values()]
    has_ratio = [_compute_limit_ratio(group, data.thresholds) is not None for group in overall]
    if any(has_ratio):
        origin = f" from those of {data.reference.directory.name}" if data.reference else ""
        yield (
            f"“× limit” is how far a file's predictions moved{origin}; 1× is the most "
            "that is allowed. This shows damage even where the right answers do not change."
        )
    if not all(has_ratio):
        yield (
            "“Points” is the change in the percentage of right answers."
            if overall[0].accuracy_change
            else "Fewer bits per byte means that the text is predicted better."
        )
