"""The summary: one row per run, the verdicts, the ranking, and quality against cost."""

from collections.abc import Iterator, Mapping

from gpiqa_ort.analysis.paired import PairedStatistics
from gpiqa_ort.analysis.thresholds import Thresholds
from gpiqa_ort.report import rows
from gpiqa_ort.report.charts import Chart, Estimate, draw_scatter_chart
from gpiqa_ort.report.data import DeviceFigures, ReportData, RunEntry
from gpiqa_ort.report.latency_rows import NOISE_MARK, NOISE_NOTE, format_setting
from gpiqa_ort.report.notes import format_count_notes, format_run_notes
from gpiqa_ort.report.overview import NOT_COMPARED, format_decision
from gpiqa_ort.report.recommendation_text import format_ranking
from gpiqa_ort.report.sections.section import Section
from gpiqa_ort.report.tables import Row, Table
from gpiqa_ort.report.verdict_text import format_margin_threshold, format_verdict

_KL_LABEL = "KL, nats per token"
_DRIFT_LABEL = "drift, nats per byte"
# Summary column: the key of `rows.format_change_cells`.
_CHANGE_COLUMNS = {
    "change": "change",
    "KL": "KL",
    "top-1 %": "top-1 %",
    "ppl ratio": "ppl ratio",
    "replies differ": "replies differ",
    "drift": "nats/byte",
    "margin drift": "margin drift",
}


def build_summary_section(data: ReportData) -> Section | None:
    if not data.entries:
        return None
    # The columns of the first machine have no suffix.
    suffixes = {
        machine: f" [{number}]" if number > 1 else ""
        for number, machine in enumerate(data.list_measured_machines(), 1)
    }
    bits_per_byte = _collect_bits_per_byte(data.entries)
    table = Table.from_rows(
        "Summary",
        [
            {"run": entry.name, "verdict": format_decision(entry, data)}
            | _format_cells(entry, bits_per_byte.get(entry.name), suffixes)
            for entry in data.entries
        ],
        [
            *(note for entry in data.entries for note in _format_notes(entry, data.thresholds)),
            *_format_device_notes(data.entries, suffixes),
        ],
    )
    paragraphs = [*format_verdict_lines(data), *format_ranking_lines(data)]
    paragraphs.append(_define_columns(table.columns, data.thresholds))
    charts = list(_draw_trade_off_charts(data)) if len(data.entries) > 1 else []
    return Section("Summary", paragraphs, [table], charts)


def format_verdict_lines(data: ReportData) -> list[str]:
    """Return one line for each run after the baseline."""
    return [
        f"{entry.name}: {format_verdict(entry.comparison.headline, data.thresholds)}"
        if entry.comparison
        else f"{entry.name}: {NOT_COMPARED}: its items, format or metric are not the baseline's"
        for entry in data.entries[1:]
    ]


def format_ranking_lines(data: ReportData) -> list[str]:
    ranking = data.recommendation and data.recommendation.ranking
    return [format_ranking(ranking)] if ranking else []


def _define_columns(columns: list[str], thresholds: Thresholds) -> str:
    definitions = {
        "bits/weight": "Bits per weight includes the scales and zero points.",
        "accuracy": "Accuracy is in percent, with its 95% interval from low to high.",
        "bits/byte": "Bits per byte is the cost of predicting the text; lower is better.",
        "change": f"Change is in points of accuracy (margin ±{thresholds.margin:g}).",
        "KL": (
            "KL is how far the next-token probabilities moved, in nats per token (limit "
            f"{thresholds.max_kl:g}). Top-1 is how often the most likely token stays the same."
        ),
        "ppl ratio": "A perplexity ratio above 1 means that the text is predicted less well.",
        "drift": (
            "Drift is how far the log-probs moved, in nats per byte "
            f"(limit {thresholds.max_drift:g})."
        ),
        "margin drift": (
            "Margin drift is how far the margin between choices moved "
            f"(limit {format_margin_threshold(thresholds)})."
        ),
    }
    return " ".join(text for column, text in definitions.items() if column in columns)


def _format_notes(entry: RunEntry, thresholds: Thresholds) -> Iterator[str]:
    summary = entry.summary
    notes = format_run_notes(entry.run.warnings, summary.coverage.one_based_sources)
    if summary.headline:
        notes += format_count_notes(summary.headline.counts)
    if entry.model.modified_since_export:
        notes.append("the model was modified since export")
    yield from (f"{entry.name}: {note}" for note in notes)
    for collection in summary.collections[1:]:
        for note in format_count_notes(collection.counts):
            yield f"{entry.name} ({collection.label}): {note}"
    for name, comparison in list(entry.iter_comparisons())[1:]:
        yield f"{name}: {format_verdict(comparison, thresholds)}"


