"""One run's records of one collection, as the per-item arrays that comparisons use."""

from collections.abc import Sequence

import numpy as np

from gpiqa_ort.analysis.chance import compute_chances
from gpiqa_ort.analysis.grouping import ItemGroup
from gpiqa_ort.analysis.outcomes import (
    ChoiceScores,
    Likelihoods,
    OutcomeFlags,
    compute_choice_scores,
)
from gpiqa_ort.analysis.statistics import Indices, Values
from gpiqa_ort.evaluation.records import Record
from gpiqa_ort.evaluation.settings import Scoring


class ScoredItems:
    """An item's margin is the score of its correct choice minus the best score of the others."""

    def __init__(self, records: Sequence[Record], scoring: Scoring) -> None:
        self.records = records
        self.is_labelled = records[0].collection != "text"
        self.likelihoods: Likelihoods | None = None  # None in the prompted format
        self.margins: Values | None = None  # None in the prompted format and for text
        scores = None
        if scoring.format == "completion":
            self.likelihoods = Likelihoods(records)
            scores = compute_choice_scores(records, scoring.metric)
            if self.is_labelled:
                labels = np.array([record.label for record in records])
                self.margins = _compute_margins(scores, labels)
        self.flags = OutcomeFlags(records, scores)
        self.chances = compute_chances(records)
        self.predictions = np.array(
            [-1 if record.prediction is None else record.prediction for record in records]
        )

    def beats_chance(self, group: ItemGroup) -> bool:
        """Return whether the 95% interval of the accuracy is above that of uniform guessing."""
        lower_bound, _ = group.design.compute_proportion_interval(self.flags.correct[group.indices])
        return lower_bound > group.design.compute_mean(self.chances[group.indices])


def _compute_margins(scores: ChoiceScores, labels: Indices) -> Values:
    is_label = np.arange(scores.shape[1]) == labels[:, None]
    margins: Values = scores[is_label] - np.where(is_label, -np.inf, scores).max(1)
    return margins
