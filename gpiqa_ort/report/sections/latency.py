"""The section on the bench files, grouped by machine and provider."""

import itertools
from collections.abc import Iterator

from gpiqa_ort.common.paths import deduplicate_names
from gpiqa_ort.evaluation.bench_file import BenchFile, LatencyPercentiles
from gpiqa_ort.report.charts import Chart, Estimate, draw_dot_chart, fits_dot_chart, label_languages
from gpiqa_ort.report.data import ReportData
from gpiqa_ort.report.latency_rows import (
    format_language_latency_rows,
    format_latency_rows,
    format_noise_notes,
    format_setting,
)
from gpiqa_ort.report.sections.section import Section
from gpiqa_ort.report.tables import Table

_X_LABEL = "ms: the median, and the middle half of the samples"


def build_latency_section(data: ReportData) -> Section | None:
    if not data.benches_by_machine:
        return None
    latency_rows, language_rows = [], []
    charts: list[Chart] = []
    for machine, benches in data.benches_by_machine.items():
        names = deduplicate_names(bench.model.name for bench in benches)
        benches_by_name = dict(zip(names, benches, strict=True))
        for name, bench in benches_by_name.items():
            key_cells = {"machine": machine, "model": name}
            latency_rows += [key_cells | row for row in format_latency_rows(bench)]
            language_rows += [key_cells | row for row in format_language_latency_rows(bench)]
        charts += _draw_machine_charts(machine, benches_by_name)
    notes = format_noise_notes(*itertools.chain(*data.benches_by_machine.values()))
    tables = [
        Table.from_rows("Latency", latency_rows, notes),
        Table.from_rows("Latency by language", language_rows),
    ]
    paragraph = (
        "The unmodified graph on stock ONNX Runtime, at batch 1, as an application would run it. "
        "“First” is the time to the first token, after a prompt of the given number of tokens; "
        "“next” is the time to each later one. A percentile with too few samples is omitted."
    )
    return Section("Latency", [paragraph], [table for table in tables if table.rows], charts)


def _draw_machine_charts(machine: str, benches: dict[str, BenchFile]) -> Iterator[Chart]:
    first_token_series: dict[str, dict[str, Estimate]] = {name: {} for name in benches}
    next_token_series: dict[str, dict[str, Estimate]] = {name: {} for name in benches}
    for name, bench in benches.items():
        for measurement in bench.measurements:
            setting = format_setting(measurement)
            first_token_series[name][setting] = _to_estimate(measurement.first_token_ms)
            next_token_series[name][setting] = _to_estimate(measurement.next_token_ms)
    yield draw_dot_chart(f"Time to the first token: {machine}", _X_LABEL, first_token_series, 0, 0)
    yield draw_dot_chart(f"Time per later token: {machine}", _X_LABEL, next_token_series, 0, 0)
    item_series = {
        name: {latency.language: _to_estimate(latency.item_ms) for latency in bench.languages}
        for name, bench in benches.items()
    }
    if fits_dot_chart(item_series):
        yield draw_dot_chart(
            f"Time to read an item: {machine}", _X_LABEL, label_languages(item_series), 0, 0
        )


def _to_estimate(percentiles: LatencyPercentiles) -> Estimate:
    return Estimate(percentiles.p50, percentiles.quartiles)
