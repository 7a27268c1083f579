"""The authors' published accuracies (Chang et al., arXiv:2510.24081, CC BY-SA 4.0).

published.json holds the values of their two tables. tests/support/published_tables.py builds it.
"""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import field

from gpiqa_ort.analysis.summary import RunSummary
from gpiqa_ort.evaluation.settings import Generation, Scoring


class PublishedResult(msgspec.Struct, frozen=True):
    model: str
    version: str
    split: str
    metric: str
    accuracy: float
    # In the order of `PublishedTables.languages`; None if only the split's mean is published.
    language_accuracies: list[int | None] | None = field(default=None, name="by_variety")


class PublishedTables(msgspec.Struct, frozen=True):
    attribution: str = field(name="credit")
    languages: list[str] = field(name="varieties")
    results: list[PublishedResult] = field(name="figures")


class PublishedMatch(msgspec.Struct, frozen=True):
    """A published accuracy and the run's, both averaged over the languages that they share."""

    result: PublishedResult
    language_count: int
    published_accuracy: float
    run_accuracy: float


@functools.cache
def load_published_tables() -> PublishedTables:
    content = Path(__file__).with_suffix(".json").read_bytes()
    return msgspec.json.decode(content, type=PublishedTables)


def find_published_results(model_source: str | None) -> list[PublishedResult]:
    """Return the results for `model_source`, a Hub id with or without its owner."""
    return [
        result
        for result in load_published_tables().results
        if (model_source or "").lower()
        in {result.model.lower(), result.model.lower().rpartition("/")[2]}
    ]


def match_published_results(
    results: Iterable[PublishedResult], scoring: Scoring, summary: RunSummary
) -> list[PublishedMatch]:
    """Match those of `results` that have the run's data, metric and sampling parameters."""
    if (headline := summary.headline) is None:
        return []
    coverage, languages = summary.coverage, headline.languages
    has_paper_sampling = scoring.generation is None or scoring.generation == Generation(
        seed=scoring.generation.seed, top_k=scoring.generation.top_k
    )
    if not coverage.official or coverage.limited or not has_paper_sampling:
        return []
    matches = []
    for result in results:
        has_same_data = (result.version, result.split) == (coverage.version, coverage.split)
        if not has_same_data or result.metric not in headline.metrics:
            continue
        accuracies: Mapping[str, float] = dict.fromkeys(
            languages if coverage.complete else (), result.accuracy
        )
        if result.language_accuracies:
            pairs = zip(load_published_tables().languages, result.language_accuracies, strict=True)
            accuracies = {
                code: accuracy
                for code, accuracy in pairs
                if code in languages and accuracy is not None
            }
        if accuracies:
            run_accuracy = fmean(languages[code].metrics[result.metric] for code in accuracies)
            matches.append(
                PublishedMatch(result, len(accuracies), fmean(accuracies.values()), run_accuracy)
            )
    return matches
