"""Formatting a bench file as table rows, for both the terminal and the page."""

from gpiqa_ort.evaluation.bench_file import (
    MAX_RELATIVE_IQR,
    BenchFile,
    LatencyMeasurement,
    LatencyPercentiles,
)
from gpiqa_ort.report.rows import format_megabytes
from gpiqa_ort.report.tables import Row, format_count

NOISE_MARK = "noisy"
NOISE_NOTE = (
    f"{NOISE_MARK}: the middle half of the samples spans more than {MAX_RELATIVE_IQR:.0%} of "
    "their median; measure again on an idle machine"
)


def format_setting(measurement: LatencyMeasurement) -> str:
    threads = format_count(measurement.threads, "thread")
    return f"a {measurement.prompt_tokens}-token prompt on {threads}"


def format_latency_rows(bench: BenchFile) -> list[Row]:
    return [
        {
            "threads": str(measurement.threads),
            "prompt": str(measurement.prompt_tokens),
            "load s": f"{measurement.load_seconds:.2f}",
            "rounds": str(len(measurement.first_token_ms.samples)),
            **_format_percentile_cells("first", measurement.first_token_ms),
            **_format_percentile_cells("next", measurement.next_token_ms),
            "prefill tok/s": f"{measurement.prefill_tokens_per_second:.0f}",
            "decode tok/s": f"{measurement.decode_tokens_per_second:.1f}",
            "peak MB": format_megabytes(measurement.peak_memory_bytes),
            "timing": NOISE_MARK if measurement.is_noisy else "",
        }
        for measurement in bench.measurements
    ]


def format_language_latency_rows(bench: BenchFile) -> list[Row]:
    return [
        {
            "language": latency.language,
            "threads": str(latency.threads),
            "items": str(len(latency.item_ms.samples)),
            "tokens/item": f"{latency.tokens_per_item:.0f}",
            "tokens/byte": f"{latency.tokens_per_byte:.2f}",
            **_format_percentile_cells("item", latency.item_ms),
        }
        for latency in bench.languages
    ]


def format_noise_notes(*benches: BenchFile) -> list[str]:
    measurements = (measurement for bench in benches for measurement in bench.measurements)
    return [NOISE_NOTE] if any(measurement.is_noisy for measurement in measurements) else []


def _format_percentile_cells(column_prefix: str, percentiles: LatencyPercentiles) -> Row:
    """A percentile with too few samples has an empty cell, and `Table` omits an empty column."""
    cells = {f"{column_prefix} ms p50": f"{percentiles.p50:.1f}"}
    # Two samples are expected above each percentile at its `min_sample_count`.
    for name, value, min_sample_count in (
        ("p90", percentiles.p90, 20),
        ("p99", percentiles.p99, 200),
    ):
        is_supported = len(percentiles.samples) >= min_sample_count
        cells[f"{column_prefix} {name}"] = f"{value:.1f}" if is_supported else ""
    return cells
