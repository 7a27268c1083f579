"""A run's results in the schema of lm-eval's results JSON."""

import math
from collections.abc import Collection
from dataclasses import asdict
from statistics import fmean

from msgspec import to_builtins

from gpiqa_ort.analysis.summary import AccuracyStatistics, RunSummary, TextSummary, summarize_run
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.evaluation.run_reader import Run

_TASK_VERSION = 1.0
_TASK_TABLES = (
    "results",
    "groups",
    "group_subtasks",
    "versions",
    "n-shot",
    "higher_is_better",
    "n-samples",
    "gpiqa_counts",
)


def build_lm_eval_json(run: Run) -> Json:
    """Only the benchmark's items get lm-eval's task names; other collections get `gpiqa_` names."""
    manifest, model = run.manifest, run.manifest.setup.model
    summary = summarize_run(run)
    limit = _get_limit(summary)
    model_name = model.source or model.name
    return {
        "gpiqa_signature": manifest.signature,
        **_build_task_tables(summary, manifest.settings.format == "prompted", limit),
        "config": {
            "model": "gpiqa",
            "model_args": {"pretrained": model_name},
            "limit": limit,
            "gen_kwargs": asdict(manifest.settings)["generation"],
        },
        "gpiqa_model": asdict(model),
        "gpiqa_warnings": run.warnings,
        "gpiqa_one_based_sources": manifest.coverage.one_based_sources,
        "model_source": "gpiqa",
        "model_name": model_name,
        "total_evaluation_time_seconds": str(run.timing.eval_seconds),
    }


def _get_limit(summary: RunSummary) -> int | None:
    if summary.coverage.limit is not None or not summary.coverage.limited:
        return summary.coverage.limit
    # Release 0.1.0 did not store the limit. Every language that it reduced has that size.
    return max(
        (
            statistics.counts.total
            for collection in summary.collections
            for statistics in collection.languages.values()
        ),
        default=None,
    )


def _build_task_tables(summary: RunSummary, is_prompted: bool, limit: int | None) -> Json:
    """Return lm-eval's tables that are keyed by task. Each language is one task."""
    metrics = ["exact_match"] if is_prompted else ["acc", "acc_norm", "acc_bytes"]
    task_kind, filter_name = ("generation", "strict_match") if is_prompted else ("cloze", "none")
    tables: Json = {name: {} for name in _TASK_TABLES}

    def add_task(task: str, languages: Collection[AccuracyStatistics]) -> None:
        entry: Json = {"alias": task}
        for metric in metrics:
            samples = [(row.metrics[metric] / 100, row.counts.total) for row in languages]
            variance = sum(mean * (1 - mean) / max(size - 1, 1) for mean, size in samples)
            entry[f"{metric},{filter_name}"] = fmean(mean for mean, _ in samples)
            entry[f"{metric}_stderr,{filter_name}"] = math.sqrt(variance) / len(languages)
        tables["results"][task] = entry
        tables["versions"][task] = _TASK_VERSION
        tables["higher_is_better"][task] = dict.fromkeys(metrics, True)

    for collection in summary.collections:
        is_benchmark = collection.label in {"Global PIQA", "subset"}
        name = "benchmark" if is_benchmark else collection.label
        prefix = f"global_piqa_{summary.coverage.split}" if is_benchmark else f"gpiqa_{name}"
        group = f"{prefix}_{task_kind}"
        original_counts = summary.coverage.original_counts.get(name, {})
        for code, statistics in collection.languages.items():
            add_task(task := f"{group}_{code}", [statistics])
            item_count = statistics.counts.total
            is_complete = limit is None or item_count < limit
            tables["n-shot"][task] = 0
            tables["n-samples"][task] = {
                "original": original_counts.get(code, item_count if is_complete else None),
                "effective": item_count,
            }
            tables["gpiqa_counts"][task] = to_builtins(statistics.counts)
        if collection.label == "Global PIQA":  # lm-eval's group name implies every language
            add_task(group, collection.languages.values())
            tables["groups"][group] = tables["results"][group]
            tables["group_subtasks"][group] = [f"{group}_{code}" for code in collection.languages]
    if summary.text:
        _add_text_tasks(tables, summary.text)
    return tables


def _add_text_tasks(tables: Json, text: TextSummary) -> None:
    for code, statistics in text.languages.items():
        task, item_count = f"gpiqa_text_{code}", statistics.item_count
        tables["results"][task] = {
            "alias": task,
            "bits_per_byte,none": statistics.bits_per_byte,
            "bits_per_byte_stderr,none": "N/A",
        }
        tables["versions"][task] = _TASK_VERSION
        tables["higher_is_better"][task] = {"bits_per_byte": False}
        tables["n-shot"][task] = 0
        tables["n-samples"][task] = {"original": None, "effective": item_count}
