"""The analysis results that a report presents, computed once from its runs and bench files."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from gpiqa_ort.analysis.comparison import CollectionComparison, Comparator, RunComparison
from gpiqa_ort.analysis.pairing import IncomparableRunsError
from gpiqa_ort.analysis.recommendation import (
    Candidate,
    Recommendation,
    recommend_run,
    select_measurement,
)
from gpiqa_ort.analysis.summary import CollectionSummary, RunSummary, summarize_run
from gpiqa_ort.analysis.thresholds import Requirements, Thresholds
from gpiqa_ort.common.paths import deduplicate_names
from gpiqa_ort.evaluation.bench_file import BenchFile, LatencyMeasurement
from gpiqa_ort.evaluation.run_reader import Run
from gpiqa_ort.model.directory import ModelSummary

MIN_LANGUAGE_ITEM_COUNT = 10  # a language with fewer items is tabulated, but is not a finding


@dataclass(frozen=True)
class DeviceFigures:
    """The measurements of one model on one machine."""

    latency: LatencyMeasurement  # the one that the recommendation uses
    peak_memory: LatencyMeasurement  # at the setting that used the most memory


@dataclass(frozen=True)
class RunEntry:
    name: str  # unique within the report
    run: Run
    summary: RunSummary
    comparison: RunComparison | None  # None for the baseline and for an incomparable run
    devices: dict[str, DeviceFigures]  # by machine, from the bench files of the same weights

    @property
    def model(self) -> ModelSummary:
        return self.run.manifest.setup.model

    def iter_comparisons(self) -> Iterator[tuple[str, CollectionComparison]]:
        """Yield a display name and the comparison of each collection."""
        for index, collection in enumerate(self.comparison.collections if self.comparison else ()):
            yield f"{self.name} ({collection.label})" if index else self.name, collection


@dataclass(frozen=True)
class ReportData:
    entries: list[RunEntry]  # the first is the baseline
    benches_by_machine: dict[str, list[BenchFile]]
    thresholds: Thresholds
    reference: Run | None
    recommendation: Recommendation | None  # None if there are no runs

    def list_measured_machines(self) -> list[str]:
        """Return the machines on which the model of some run was benchmarked."""
        return [
            machine
            for machine in self.benches_by_machine
            if any(machine in entry.devices for entry in self.entries)
        ]


def count_largest_language(summary: CollectionSummary) -> int:
    """Return the item count of the language that has the most items."""
    return max(statistics.counts.total for statistics in summary.languages.values())


def build_report_data(
    runs: Sequence[Run],
    benches: Sequence[BenchFile],
    thresholds: Thresholds,
    requirements: Requirements,
    reference: Run | None,
) -> ReportData:
    benches_by_machine: dict[str, list[BenchFile]] = {}  # in input order
    for bench in benches:
        benches_by_machine.setdefault(f"{bench.machine}, {bench.provider}", []).append(bench)
    comparator = Comparator(runs[0], thresholds, reference) if len(runs) > 1 else None
    names = deduplicate_names(run.directory.name for run in runs)
    entries: list[RunEntry] = []
    for run, name in zip(runs, names, strict=True):
        comparison = None
        if entries and comparator:
            with contextlib.suppress(IncomparableRunsError):
                comparison = comparator.compare(run)
        devices = _select_device_figures(run.manifest.setup.model, benches_by_machine)
        entries.append(RunEntry(name, run, summarize_run(run), comparison, devices))
    candidates = [
        Candidate(entry.name, entry.model, entry.comparison)
        for entry in entries
        if entry.comparison or entry is entries[0]
    ]
    recommendation = recommend_run(candidates, benches, requirements) if candidates else None
    return ReportData(entries, benches_by_machine, thresholds, reference, recommendation)


def _select_device_figures(
    model: ModelSummary, benches_by_machine: dict[str, list[BenchFile]]
) -> dict[str, DeviceFigures]:
    figures = {}
    for machine, machine_benches in benches_by_machine.items():
        if benches := [bench for bench in machine_benches if bench.model.weights == model.weights]:
            figures[machine] = DeviceFigures(
                min(map(select_measurement, benches), key=attrgetter("decode_tokens_per_second")),
                max(
                    (measurement for bench in benches for measurement in bench.measurements),
                    key=attrgetter("peak_memory_bytes"),
                ),
            )
    return figures
