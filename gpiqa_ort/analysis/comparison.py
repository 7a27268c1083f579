"""The paired comparison of a candidate run with a baseline run over the same items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from msgspec import field

from gpiqa_ort.analysis import checkpoints
from gpiqa_ort.analysis.chance import find_languages_above_chance
from gpiqa_ort.analysis.divergence import ItemDivergence
from gpiqa_ort.analysis.grouping import (
    CollectionLabel,
    ItemGroup,
    build_sampling_design,
    get_collection_label,
    group_by_collection,
    group_items,
)
from gpiqa_ort.analysis.limits import LimitTest
from gpiqa_ort.analysis.outcomes import OutcomeCounts
from gpiqa_ort.analysis.paired import Evidence, PairedItems, PairedStatistics
from gpiqa_ort.analysis.pairing import align_records
from gpiqa_ort.analysis.ranking import RankingSample, collect_ranking_sample
from gpiqa_ort.analysis.scored_items import ScoredItems
from gpiqa_ort.analysis.statistics import SIGNIFICANCE_LEVEL, apply_holm_correction
from gpiqa_ort.analysis.thresholds import DivergenceMeasure, Thresholds
from gpiqa_ort.analysis.verdict import Decision, Verdict, decide_verdicts
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.evaluation.records import Record
from gpiqa_ort.evaluation.run_reader import Run

_MAX_REGRESSION_COUNT = 5
_MIN_LIMIT = 1e-12  # avoids a division by a limit of 0
# This release signed a digest of the tokenizer's files; later ones sign what decides token ids.
_FILE_DIGEST_VERSION = "0.1.0"


class LanguageRegression(msgspec.Struct, frozen=True):
    """A language whose accuracy is lower in the candidate."""

    language: str
    difference: float
    holm_p: float
    is_significant: bool = field(name="significant")


@dataclass(frozen=True)
class CollectionComparison:
    label: CollectionLabel
    overall: PairedStatistics
    baseline_counts: OutcomeCounts | None  # None for text
    candidate_counts: OutcomeCounts | None
    verdict: Verdict
    regions: dict[str, PairedStatistics]
    languages: dict[str, PairedStatistics]
    language_verdicts: dict[str, Verdict]
    regressions: list[LanguageRegression]  # those with the lowest p-values
    baseline_languages_above_chance: list[str] | None  # None for text
    languages_above_chance: list[str] | None
    is_same_checkpoint: bool
    has_reference: bool
    limit_ratio: float  # the largest divergence of any language, as a multiple of its limit
    ranking_sample: RankingSample


@dataclass(frozen=True)
class RunComparison:
    collections: list[CollectionComparison]
    setup_differences: dict[str, tuple[object, object]]  # name: (baseline, candidate)

    @property
    def headline(self) -> CollectionComparison:
        return self.collections[0]

    @property
    def is_same_checkpoint(self) -> bool:
        return self.headline.is_same_checkpoint

    @property
    def deciding_collection(self) -> CollectionComparison:
        """The first collection with the least favourable decision."""
        order = list(Decision)
        return min(
            self.collections, key=lambda collection: order.index(collection.verdict.decision)
        )

    @property
    def decision(self) -> Decision:
        return self.deciding_collection.verdict.decision


class _BaselineCollection:
    """The baseline's items of one collection, and their groups."""

    def __init__(self, run: Run, indices: list[int]) -> None:
        self._indices, self._scoring = indices, run.manifest.settings
        self.items = self.select_items(run.records)
        records, coverage = self.items.records, run.manifest.coverage
        self.label = get_collection_label(records[0].collection, coverage)
        self.all_items = ItemGroup(
            np.arange(len(records)), build_sampling_design(records, coverage)
        )
        self.languages = group_items(records, self.all_items.design, "languages")
        self.regions = group_items(records, self.all_items.design, "regions")
        self.reference: ScoredItems | None = None
        self.divergence: ItemDivergence | None = None  # from the reference

    def select_items(self, aligned_records: Sequence[Record]) -> ScoredItems:
        return ScoredItems([aligned_records[index] for index in self._indices], self._scoring)

    def find_languages_above_chance(self, items: ScoredItems) -> list[str] | None:
        if not items.is_labelled:
            return None
        return find_languages_above_chance(items.flags.correct, items.chances, self.languages)


