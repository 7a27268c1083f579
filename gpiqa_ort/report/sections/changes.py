"""The section on the paired differences of each candidate from the baseline."""

from collections.abc import Iterator

from gpiqa_ort.report.charts import Chart, Estimate, draw_dot_chart, fits_dot_chart, label_languages
from gpiqa_ort.report.data import ReportData
from gpiqa_ort.report.rows import format_change_rows
from gpiqa_ort.report.sections.section import Section
from gpiqa_ort.report.tables import Table


def build_changes_section(data: ReportData) -> Section | None:
    comparisons = dict(pair for entry in data.entries for pair in entry.iter_comparisons())
    if not comparisons:
        return None
    overall_rows, region_rows, language_rows = [], [], []
    for name, comparison in comparisons.items():
        run_cell = {"run": name}
        overall_rows += format_change_rows(
            {name: comparison.overall}, "run", {name: comparison.verdict}
        )
        region_rows += [run_cell | row for row in format_change_rows(comparison.regions, "region")]
        language_rows += [
            run_cell | row
            for row in format_change_rows(
                comparison.languages, "language", comparison.language_verdicts
            )
        ]
    tables = [
        Table.from_rows("Change overall", overall_rows),
        Table.from_rows("Change by region", region_rows),
        Table.from_rows("Change by language", language_rows),
    ]
    paragraph = (
        f"Paired by item with {data.entries[0].name}. Holm's p and the verdict of each language "
        "allow for the number of languages. A language that is inside the KL limit can still be "
        "worse, by its drift, margin drift or accuracy."
    )
    if data.reference:
        paragraph += f" Divergence is measured from {data.reference.directory.name}."
    tables = [table for table in tables if table.rows]
    return Section("Changes", [paragraph], tables, list(_draw_divergence_charts(data)))


def _draw_divergence_charts(data: ReportData) -> Iterator[Chart]:
    """Draw KL for the runs that have sketches, and drift for the others."""
    # Every run has a series, possibly empty, so that it has the same colour in every chart.
    kl_series: dict[str, dict[str, Estimate]] = {entry.name: {} for entry in data.entries}
    drift_series: dict[str, dict[str, Estimate]] = {entry.name: {} for entry in data.entries}
    for entry in data.entries:
        for name, comparison in entry.iter_comparisons():
            for code, statistics in comparison.languages.items():
                if kl := statistics.kl:
                    kl_series.setdefault(name, {})[code] = Estimate(kl.mean, kl.interval)
                elif drift := statistics.drift:
                    drift_series.setdefault(name, {})[code] = Estimate(drift.nats_per_byte)
    for title, unit, series, limit in (
        ("KL by language", "nats per token", kl_series, data.thresholds.max_kl),
        ("Drift by language", "nats per byte", drift_series, data.thresholds.max_drift),
    ):
        if fits_dot_chart(series):
            x_label = f"{unit} (dashed: the limit)"
            yield draw_dot_chart(title, x_label, label_languages(series), limit, min_x=0)
