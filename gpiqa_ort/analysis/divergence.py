"""How far one completion run's distributions and log-probs are from another's."""

from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import field

from gpiqa_ort.analysis.estimates import Estimate
from gpiqa_ort.analysis.grouping import ItemGroup
from gpiqa_ort.analysis.outcomes import to_perplexity
from gpiqa_ort.analysis.scored_items import ScoredItems
from gpiqa_ort.analysis.statistics import Values, to_percent
from gpiqa_ort.analysis.thresholds import DivergenceMeasure
from gpiqa_ort.evaluation.sketches import compare_sketches

Estimates = dict[DivergenceMeasure, Estimate]
_MIN_MEAN_MARGIN = 1e-9  # avoids a division by zero if every item is a tie


class Drift(msgspec.Struct, frozen=True):
    """Mean changes over a group of items. Text has no margins."""

    nats_per_choice: float  # absolute change of the log-probs
    nats_per_byte: float
    signed_nats_per_byte: float = field(name="shift_per_byte")
    margin_change: float | None = field(name="margin")  # absolute
    relative_margin_change: float | None = field(name="margin_share")  # over the mean |margin|


@dataclass(frozen=True)
class ItemRatios:
    """The per-item terms of a statistic that `SamplingDesign.estimate_ratio` computes."""

    numerators: Values
    denominators: Values | None = None


def get_primary_measure(estimates: Estimates) -> tuple[DivergenceMeasure, Estimate]:
    """Return KL if the runs have sketches, and drift otherwise."""
    measure: DivergenceMeasure = "kl" if "kl" in estimates else "drift"
    return measure, estimates[measure]


class ItemDivergence:
    """The per-item divergence of `target` from `origin`, whose records are aligned."""

    def __init__(self, origin: ScoredItems, target: ScoredItems) -> None:
        assert origin.likelihoods and target.likelihoods
        self._origin, self._target = origin.likelihoods, target.likelihoods
        self._sketches = compare_sketches(origin.records, target.records)
        changes = self._target.logprobs - self._origin.logprobs
        self._absolute_changes: Values = np.abs(changes).sum(1)
        self._signed_changes: Values = changes.sum(1)
        self._margins: tuple[Values, Values] | None = None  # |change| and |origin's margin|
        if origin.margins is not None and target.margins is not None:
            self._margins = abs(target.margins - origin.margins), abs(origin.margins)

    def select_ratios(self, group: ItemGroup) -> dict[DivergenceMeasure, ItemRatios]:
        """Return the terms of each available measure for the items of `group`."""
        indices = group.indices
        ratios: dict[DivergenceMeasure, ItemRatios] = {}
        if sketches := self._sketches:
            token_counts = sketches.token_counts[indices].astype(float)
            ratios["kl"] = ItemRatios(sketches.kl_sums[indices], token_counts)
        byte_counts = self._origin.byte_counts[indices]
        ratios["drift"] = ItemRatios(self._absolute_changes[indices] / byte_counts)
        if self._margins:
            # Margin drift is a ratio of two macro averages. These terms are its linearization.
            changes, margins = (values[indices] for values in self._margins)
            mean_margin = max(group.design.compute_mean(margins), _MIN_MEAN_MARGIN)
            ratio = group.design.compute_mean(changes) / mean_margin
            deviations = margins - group.design.compute_mean(margins)
            ratios["margin_drift"] = ItemRatios((changes - ratio * deviations) / mean_margin)
        return ratios

    def estimate_measures(self, group: ItemGroup) -> Estimates:
        return {
            measure: group.design.estimate_divergence(ratios.numerators, ratios.denominators)
            for measure, ratios in self.select_ratios(group).items()
        }

    def estimate_increases(self, other: "ItemDivergence", group: ItemGroup) -> Estimates:
        """Return this divergence minus `other`, which has the same origin, paired by item."""
        other_ratios = other.select_ratios(group)
        return {
            measure: group.design.estimate_ratio(
                ratios.numerators - other_ratios[measure].numerators, ratios.denominators
            )
            for measure, ratios in self.select_ratios(group).items()
            if measure in other_ratios
        }

    def compute_drift(self, group: ItemGroup) -> Drift:
        indices, compute_mean = group.indices, group.design.compute_mean
        changes, byte_counts = self._absolute_changes[indices], self._origin.byte_counts[indices]
        margin_change = relative_margin_change = None
        if self._margins:
            margin_change, mean_margin = (compute_mean(values[indices]) for values in self._margins)
            relative_margin_change = margin_change / max(mean_margin, _MIN_MEAN_MARGIN)
        return Drift(
            nats_per_choice=compute_mean(changes / self._origin.choice_counts[indices]),
            nats_per_byte=compute_mean(changes / byte_counts),
            signed_nats_per_byte=compute_mean(self._signed_changes[indices] / byte_counts),
            margin_change=margin_change,
            relative_margin_change=relative_margin_change,
        )

    def compute_top1_agreement(self, group: ItemGroup) -> float | None:
        """Return the percentage of scored positions at which the most likely token is the same."""
        if not (sketches := self._sketches):
            return None
        match_counts, token_counts = sketches.top1_match_counts, sketches.token_counts
        return to_percent(
            group.design.compute_ratio(match_counts[group.indices], token_counts[group.indices])
        )

    def compute_perplexity_ratio(self, group: ItemGroup) -> float | None:
        origin_nats, target_nats = (
            likelihoods.compute_nats_per_token(group.indices, group.design)
            for likelihoods in (self._origin, self._target)
        )
        if origin_nats is None or target_nats is None:
            return None
        return to_perplexity(target_nats - origin_nats)
