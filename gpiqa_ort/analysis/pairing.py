"""Matching the records of two runs by item content."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

from gpiqa_ort.benchmark.items import ItemSet
from gpiqa_ort.benchmark.sources import Selection, select_items
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.iterables import number_occurrences
from gpiqa_ort.evaluation.records import Record
from gpiqa_ort.evaluation.run_reader import Run


class IncomparableRunsError(GpiqaError):
    """Two runs differ in their items, format or metric."""


def select_languages(run: Run, languages: str | Sequence[str]) -> Run:
    """Return `run` with only the records of `languages`, or with all if none is given."""
    selection = Selection.from_options(None, None, languages, None)
    if not selection.languages:
        return run
    try:
        selected = select_items(ItemSet([*run.records], run.manifest.coverage), selection)
    except GpiqaError as error:
        raise GpiqaError(f"{run.directory}: {error}") from error
    manifest = replace(run.manifest, coverage=selected.coverage)
    return replace(run, manifest=manifest, records=cast(list[Record], selected.items))


def index_by_content(records: Sequence[Record]) -> dict[Hashable, Record]:
    """Key `records` so that the n-th repeat of an item matches its n-th repeat in another run."""
    return dict(zip(number_occurrences(record.content for record in records), records, strict=True))


def align_records(baseline: Run, candidate: Run) -> list[Record]:
    """Return the records of `candidate` in the order of those of `baseline`."""
    baseline_scoring, candidate_scoring = baseline.manifest.settings, candidate.manifest.settings
    if baseline_scoring.metric != candidate_scoring.metric:
        raise IncomparableRunsError(
            f"{baseline.directory} is {baseline_scoring.format} ({baseline_scoring.metric}) and "
            f"{candidate.directory} is {candidate_scoring.format} ({candidate_scoring.metric}); "
            "compare runs of one format and metric"
        )
    if baseline.manifest.items == candidate.manifest.items:  # the digest covers the order too
        return candidate.records
    indexed_runs = [(run, index_by_content(run.records)) for run in (baseline, candidate)]
    for (run, records), (other_run, other_records) in (indexed_runs, indexed_runs[::-1]):
        if unpaired := [record for key, record in records.items() if key not in other_records]:
            raise IncomparableRunsError(
                f"the runs cover different items: {len(unpaired):,} of {run.directory} are not in "
                f"{other_run.directory}, such as {unpaired[0]}; use the same --data, --languages "
                "and --limit for both"
            )
    (_, baseline_records), (_, candidate_records) = indexed_runs
    return [candidate_records[key] for key in baseline_records]