def _format_device_notes(entries: list[RunEntry], suffixes: Mapping[str, str]) -> Iterator[str]:
    for machine, suffix in suffixes.items():
        devices = [entry.devices[machine] for entry in entries if machine in entry.devices]
        settings = dict.fromkeys(format_setting(device.latency) for device in devices)
        peak_settings = dict.fromkeys(format_setting(device.peak_memory) for device in devices)
        yield (
            f"device figures{suffix}: stock ONNX Runtime at batch 1 on {machine}; speed with "
            f"{' or '.join(settings)}; peak memory with the largest setting, "
            f"{' or '.join(peak_settings)}"
        )
    if any(device.latency.is_noisy for entry in entries for device in entry.devices.values()):
        yield NOISE_NOTE


def _collect_bits_per_byte(entries: list[RunEntry]) -> dict[str, float]:
    """Return bits per byte by run name, for text and for comparisons across checkpoints."""
    values = {}
    for entry in entries:
        if entry.summary.text and not entry.summary.headline:
            values[entry.name] = entry.summary.text.bits_per_byte
        elif entry.comparison and not entry.comparison.is_same_checkpoint:
            change = entry.comparison.headline.overall
            if change.bits_per_byte is not None and change.baseline_bits_per_byte is not None:
                values[entries[0].name] = change.baseline_bits_per_byte
                values[entry.name] = change.bits_per_byte
    return values


def _format_cells(entry: RunEntry, bits_per_byte: float | None, suffixes: Mapping[str, str]) -> Row:
    model, headline = entry.model, entry.summary.headline
    change = rows.format_change_cells(entry.comparison.headline.overall) if entry.comparison else {}
    row = {
        "data": headline.label if headline else "text",
        "precision": model.precision,
        "bits": "/".join(map(str, model.bits)),
        "block": "/".join(map(str, model.block_sizes)),
        "bits/weight": f"{model.bits_per_weight:.2f}" if model.bits_per_weight else "",
        "MB": rows.format_megabytes(model.size_bytes),
        **(rows.format_accuracy_cells(headline) if headline else {}),
        "bits/byte": "" if bits_per_byte is None else f"{bits_per_byte:.3f}",
        **{column: change.get(key, "") for column, key in _CHANGE_COLUMNS.items()},
    }
    for machine, suffix in suffixes.items():
        cells = _format_device_cells(entry.devices.get(machine))
        row |= {column + suffix: cell for column, cell in cells.items()}
    return row


def _format_device_cells(device: DeviceFigures | None) -> Row:
    """Return every column even if `device` is None, so that their order is fixed."""
    return {
        "prompt": str(device.latency.prompt_tokens) if device else "",
        "first token ms": f"{device.latency.first_token_ms.p50:.0f}" if device else "",
        "decode tok/s": f"{device.latency.decode_tokens_per_second:.0f}" if device else "",
        "timing": NOISE_MARK if device and device.latency.is_noisy else "",
        "peak MB": rows.format_megabytes(device.peak_memory.peak_memory_bytes) if device else "",
    }


def _draw_trade_off_charts(data: ReportData) -> Iterator[Chart]:
    costs = {"size, MB": {entry.name: entry.model.size_bytes / 1e6 for entry in data.entries}}
    for machine in data.list_measured_machines():
        for entry in data.entries:
            if device := entry.devices.get(machine):
                label = f"ms per token after {format_setting(device.latency)}"
                values = costs.setdefault(f"{label}, on {machine}", {})
                values[entry.name] = device.latency.next_token_ms.p50
    qualities = _collect_qualities(data)
    panels = {
        (x_label, y_label): points
        for x_label, x_values in costs.items()
        for y_label, y_values in qualities.items()
        if (
            points := {
                name: (x, y_values[name]) for name, x in x_values.items() if name in y_values
            }
        )
    }
    if panels:
        limits = {_KL_LABEL: data.thresholds.max_kl, _DRIFT_LABEL: data.thresholds.max_drift}
        yield draw_scatter_chart("Quality against cost", panels, limits)


def _collect_qualities(data: ReportData) -> dict[str, dict[str, Estimate]]:
    """Return the values of the comparable runs, by axis label and then by run name."""
    baseline = data.entries[0]
    entries = [entry for entry in data.entries if entry.comparison or entry is baseline]
    changes: dict[str, PairedStatistics] = {
        entry.name: entry.comparison.headline.overall for entry in entries if entry.comparison
    }
    qualities: dict[str, dict[str, Estimate]] = {}
    for name, change in changes.items():
        if kl := change.kl:
            origin = change.baseline_kl
            baseline_kl = Estimate(origin.mean, origin.interval) if origin else Estimate(0)
            values = qualities.setdefault(_KL_LABEL, {baseline.name: baseline_kl})
            values[name] = Estimate(kl.mean, kl.interval)
        elif drift := change.drift:
            values = qualities.setdefault(_DRIFT_LABEL, {baseline.name: Estimate(0)})
            values[name] = Estimate(drift.nats_per_byte)
    for entry in entries:
        if headline := entry.summary.headline:
            accuracy = Estimate(headline.accuracy, headline.interval)
            qualities.setdefault("accuracy, %", {})[entry.name] = accuracy
    for name, value in _collect_bits_per_byte(entries).items():
        qualities.setdefault("bits per byte", {})[name] = Estimate(value)
    return qualities
