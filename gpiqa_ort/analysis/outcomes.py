"""Per-item outcomes as arrays: the score of each choice, and the flags that results count."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import field
from numpy.typing import NDArray

from gpiqa_ort.analysis.statistics import Indices, SamplingDesign, Values
from gpiqa_ort.common.iterables import number_occurrences
from gpiqa_ort.evaluation.completion import normalize_scores
from gpiqa_ort.evaluation.records import Record

ChoiceScores = NDArray[np.float64]  # [items, choices]
_MAX_LOG_PERPLEXITY = 700.0  # keeps the perplexity finite, as JSON requires


class OutcomeCounts(msgspec.Struct, frozen=True, omit_defaults=True):
    """Item counts. A count that does not apply to the run's format is None."""

    total: int = field(name="items")
    correct: int = field(name="right")
    incorrect: int = field(name="wrong")
    unparsed: int
    truncated_prompts: int = field(name="cut")
    repeats: int  # items whose content equals that of an earlier item
    ties: int
    calibrated: int = 0  # items that are in the model's calibration text
    # Completion format:
    straddled: int | None = None  # one token spans the boundary of prompt and solution
    # Prompted format:
    truncated_responses: int | None = field(default=None, name="cut_off")
    context_limited: int | None = field(default=None, name="short_of_room")
    extraction_mismatches: int | None = field(default=None, name="readings_differ")


class OutcomeFlags:
    """One boolean array over `records` for each field of `OutcomeCounts`.

    `scores` holds the run's metric, and is None in the prompted format.
    """

    def __init__(self, records: Sequence[Record], scores: ChoiceScores | None) -> None:
        self.correct = np.array([record.correct for record in records])
        unparsed = np.array([record.prediction is None for record in records])
        occurrences = number_occurrences(record.content for record in records)
        self._flags = {
            "total": np.ones_like(self.correct),
            "correct": self.correct,
            "incorrect": ~self.correct & ~unparsed,
            "unparsed": unparsed,
            "truncated_prompts": np.array([record.cut for record in records]),
            "calibrated": np.array([record.calibrated for record in records]),
            "repeats": np.array([occurrence > 0 for _, occurrence in occurrences]),
        }
        if scores is None:
            self._flags |= {
                "ties": np.zeros(len(records), bool),
                "truncated_responses": np.array([record.stop == "limit" for record in records]),
                "context_limited": np.array([record.short_of_room for record in records]),
                "extraction_mismatches": np.array(
                    [record.careful_prediction != record.prediction for record in records]
                ),
            }
        else:
            self._flags |= {
                "ties": (scores == scores.max(1, keepdims=True)).sum(1) > 1,
                "straddled": np.array([record.straddled for record in records]),
            }

    def count_outcomes(self, indices: Indices) -> OutcomeCounts:
        return OutcomeCounts(
            **{name: int(flags[indices].sum()) for name, flags in self._flags.items()}
        )


def compute_choice_scores(
    records: Sequence[Record], metric: str, padding: float = -np.inf
) -> ChoiceScores:
    """Return the scores that `metric` ranks. Items with fewer choices are filled with `padding`."""
    solutions = [solution for record in records for solution in record.solutions]
    logprobs = [logprob for record in records for logprob in record.logprobs or ()]
    choice_counts = np.array([len(record.solutions) for record in records])
    scores = np.full((len(records), choice_counts.max()), padding, float)
    is_choice = np.arange(choice_counts.max()) < choice_counts[:, None]
    scores[is_choice] = normalize_scores(solutions, logprobs, metric)
    return scores


class Likelihoods:
    """The log-probs of completion records, with the sizes that normalize them."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.logprobs = compute_choice_scores(records, "acc", padding=0)
        self.negative_log_likelihoods: Values = -self.logprobs.sum(1)
        self.choice_counts = np.array([len(record.solutions) for record in records], float)
        self.byte_counts = np.array(
            [len("".join(record.solutions).encode()) for record in records], float
        )
        token_counts = np.array([sum(record.scored_tokens or ()) for record in records], float)
        self.token_counts = token_counts if token_counts.all() else None

    def compute_bits_per_byte(self, indices: Indices, design: SamplingDesign) -> float:
        nats = self.negative_log_likelihoods[indices]
        return design.compute_ratio(nats, self.byte_counts[indices]) / math.log(2)

    def compute_nats_per_token(self, indices: Indices, design: SamplingDesign) -> float | None:
        """Return the log of the perplexity, or None if the records have no token counts."""
        if self.token_counts is None:
            return None
        nats = self.negative_log_likelihoods[indices]
        return design.compute_ratio(nats, self.token_counts[indices])


def to_perplexity(nats_per_token: float) -> float:
    return math.exp(min(nats_per_token, _MAX_LOG_PERPLEXITY))
