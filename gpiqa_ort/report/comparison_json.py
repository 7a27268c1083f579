"""A comparison as the output of `gpiqa compare --json`."""

from collections.abc import Mapping
from dataclasses import asdict

import msgspec
from msgspec import to_builtins

from gpiqa_ort.analysis.comparison import CollectionComparison, RunComparison
from gpiqa_ort.analysis.paired import PairedStatistics
from gpiqa_ort.analysis.ranking import Ranking
from gpiqa_ort.analysis.recommendation import Recommendation
from gpiqa_ort.analysis.thresholds import Requirements, Thresholds
from gpiqa_ort.analysis.verdict import Verdict
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.evaluation.run_reader import Run
from gpiqa_ort.report.recommendation_text import format_explanation, format_headline, format_ranking
from gpiqa_ort.report.verdict_text import format_reason


def serialize_run_header(run: Run) -> Json:
    """Return the keys that identify a baseline, a candidate or a reference."""
    manifest = run.manifest
    return {
        "run": str(run.directory),
        "model": asdict(manifest.setup.model),
        "signature": manifest.signature,
        "warnings": run.warnings,
        "one_based_sources": manifest.coverage.one_based_sources,
    }


def serialize_thresholds(thresholds: Thresholds) -> Json:
    return vars(thresholds) | {"max_margin_drift": thresholds.max_margin_fraction}


def serialize_requirements(requirements: Requirements) -> Json:
    return {
        "max_size": requirements.max_size_bytes,
        "max_peak_memory": requirements.max_peak_memory_bytes,
        "min_decode_rate": requirements.min_decode_rate,
    }


def serialize_recommendation(recommendation: Recommendation, paths: Mapping[str, str]) -> Json:
    """`paths` maps the name of each candidate to its run directory."""
    selected = recommendation.selected
    return {
        "run": paths[selected.candidate.name] if selected else None,
        "reason": " ".join([format_headline(recommendation), *format_explanation(recommendation)]),
    }


def serialize_ranking(ranking: Ranking, paths: Mapping[str, str]) -> Json:
    return {
        "measure": ranking.measure,
        "runs": [
            {
                "run": paths[entry.name],
                "value": entry.value,
                "significantly_ahead_of": [paths[name] for name in entry.significantly_ahead_of],
            }
            for entry in ranking.entries
        ],
        "summary": format_ranking(ranking),
    }


def serialize_comparison(candidate: Run, comparison: RunComparison, thresholds: Thresholds) -> Json:
    headline, *other_collections = (
        _serialize_collection(collection, thresholds) for collection in comparison.collections
    )
    return {
        **serialize_run_header(candidate),
        "same_checkpoint": comparison.is_same_checkpoint,
        **headline,
        "differences": {name: list(pair) for name, pair in comparison.setup_differences.items()},
        "reported_apart": other_collections,
    }


def _serialize_collection(comparison: CollectionComparison, thresholds: Thresholds) -> Json:
    return {
        "label": comparison.label,
        **_serialize_statistics(comparison.overall),
        "baseline_counts": to_builtins(comparison.baseline_counts),
        "counts": to_builtins(comparison.candidate_counts),
        **_serialize_verdict(comparison.verdict),
        "reason": format_reason(comparison, thresholds),
        "regions": {
            name: _serialize_statistics(statistics)
            for name, statistics in comparison.regions.items()
        },
        "languages": {
            code: _serialize_statistics(statistics)
            | _serialize_verdict(comparison.language_verdicts[code])
            for code, statistics in comparison.languages.items()
        },
        "hurt_most": to_builtins(comparison.regressions),
        "baseline_languages_above_chance": comparison.baseline_languages_above_chance,
        "languages_above_chance": comparison.languages_above_chance,
    }


def _serialize_verdict(verdict: Verdict) -> Json:
    return {"verdict": verdict.decision.value, "more_items": verdict.additional_item_count}


def _serialize_statistics(statistics: PairedStatistics) -> Json:
    """The keys of the accuracy change and of the response changes are at the top level."""
    serialized: Json = to_builtins(statistics)
    return {
        "items": serialized.pop("items"),
        **(serialized.pop("accuracy_change") or {"accuracy": None}),
        **(serialized.pop("response_changes") or {}),
        **serialized,
    }


def deserialize_statistics(serialized: Json) -> PairedStatistics:
    """Read the statistics of a serialized comparison, region or language."""
    nested = {
        "accuracy_change": serialized if "difference" in serialized else None,
        "response_changes": serialized if "replies_changed" in serialized else None,
    }
    return msgspec.convert(serialized | nested, PairedStatistics)
