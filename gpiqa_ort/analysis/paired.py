"""Statistics over the aligned records of two runs. Accuracies and intervals are in percent."""

from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import field

from gpiqa_ort.analysis.divergence import Drift, Estimates, ItemDivergence
from gpiqa_ort.analysis.estimates import Estimate
from gpiqa_ort.analysis.grouping import ItemGroup
from gpiqa_ort.analysis.scored_items import ScoredItems
from gpiqa_ort.analysis.statistics import compute_mcnemar_p, to_percent


class AccuracyChange(msgspec.Struct, frozen=True, omit_defaults=True):
    baseline_accuracy: float
    candidate_accuracy: float = field(name="accuracy")
    difference: float
    interval: list[float]  # of the difference
    loss_count: int = field(name="lost")  # correct in the baseline only
    gain_count: int = field(name="gained")  # correct in the candidate only
    changed_prediction_count: int = field(name="changed")
    mcnemar_p: float
    holm_p: float | None = None  # set for a language only


class ResponseChanges(msgspec.Struct, frozen=True):
    """How the generated text changed, in the prompted format."""

    changed_count: int = field(name="replies_changed")
    newly_unparsed_count: int = field(name="newly_unparsed")
    newly_parsed_count: int = field(name="newly_parsed")


class MeanWithInterval(msgspec.Struct, frozen=True):
    mean: float
    interval: list[float]


class PairedStatistics(msgspec.Struct, frozen=True):
    """The change from baseline to candidate over a group of items."""

    item_count: int = field(name="items")
    accuracy_change: AccuracyChange | None = None  # None for text
    response_changes: ResponseChanges | None = None  # prompted format only
    # Completion format only:
    bits_per_byte: float | None = None
    baseline_bits_per_byte: float | None = None
    # Of one checkpoint only, and measured from the reference run if there is one:
    drift: Drift | None = None
    perplexity_ratio: float | None = None
    kl: MeanWithInterval | None = None  # nats per token; needs sketches, as the next two do
    baseline_kl: MeanWithInterval | None = None  # with a reference run only
    top1_agreement: float | None = None


@dataclass(frozen=True)
class Evidence:
    """Everything about a group of items that its verdict depends on."""

    statistics: PairedStatistics
    candidate_beats_chance: bool
    likelihood_loss: Estimate | None  # nats per byte; positive if the candidate predicts worse
    divergences: Estimates  # empty in the prompted format and across checkpoints
    increases: Estimates  # over the baseline's divergences; empty without a reference run


@dataclass(frozen=True)
class PairedItems:
    """The aligned items of two runs. The divergences share an origin: the baseline or reference."""

    baseline: ScoredItems
    candidate: ScoredItems
    divergence: ItemDivergence | None
    baseline_divergence: ItemDivergence | None

    def collect_evidence(self, group: ItemGroup) -> Evidence:
        divergences = self.divergence.estimate_measures(group) if self.divergence else {}
        increases: Estimates = {}
        if self.divergence and self.baseline_divergence:
            increases = self.divergence.estimate_increases(self.baseline_divergence, group)
        return Evidence(
            self._compute_statistics(group, divergences),
            self.candidate.beats_chance(group),
            self._estimate_likelihood_loss(group),
            {name: divergences[name] for name in increases or divergences},
            increases,
        )

    def _compute_statistics(self, group: ItemGroup, divergences: Estimates) -> PairedStatistics:
        baseline_bits, candidate_bits = (
            items.likelihoods.compute_bits_per_byte(group.indices, group.design)
            if items.likelihoods
            else None
            for items in (self.baseline, self.candidate)
        )
        statistics = PairedStatistics(
            item_count=len(group.indices),
            accuracy_change=self._compare_accuracy(group) if self.baseline.is_labelled else None,
            response_changes=None if self.baseline.likelihoods else self._compare_responses(group),
            bits_per_byte=candidate_bits,
            baseline_bits_per_byte=baseline_bits,
        )
        if not self.divergence:
            return statistics
        baseline = self.baseline_divergence
        return msgspec.structs.replace(
            statistics,
            drift=self.divergence.compute_drift(group),
            perplexity_ratio=self.divergence.compute_perplexity_ratio(group),
            kl=_summarize_kl(divergences),
            baseline_kl=_summarize_kl(baseline.estimate_measures(group)) if baseline else None,
            top1_agreement=self.divergence.compute_top1_agreement(group),
        )

    def _compare_accuracy(self, group: ItemGroup) -> AccuracyChange:
        indices, design = group.indices, group.design
        baseline_correct = self.baseline.flags.correct[indices]
        candidate_correct = self.candidate.flags.correct[indices]
        differences = candidate_correct.astype(int) - baseline_correct
        loss_count, gain_count = int((differences < 0).sum()), int((differences > 0).sum())
        design_effect = design.compute_design_effect(differences)
        is_changed = self.baseline.predictions[indices] != self.candidate.predictions[indices]
        return AccuracyChange(
            baseline_accuracy=to_percent(design.compute_mean(baseline_correct)),
            candidate_accuracy=to_percent(design.compute_mean(candidate_correct)),
            difference=to_percent(design.compute_mean(differences)),
            interval=list(map(to_percent, design.compute_difference_interval(differences))),
            loss_count=loss_count,
            gain_count=gain_count,
            changed_prediction_count=int(is_changed.sum()),
            mcnemar_p=compute_mcnemar_p(
                round(loss_count / design_effect), round(gain_count / design_effect)
            ),
        )

    def _compare_responses(self, group: ItemGroup) -> ResponseChanges:
        baseline, candidate = self.baseline, self.candidate
        was_parsed = baseline.predictions[group.indices] >= 0
        is_parsed = candidate.predictions[group.indices] >= 0
        return ResponseChanges(
            changed_count=sum(
                baseline.records[index].response != candidate.records[index].response
                for index in group.indices.tolist()
            ),
            newly_unparsed_count=int(np.sum(was_parsed & ~is_parsed)),
            newly_parsed_count=int(np.sum(is_parsed & ~was_parsed)),
        )

    def _estimate_likelihood_loss(self, group: ItemGroup) -> Estimate | None:
        baseline, candidate = self.baseline.likelihoods, self.candidate.likelihoods
        if not baseline or not candidate:
            return None
        losses = (
            candidate.negative_log_likelihoods[group.indices]
            - baseline.negative_log_likelihoods[group.indices]
        )
        return group.design.estimate_ratio(losses, baseline.byte_counts[group.indices])


def _summarize_kl(divergences: Estimates) -> MeanWithInterval | None:
    if not (kl := divergences.get("kl")):
        return None
    return MeanWithInterval(kl.mean, [kl.compute_lower_bound(), kl.compute_upper_bound()])
