"""Terminal output. Each view turns the JSON result of one command into lines and tables.

The modules that only `compare` and `bench` need are imported on use, to keep `run` quick to start.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator

import msgspec

from gpiqa_ort.analysis.outcomes import OutcomeCounts
from gpiqa_ort.analysis.summary import CollectionSummary, TextSummary
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.model.directory import ModelSummary
from gpiqa_ort.report import rows
from gpiqa_ort.report.notes import format_chance_note, format_count_notes, format_run_notes
from gpiqa_ort.report.tables import Row, Table, escape_unprintable, render_text

View = Iterator[str | Table]
_MAX_DIFFERENCE_LENGTH = 40  # longer pairs of values, such as digests, are shown by name only
_PARAGRAPH_WIDTH = 100
_CACHE_KEY_PREFIX_LENGTH = 8
_JSON_ONLY_COLUMNS = {"nats/choice", "McNemar p"}  # left out, so that a row fits a terminal
_COLUMN_LEGEND = {
    "KL": "how far the next-token probabilities moved, in nats per token (0: identical)",
    "top-1 %": "how often the most likely next token is the same",
    "ppl ratio": "the ratio of perplexities (over 1: the candidate predicts the text less well)",
    "nats/byte": "how far the log-probs of the solutions moved (drift)",
    "margin drift": "how far the correct choice's lead moved",
    "bits/byte": "how well the text is predicted, whatever the tokenizer (lower is better)",
    "change": "in points of accuracy, with its 95% interval from low to high",
}
_RATE_UNITS = {
    "items_per_second": "items/s",
    "tokens_per_second": "tokens/s",
    "prefill_tokens_per_second": "prefill tokens/s",
    "decode_tokens_per_second": "decode tokens/s",
}


def render_view(view: Iterable[str | Table]) -> str:
    blocks = (
        f"\n{render_text(block)}" if isinstance(block, Table) else escape_unprintable(block)
        for block in view
    )
    return "\n".join(blocks).strip("\n")


def _format_model(run: Json) -> str:
    return str(msgspec.convert(run["model"], ModelSummary))


def build_run_view(results: Json) -> View:
    shard = f", shard {results['shard']}" if results["shard"] else ""
    yield f"{_format_model(results)}, {results['format']} format{shard}"
    if generation := results["generation"]:
        settings = generation | {"template_date": results["template_date"]}
        yield ", ".join(
            f"{name} {value}"
            for name, value in settings.items()
            if value is not False and value != {}
        )
    yield from format_run_notes(results["warnings"], results["one_based_sources"])
    for collection in (results, *results["reported_apart"]):
        if collection["label"] == "text":
            yield from _build_text_view(msgspec.convert(collection, TextSummary))
        else:
            summary = msgspec.convert(collection, CollectionSummary)
            yield from _build_summary_view(summary, results["metric"])
    if matches := results["published"]["matching"]:
        yield Table.from_rows("Published", rows.format_published_rows(matches))
    yield ""
    for command in results["published"]["commands"]:
        yield f"The authors publish a figure for this model; to match it: {command}"
    yield from _build_throughput_view(results)
    yield f"signature: {results['signature']}"
    yield f"folder: {results['folder']}"


def _build_text_view(summary: TextSummary) -> View:
    yield ""
    yield (
        f"{rows.COLLECTION_TITLES['text']}: items {summary.item_count:,}, "
        f"{summary.bits_per_byte:.3f} bits per byte (lower is better)"
    )
    yield Table.from_rows("text", rows.format_text_rows(summary))


def _build_summary_view(summary: CollectionSummary, metric: str) -> View:
    lower, upper = summary.interval
    counts, gap = summary.counts, summary.gap
    title = rows.COLLECTION_TITLES[summary.label]
    yield ""
    yield f"{title}: items {counts.total:,}, varieties {summary.language_count}"
    baselines = f"chance {summary.chance:.1f}"
    if summary.label == "custom":
        baselines += f"; majority label {summary.majority_baseline:.1f}"
    yield (
        f"accuracy: {summary.accuracy:.1f}% {metric} "
        f"(95% interval {lower:.1f} to {upper:.1f}; {baselines})"
    )
    yield format_chance_note(summary.languages_above_chance, summary.language_count)
    yield "other readings: " + ", ".join(
        f"{name} {value:.1f}" for name, value in summary.metrics.items() if name != metric
    )
    if summary.letter_counts:
        letters = ", ".join(f"{letter} {count}" for letter, count in summary.letter_counts.items())
        yield (
            f"replies: {counts.correct} right, {counts.incorrect} wrong, {counts.unparsed} "
            f"unparsed; {counts.truncated_responses} cut off; letters chosen: {letters}"
        )
        counts = msgspec.structs.replace(counts, unparsed=0, truncated_responses=0)  # shown above
    yield from format_count_notes(counts)
    if summary.language_count > 1:
        yield (
            f"gap: {gap.points:.1f} points from {gap.best_language} to {gap.worst_language} "
            f"(noise alone would give {gap.expected_points:.1f})"
        )
    for grouping in ("languages", "regions", "resource_levels"):
        if accuracy_rows := rows.format_accuracy_rows(summary, grouping):
            yield Table.from_rows(grouping, accuracy_rows)


def _build_throughput_view(results: Json) -> View:
    timing, engine, provider = results["timing"], results["engine"], results["provider"]
    if results["instruction_set"]:
        engine += f" ({results['instruction_set']})"
    if not provider.startswith("CPU"):
        provider += f" ({results['share_of_nodes_on_cpu']:.0%} of nodes left on the CPU)"
    yield f"engine: {engine}, provider: {provider}, threads: {results['threads']}"
    yield "speed: " + ", ".join(
        f"{rate:,.{1 if rate < 1000 else 0}f} {unit}"
        for key, unit in _RATE_UNITS.items()
        if (rate := timing[key])
    )
    starts = f" over {timing['starts']} starts" if timing["starts"] > 1 else ""
    yield (
        f"time: {timing['load_seconds']:.1f} s to load and {timing['eval_seconds']:.1f} s to "
        f"evaluate{starts}; peak memory: {rows.format_megabytes(timing['peak_memory_bytes'])} MB"
    )


def _build_header_view(role: str, run: Json) -> View:
    yield f"{role}: {run['run']}, {_format_model(run)}"
    yield from format_run_notes(run["warnings"], run["one_based_sources"])


def _build_recommendation_view(recommendation: Json, findings: Iterable[str]) -> View:
    for paragraph in (recommendation["reason"], *findings):
        for sentence in re.split(r"(?<=\.) ", escape_unprintable(paragraph)):
            yield from textwrap.wrap(
                sentence, _PARAGRAPH_WIDTH, break_long_words=False, break_on_hyphens=False
            )
        yield ""


def _format_chance_notes(result: Json) -> Iterator[str]:
    """Describe the highest-ranked run, because a damaged one understates the model."""
    comparisons, best_run = result["comparisons"], result["ranking"]["runs"][0]["run"]
    languages = next(
        (row["languages_above_chance"] for row in comparisons if row["run"] == best_run),
        comparisons[0]["baseline_languages_above_chance"],
    )
    if languages is not None:
        is_one_model = all(comparison["same_checkpoint"] for comparison in comparisons)
        subject = "The model" if is_one_model else "The highest-ranked run"
        yield format_chance_note(languages, len(comparisons[0]["languages"]), subject)


def build_comparison_view(result: Json) -> View:
    findings = [result["ranking"]["summary"], *_format_chance_notes(result)]
    yield from _build_recommendation_view(result["recommendation"], findings)
    if result["reference"]:
        yield from _build_header_view("reference", result["reference"])
    yield from _build_header_view("baseline", result["baseline"])
    columns: set[str] = set()
    for comparison in result["comparisons"]:
        yield ""
        yield from _build_header_view("candidate", comparison)
        differences = (
            f"{name} ({old} to {new})" if len(f"{old}{new}") < _MAX_DIFFERENCE_LENGTH else name
            for name, (old, new) in comparison["differences"].items()
        )
        yield f"differs in: {', '.join(differences) or 'nothing that is signed'}"
        for collection in (comparison, *comparison["reported_apart"]):
            yield from _build_change_view(collection)
            columns.update(_format_change_cells(collection))
    yield ""
    yield from (f"{name}: {text}" for name, text in _COLUMN_LEGEND.items() if name in columns)


def _build_change_view(collection: Json) -> View:
    heading = f"{rows.COLLECTION_TITLES[collection['label']]}: items {collection['items']:,}"
    if collection["accuracy"] is not None:
        heading += (
            f", accuracy {collection['baseline_accuracy']:.1f} to {collection['accuracy']:.1f}"
        )
    yield heading
    yield f"verdict: {collection['verdict']}: {collection['reason']}"
    if collection["drift"] and not collection["kl"]:
        yield "no KL: the runs' tokens differ, or one has format version 1 and must be run again"
    if collection["counts"]:
        counts = (collection["baseline_counts"], collection["counts"])
        yield from format_count_notes(*msgspec.convert(counts, list[OutcomeCounts]))
    if regressions := collection["hurt_most"]:
        yield f"hurt most, allowing for {len(collection['languages'])} comparisons: " + ", ".join(
            f"{regression['language']} {regression['difference']:+.1f} "
            f"({'beyond' if regression['significant'] else 'within'} noise)"
            for regression in regressions
        )
    yield _build_change_table("region", {"overall": collection} | collection["regions"])
    yield _build_change_table("language", collection["languages"])


def _format_change_cells(statistics: Json) -> Row:
    from gpiqa_ort.report.comparison_json import deserialize_statistics

    return rows.format_change_cells(deserialize_statistics(statistics))


def _build_change_table(group_column: str, groups: Json) -> Table:
    table_rows = []
    for name, group in groups.items():
        cells = _format_change_cells(group)
        table_rows.append(
            {group_column: name, "verdict": group["verdict"] if group_column == "language" else ""}
            | {column: cell for column, cell in cells.items() if column not in _JSON_ONLY_COLUMNS}
        )
    return Table.from_rows(group_column, table_rows)


def build_bench_view(result: Json) -> View:
    from gpiqa_ort.evaluation.bench_file import BenchFile
    from gpiqa_ort.report import latency_rows

    bench = msgspec.convert(result, BenchFile)
    yield str(bench.model)
    yield f"stock ONNX Runtime {bench.onnxruntime}, {bench.provider}, batch 1"
    yield str(bench.machine)
    yield "first: the time to the first token, with the prompt; next: to each later one"
    yield Table.from_rows("Latency", latency_rows.format_latency_rows(bench))
    yield Table.from_rows("Latency by language", latency_rows.format_language_latency_rows(bench))
    yield from latency_rows.format_noise_notes(bench)


def build_report_view(result: Json) -> View:
    if result.get("recommendation"):
        yield from _build_recommendation_view(result["recommendation"], result["findings"])
    yield (summary_table := Table(**result["summary"]))
    yield ""
    yield from result["verdicts"]
    yield from summary_table.notes
    yield f"page: {result['page']}"


def build_export_view(result: Json) -> View:
    size = f"{result['size_bytes'] / 1e6:,.{1 if result['size_bytes'] >= 1e7 else 3}f} MB"
    if target_size := result.get("target_size_bytes"):
        size += f", limit {target_size / 1e6:,.10g} MB"
    precision = result["precision"]
    if precision.startswith("int") and result.get("activations") == "fp16":
        precision += " with fp16 activations"
    yield f"exported {result['source']} at {precision} ({size}) to {result['folder']}"
    drift = result["drift_nats_per_token"]
    yield f"drift from the source model, on a fixed text: {drift:.2g} nats per token"
    if (kl := result.get("held_out_kl")) is not None:
        limit = f" (limit {result['target_kl']:g})" if result.get("target_kl") else ""
        yield f"KL from the source model, on held-out text: {kl:.3g} nats per token{limit}"
    if allocation := result.get("allocation"):
        yield Table.from_rows("Allocation", rows.format_allocation_rows(allocation))


def build_bundle_view(result: Json) -> View:
    size = rows.format_megabytes(result["size_bytes"])
    yield (
        f"wrote {result['file']} ({size} MB): {result['items']:,} items, "
        f"{len(result['wheels'])} wheels, and {', '.join(result['models'])}"
    )


def build_fetch_view(result: Json) -> View:
    yield (
        f"saved {result['varieties']} varieties of the {result['split']} split "
        f"({result['benchmark_version']}); use them with --data {result['folder']}"
    )


def build_cache_view(result: Json) -> View:
    if result["target_bytes"] is not None:
        yield f"removed: {_format_cache_summary(result['removed'])}"
        if result["size_bytes"] > result["target_bytes"]:
            yield "the remaining entries are in use or read-only"
    yield f"cache: {_format_cache_summary(result)}, in {result['folder']}"
    yield f"limit: {_format_cache_size(result['limit_bytes'])} MB (GPIQA_CACHE_LIMIT sets it)"
    if not result["entries"]:
        return
    kind_rows = [
        {
            "kind": kind,
            "entries": str(row["entry_count"]),
            "MB": _format_cache_size(row["size_bytes"]),
        }
        for kind, row in sorted(result["kinds"].items())
    ]
    yield Table.from_rows("Kinds", kind_rows)
    entry_rows = [
        {
            "kind": entry["kind"],
            "key": entry["key"][:_CACHE_KEY_PREFIX_LENGTH],
            "MB": _format_cache_size(entry["size_bytes"]),
            "last used (UTC)": entry["last_used"][: len("YYYY-MM-DDThh:mm")].replace("T", " "),
            "model": entry["model"] or "",
        }
        for entry in result["entries"]
    ]
    yield Table.from_rows("Entries", entry_rows)


def _format_cache_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:.1f}"


def _format_cache_summary(summary: Json) -> str:
    noun = "entry" if summary["entry_count"] == 1 else "entries"
    return f"{summary['entry_count']:,} {noun}, {_format_cache_size(summary['size_bytes'])} MB"
