"""A run's results as the content of results.json. docs/formats.md describes each key."""

import shlex
from dataclasses import asdict

from msgspec import to_builtins

from gpiqa_ort.analysis.published import (
    PublishedMatch,
    PublishedResult,
    find_published_results,
    match_published_results,
)
from gpiqa_ort.analysis.summary import CollectionSummary, summarize_run
from gpiqa_ort.benchmark.languages import get_language_metadata
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.evaluation.run_reader import Run

_SPLIT_MEAN_CAVEAT = (
    "v1 figures are given per split only, and some may cover 116 varieties, not all"
)


def build_results_json(run: Run) -> Json:
    manifest, setup = run.manifest, run.manifest.setup
    summary = summarize_run(run)
    collections = list(map(_serialize_collection, summary.collections))
    if summary.text:
        collections.append({"label": "text", "accuracy": None} | to_builtins(summary.text))
    headline, *other_collections = collections
    published_results = find_published_results(setup.model.source)
    matches = match_published_results(published_results, manifest.settings, summary)
    return {
        "format_version": manifest.format_version,
        **asdict(manifest.settings),
        **headline,
        "reported_apart": other_collections,
        "split": summary.coverage.split,
        "benchmark_version": summary.coverage.version,
        "one_based_sources": summary.coverage.one_based_sources,
        "shard": manifest.shard and f"{manifest.shard.number}/{manifest.shard.of}",
        "published": {
            "matching": list(map(serialize_published_match, matches)),
            "commands": list(map(_format_run_command, published_results)),
        },
        **{name: value for name, value in asdict(setup).items() if name != "signed"},
        "warnings": run.warnings,
        "calibrated_items": run.calibrated_item_count,
        "template_date": setup.signed.get("template_date"),
        "timing": asdict(run.timing) | to_builtins(summary.rates),
        "machine": asdict(run.machine),
        "signature": manifest.signature,
    }


def _serialize_collection(summary: CollectionSummary) -> Json:
    serialized: Json = {"label": summary.label} | to_builtins(summary)
    for code, statistics in serialized["languages"].items():
        statistics.update(asdict(get_language_metadata(code)))
    return serialized


def serialize_published_match(match: PublishedMatch) -> Json:
    return {
        "model": match.result.model,
        "metric": match.result.metric,
        "varieties": match.language_count,
        "published": match.published_accuracy,
        "ours": match.run_accuracy,
        "caveat": None if match.result.language_accuracies else _SPLIT_MEAN_CAVEAT,
    }


def _format_run_command(result: PublishedResult) -> str:
    """Return the command whose data and metric are those of `result`."""
    option = "--format prompted" if result.metric == "exact_match" else f"--metric {result.metric}"
    return (
        f"gpiqa run {shlex.quote(result.model)} --split {result.split} "
        f"--benchmark-version {result.version} {option}"
    )