class Comparator:
    """Compares candidates with `baseline`. Divergence is measured from `reference`, if given."""

    def __init__(self, baseline: Run, thresholds: Thresholds, reference: Run | None = None) -> None:
        self._baseline, self._thresholds = baseline, thresholds
        self._collections = [
            _BaselineCollection(baseline, indices)
            for indices in group_by_collection(baseline.records).values()
        ]
        if reference:
            self._set_reference(reference)

    def _set_reference(self, reference: Run) -> None:
        records = align_records(self._baseline, reference)
        if reference.manifest.settings.format != "completion":
            raise GpiqaError("prompted runs have no divergence to measure; leave out --reference")
        reference_items = [collection.select_items(records) for collection in self._collections]
        if not self._is_same_checkpoint(reference, reference_items[0]):
            raise GpiqaError(
                f"{reference.directory} is not a run of the checkpoint of "
                f"{self._baseline.directory}; give its full-precision run as --reference"
            )
        for collection, items in zip(self._collections, reference_items, strict=True):
            collection.reference = items
            collection.divergence = ItemDivergence(items, collection.items)

    def compare(self, candidate: Run) -> RunComparison:
        """Raise `IncomparableRunsError` if the runs differ in their items, format or metric."""
        records = align_records(self._baseline, candidate)
        candidate_items = [collection.select_items(records) for collection in self._collections]
        is_same_checkpoint = self._is_same_checkpoint(candidate, candidate_items[0])
        return RunComparison(
            [
                self._compare_collection(collection, candidate, items, is_same_checkpoint)
                for collection, items in zip(self._collections, candidate_items, strict=True)
            ],
            _diff_setups(self._baseline, candidate, records),
        )

    def _is_same_checkpoint(self, run: Run, headline_items: ScoredItems) -> bool:
        baseline = self._collections[0]
        return checkpoints.is_same_checkpoint(
            (self._baseline.manifest.setup.model, run.manifest.setup.model),
            (baseline.items, headline_items),
            baseline.all_items,
            baseline.languages.values(),
        )

    def _compare_collection(
        self,
        baseline: _BaselineCollection,
        candidate: Run,
        items: ScoredItems,
        is_same_checkpoint: bool,
    ) -> CollectionComparison:
        pair = PairedItems(baseline.items, items, None, None)
        if is_same_checkpoint and items.likelihoods:
            divergence = ItemDivergence(baseline.reference or baseline.items, items)
            pair = replace(pair, divergence=divergence, baseline_divergence=baseline.divergence)
        overall = pair.collect_evidence(baseline.all_items)
        languages = _add_holm_p_values(
            {code: pair.collect_evidence(group) for code, group in baseline.languages.items()}
        )
        limit_test = LimitTest(
            self._thresholds.divergence_limits,
            self._baseline.manifest.setup.model,
            candidate.manifest.setup.model,
            checkpoints.is_trained(items, baseline.all_items),
            overall,
        )
        verdict, language_verdicts = decide_verdicts(languages, limit_test, self._thresholds)
        baseline_counts, candidate_counts = (
            side.flags.count_outcomes(baseline.all_items.indices) if side.is_labelled else None
            for side in (baseline.items, items)
        )
        statistics = {code: evidence.statistics for code, evidence in languages.items()}
        return CollectionComparison(
            label=baseline.label,
            overall=overall.statistics,
            baseline_counts=baseline_counts,
            candidate_counts=candidate_counts,
            verdict=verdict,
            regions={
                name: pair.collect_evidence(group).statistics
                for name, group in baseline.regions.items()
            },
            languages=statistics,
            language_verdicts=language_verdicts,
            regressions=_find_regressions(statistics),
            baseline_languages_above_chance=baseline.find_languages_above_chance(baseline.items),
            languages_above_chance=baseline.find_languages_above_chance(items),
            is_same_checkpoint=is_same_checkpoint,
            has_reference=pair.baseline_divergence is not None,
            limit_ratio=_compute_limit_ratio(languages, limit_test.limits),
            ranking_sample=collect_ranking_sample(
                pair, baseline.all_items, limit_test.is_improvement
            ),
        )


def _diff_setups(
    baseline: Run, candidate: Run, aligned_records: Sequence[Record]
) -> dict[str, tuple[object, object]]:
    baseline_values, candidate_values = (
        setup.signed | {"accuracy_levels": setup.model.accuracy_levels}
        for setup in (baseline.manifest.setup, candidate.manifest.setup)
    )
    differences: dict[str, tuple[object, object]] = {
        name: (baseline_values.get(name), candidate_values.get(name))
        for name in baseline_values | candidate_values
        if baseline_values.get(name) != candidate_values.get(name)
    }
    # Digests of different schemes always differ, so only the token counts can show a change.
    if _FILE_DIGEST_VERSION in differences.get("gpiqa", ()) and all(
        old.scored_tokens == new.scored_tokens
        for old, new in zip(baseline.records, aligned_records, strict=True)
    ):
        differences.pop("tokenizer", None)
    return differences


def _add_holm_p_values(languages: dict[str, Evidence]) -> dict[str, Evidence]:
    changes = {
        code: change
        for code, evidence in languages.items()
        if (change := evidence.statistics.accuracy_change)
    }
    p_values = apply_holm_correction([change.mcnemar_p for change in changes.values()])
    adjusted = dict(languages)
    for (code, change), p_value in zip(changes.items(), p_values, strict=True):
        statistics = msgspec.structs.replace(
            languages[code].statistics,
            accuracy_change=msgspec.structs.replace(change, holm_p=p_value),
        )
        adjusted[code] = replace(languages[code], statistics=statistics)
    return adjusted


def _compute_limit_ratio(
    languages: dict[str, Evidence], limits: dict[DivergenceMeasure, float]
) -> float:
    return max(
        (
            estimate.mean / max(limits[measure], _MIN_LIMIT)
            for evidence in languages.values()
            for measure, estimate in evidence.divergences.items()
        ),
        default=0.0,
    )


def _find_regressions(languages: dict[str, PairedStatistics]) -> list[LanguageRegression]:
    ranking = sorted(
        (change.mcnemar_p, change.difference, code, change.holm_p)
        for code, statistics in languages.items()
        if (change := statistics.accuracy_change)
        and change.difference < 0
        and change.holm_p is not None
    )
    return [
        LanguageRegression(code, difference, holm_p, holm_p < SIGNIFICANCE_LEVEL)
        for _, difference, code, holm_p in ranking[:_MAX_REGRESSION_COUNT]
    ]
