"""The first screen of the page, which is in plain words: what was tested, and what to ship."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpiqa_ort.analysis.grouping import CollectionLabel
from gpiqa_ort.analysis.recommendation import Recommendation
from gpiqa_ort.analysis.verdict import Decision
from gpiqa_ort.model.directory import ModelSummary
from gpiqa_ort.report.data import (
    MIN_LANGUAGE_ITEM_COUNT,
    ReportData,
    RunEntry,
    count_largest_language,
)
from gpiqa_ort.report.heat_map import (
    Cell,
    HeatMap,
    build_heat_maps,
    create_decision_cell,
)
from gpiqa_ort.report.latency_rows import NOISE_MARK
from gpiqa_ort.report.notes import format_chance_note
from gpiqa_ort.report.recommendation_text import format_explanation
from gpiqa_ort.report.rows import format_megabytes
from gpiqa_ort.report.tables import format_count

NOT_COMPARED = "not compared"
_COLLECTION_DESCRIPTIONS: dict[CollectionLabel, str] = {
    "Global PIQA": "from Global PIQA, a test of everyday common sense",
    "subset": "from Global PIQA, a test of everyday common sense (not the whole benchmark)",
    "custom": "from custom data",
    "sample": "from the built-in sample (model-written; not the benchmark)",
}


@dataclass(frozen=True)
class FileDescription:
    name: str
    lines: list[str]
    verdict: Cell


@dataclass(frozen=True)
class Overview:
    title: str
    date: str
    scope: str
    # The remaining fields are empty in a report of bench files only.
    headline: Cell | None = None
    explanation: list[str] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list)
    chance: list[str] = field(default_factory=list)
    files: list[FileDescription] = field(default_factory=list)
    machines: list[str] = field(default_factory=list)


def build_overview(data: ReportData) -> Overview:
    today = datetime.date.today()
    date = f"written on {today.day} {today:%B %Y}"
    if not (recommendation := data.recommendation):
        models = [bench.model for group in data.benches_by_machine.values() for bench in group]
        scope = (
            f"Speed and memory of {format_count(len({model.weights for model in models}), 'file')} "
            f"on {format_count(len(data.benches_by_machine), 'machine')}. Quality was not tested: "
            "add run directories to get a recommendation."
        )
        return Overview(_format_title(models), date, scope)
    return Overview(
        _format_title([entry.model for entry in data.entries]),
        date,
        _format_scope(data),
        _create_headline(recommendation),
        format_explanation(recommendation),
        list(build_heat_maps(data)),
        format_chance_findings(data),
        list(_describe_files(data)),
        _describe_machines(data.list_measured_machines()),
    )


def _create_headline(recommendation: Recommendation) -> Cell:
    assessment = recommendation.selected or recommendation.nearest
    assert assessment
    candidate = assessment.candidate
    description = _format_model(candidate.model)
    if not recommendation.selected:
        return Cell("No file qualifies", f"Nearest: {candidate.name} · {description}", "negative")
    is_unproven = len(recommendation.assessments) == 1 or (
        candidate.comparison and candidate.comparison.decision is Decision.INCONCLUSIVE
    )
    return Cell(f"Ship {candidate.name}", description, "uncertain" if is_unproven else "positive")


def format_decision(entry: RunEntry, data: ReportData) -> str:
    if entry is data.entries[0]:
        return "baseline" if len(data.entries) > 1 else ""
    return entry.comparison.decision.value if entry.comparison else NOT_COMPARED


def format_chance_findings(data: ReportData) -> list[str]:
    """Return where the baseline beats chance, and each run that is better or of another model."""
    findings = {}
    for entry in data.entries:
        comparison = entry.comparison
        if comparison and comparison.is_same_checkpoint and comparison.decision != Decision.BETTER:
            continue
        for index, summary in enumerate(entry.summary.collections):
            item_count = count_largest_language(summary)
            findings[f"{entry.name} ({summary.label})" if index else entry.name] = (
                format_chance_note(summary.languages_above_chance, summary.language_count)
                if item_count >= MIN_LANGUAGE_ITEM_COUNT
                else f"With at most {format_count(item_count, 'question')} per language, there "
                "are too few to tell in which languages the model beats chance."
            )
    return [f"{name}: {text}" if len(findings) > 1 else text for name, text in findings.items()]


def _format_title(models: list[ModelSummary]) -> str:
    """Name the checkpoints, or the baseline's file if no checkpoint is recorded."""
    sources = dict.fromkeys(model.source for model in models if model.source)
    return ", ".join(sources) or models[0].name


def _format_scope(data: ReportData) -> str:
    baseline = data.entries[0]
    file_count = 1 + sum(entry.comparison is not None for entry in data.entries)
    sentence = f"{format_count(file_count, 'model file')} tested on "
    sentence += ", and on ".join(_describe_collections(baseline)) + "."
    if baseline.run.manifest.settings.format == "prompted":
        sentence += " The model wrote out its answers."
    if incomparable_count := len(data.entries) - file_count:
        sentence += f" {incomparable_count} more had a different test and cannot be compared."
    return sentence


def _describe_collections(entry: RunEntry) -> Iterator[str]:
    for summary in entry.summary.collections:
        yield (
            f"{format_count(summary.counts.total, 'question')} in "
            f"{format_count(summary.language_count, 'language')} "
            f"{_COLLECTION_DESCRIPTIONS[summary.label]}"
        )
    if text := entry.summary.text:
        yield f"{format_count(text.item_count, 'passage')} of unlabelled text"


def _describe_files(data: ReportData) -> Iterator[FileDescription]:
    machines = data.list_measured_machines()
    for entry in data.entries:
        lines = [_format_model(entry.model)]
        for machine, figures in entry.devices.items():
            latency, peak_memory_bytes = figures.latency, figures.peak_memory.peak_memory_bytes
            prefix = f"machine {machines.index(machine) + 1}: " if len(machines) > 1 else ""
            noise = f" ({NOISE_MARK})" if latency.is_noisy else ""
            lines.append(
                f"{prefix}{latency.decode_tokens_per_second:,.0f} tokens/s{noise} after a "
                f"{latency.prompt_tokens}-token prompt · "
                f"memory up to {format_megabytes(peak_memory_bytes)} MB"
            )
        if count := entry.run.calibrated_item_count:
            lines.append(
                f"calibrated on {format_count(count, 'tested item')}, so results are optimistic"
            )
        if entry.comparison:
            verdict = create_decision_cell(entry.comparison.decision)
        else:
            verdict = Cell(format_decision(entry, data))
        yield FileDescription(entry.name, lines, verdict)


def _format_model(model: ModelSummary) -> str:
    return f"{format_megabytes(model.size_bytes)} MB · {model.format_precision()}"


def _describe_machines(machines: list[str]) -> list[str]:
    if len(machines) == 1:
        return [f"Speed and memory were measured on {machines[0]}."]
    return [f"Machine {number}: {machine}." for number, machine in enumerate(machines, 1)]
