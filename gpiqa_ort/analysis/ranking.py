"""Ordering the runs of one comparison, with a paired test for each pair of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from gpiqa_ort.analysis.divergence import ItemDivergence, ItemRatios
from gpiqa_ort.analysis.estimates import INTERVAL_TAIL
from gpiqa_ort.analysis.grouping import ItemGroup
from gpiqa_ort.analysis.paired import PairedItems
from gpiqa_ort.analysis.scored_items import ScoredItems
from gpiqa_ort.analysis.statistics import SamplingDesign

RankingMeasure = Literal["kl", "drift", "bits_per_byte", "accuracy"]  # in order of preference
MeasureRatios = dict[RankingMeasure, ItemRatios]


@dataclass(frozen=True)
class RankingSample:
    """The per-item values of the measures by which a candidate and its baseline can be ranked."""

    design: SamplingDesign
    baseline: MeasureRatios
    candidate: MeasureRatios


@dataclass(frozen=True)
class RankedRun:
    name: str
    value: float
    significantly_ahead_of: list[str]  # allowing for the number of pairs


@dataclass(frozen=True)
class Ranking:
    measure: RankingMeasure
    entries: list[RankedRun]  # the best first


def collect_ranking_sample(
    pair: PairedItems, all_items: ItemGroup, is_improvement: bool
) -> RankingSample:
    def collect_ratios(items: ScoredItems, divergence: ItemDivergence | None) -> MeasureRatios:
        ratios: MeasureRatios = {}
        for measure, terms in (divergence.select_ratios(all_items) if divergence else {}).items():
            if measure != "margin_drift":
                ratios[measure] = terms
        if likelihoods := items.likelihoods:
            bits = likelihoods.negative_log_likelihoods / math.log(2)
            ratios["bits_per_byte"] = ItemRatios(bits, likelihoods.byte_counts)
        if items.is_labelled:
            ratios["accuracy"] = ItemRatios(100.0 * items.flags.correct)
        return ratios

    baseline = collect_ratios(pair.baseline, pair.baseline_divergence)
    # The distance from a degraded baseline says nothing about a candidate's quality.
    is_origin_degraded = is_improvement and not pair.baseline_divergence
    candidate = collect_ratios(pair.candidate, None if is_origin_degraded else pair.divergence)
    if not pair.baseline_divergence:
        for measure in candidate.keys() - baseline.keys():
            terms = candidate[measure]
            baseline[measure] = ItemRatios(np.zeros_like(terms.numerators), terms.denominators)
    return RankingSample(all_items.design, baseline, candidate)


def rank_runs(baseline_name: str, samples: Mapping[str, RankingSample]) -> Ranking:
    """Rank the baseline and its candidates by the first measure that all of them have."""
    first_sample = next(iter(samples.values()))
    runs = {baseline_name: first_sample.baseline}
    runs |= {name: sample.candidate for name, sample in samples.items()}
    measure = next(
        measure
        for measure in get_args(RankingMeasure)
        if all(measure in ratios for ratios in runs.values())
    )
    design, denominators = first_sample.design, first_sample.baseline[measure].denominators
    numerators = {name: ratios[measure].numerators for name, ratios in runs.items()}
    values = {name: design.estimate_ratio(numerators[name], denominators).mean for name in runs}
    sign = -1 if measure == "accuracy" else 1
    names = sorted(runs, key=lambda name: sign * values[name])
    tail = INTERVAL_TAIL / math.comb(len(names), 2)

    def is_ahead(name: str, other_name: str) -> bool:
        differences = sign * (numerators[other_name] - numerators[name])
        return design.estimate_ratio(differences, denominators).compute_lower_bound(tail) > 0

    entries = [
        RankedRun(name, values[name], [other for other in names[rank:] if is_ahead(name, other)])
        for rank, name in enumerate(names, 1)
    ]
    return Ranking(measure, entries)
