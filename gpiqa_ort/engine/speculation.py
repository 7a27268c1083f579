"""Drafts for speculative decoding, by prompt lookup (Saxena, 2023), independent of any model.

A draft repeats what followed an earlier occurrence of a sequence's last tokens. A draft token is
accepted only if it equals the token sampled at its position, so drafts never change a completion.
"""

import statistics
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from gpiqa_ort.engine.scheduler import SequenceState

MAX_DRAFT_TOKENS = 7
# The prior acceptance rate after a match of 1, 2, ... tokens. Longer matches share the last rate.
_PRIOR_ACCEPTANCE_RATES = (0.2, 0.4, 0.5, 0.65, 0.7, 0.7, 0.75, 0.8)
_PRIOR_SAMPLE_COUNT = 8
_MAX_SAMPLE_COUNT = 128  # from this count on, a rate is an exponential moving average
_MAX_MATCH_LENGTH = len(_PRIOR_ACCEPTANCE_RATES)
_PRIOR_FIXED_COST = 2.0
# These bound the effect of timing noise. The minimum keeps the most likely drafts of a single
# sequence, without which its row count would never vary and a wrong estimate would persist.
_MIN_FIXED_COST, _MAX_FIXED_COST = 0.5, 16.0
_MIN_SLOPE_COUNT = 5


class StepCostModel:
    """Fits `seconds = fixed + slope * row_count` to recent steps, with medians to reject noise."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, float]] = deque(maxlen=5)
        self._slopes: deque[float] = deque(maxlen=31)

    def add_step(self, row_count: int, seconds: float) -> None:
        if self._steps and (row_difference := row_count - self._steps[-1][0]):
            self._slopes.append((seconds - self._steps[-1][1]) / row_difference)
        self._steps.append((row_count, seconds))

    def estimate_fixed_cost(self) -> float:
        """Return `fixed / slope`, a step's fixed cost in rows. It is low if compute-bound."""
        if len(self._slopes) < _MIN_SLOPE_COUNT:
            return _PRIOR_FIXED_COST
        if (slope := statistics.median(self._slopes)) <= 0:
            return _PRIOR_FIXED_COST
        fixed_cost = statistics.median(seconds / slope - rows for rows, seconds in self._steps)
        return min(max(fixed_cost, _MIN_FIXED_COST), _MAX_FIXED_COST)


@dataclass(slots=True)
class _Lookup:
    text: str = ""  # one character per token, so that `str.rfind` searches for n-grams
    match_length: int = 0
    continuation: Sequence[int] = ()  # predicts the tokens after `text`


class NgramDrafter:
    """Proposes drafts, and learns their acceptance rates from the tokens that follow."""

    def __init__(self) -> None:
        self._lookups: dict[int, _Lookup] = {}
        self._rates = list(_PRIOR_ACCEPTANCE_RATES)
        self._sample_counts = [_PRIOR_SAMPLE_COUNT] * _MAX_MATCH_LENGTH

    def propose_drafts(
        self, sequences: Sequence[SequenceState], max_lengths: Sequence[int], fixed_cost: float
    ) -> list[Sequence[int]]:
        """Return the drafts that maximize the expected tokens per unit of cost of one step.

        The step costs `fixed_cost`, plus 1 for each sequence and for each draft token.
        """
        lookups = [self._update_lookup(sequence) for sequence in sequences]
        token_count, cost = float(len(sequences)), fixed_cost + len(sequences)
        candidates = []
        for index, (lookup, max_length) in enumerate(zip(lookups, max_lengths, strict=True)):
            probability = 1.0
            for offset in range(min(max_length, len(lookup.continuation))):
                probability *= self._rates[_get_rate_index(lookup.match_length + offset)]
                if probability * cost <= token_count:
                    break
                candidates.append((probability, index))
        lengths = [0] * len(sequences)
        for probability, index in sorted(candidates, reverse=True):
            if probability * cost <= token_count:
                break
            lengths[index] += 1
            token_count, cost = token_count + probability, cost + 1
        return [
            lookup.continuation[:length] for lookup, length in zip(lookups, lengths, strict=True)
        ]

    def can_reduce_cost(self, sequence_count: int, fixed_cost: float) -> bool:
        """Return False if `propose_drafts` would draft nothing, even for the best match."""
        return max(self._rates) * (fixed_cost + sequence_count) > sequence_count

    def observe_sequence(self, sequence: SequenceState) -> None:
        """Learn the acceptance rates from `sequence` in a step that has no drafts."""
        self._update_lookup(sequence)

    def remove_sequence(self, prompt_index: int) -> None:
        self._lookups.pop(prompt_index, None)

    def _update_lookup(self, sequence: SequenceState) -> _Lookup:
        """Find the latest of the longest earlier matches of the last tokens of `sequence`."""
        previous = self._lookups.get(sequence.prompt_index) or _Lookup()
        new_tokens = sequence.tokens[len(previous.text) :]
        self._update_rates(previous, new_tokens)
        text = previous.text + "".join([chr(token % sys.maxunicode) for token in new_tokens])
        match_length, match_end = 0, len(text) - 1
        while match_length < _MAX_MATCH_LENGTH:
            if (start := text.rfind(text[-match_length - 1 :], 0, match_end)) < 0:
                break
            match_length += 1
            match_end = start + match_length
        following = (
            sequence.tokens[match_end : match_end + MAX_DRAFT_TOKENS] if match_length else []
        )
        # A match near the end predicts a repetition.
        continuation = (following * MAX_DRAFT_TOKENS)[:MAX_DRAFT_TOKENS]
        lookup = self._lookups[sequence.prompt_index] = _Lookup(text, match_length, continuation)
        return lookup

    def _update_rates(self, lookup: _Lookup, new_tokens: Sequence[int]) -> None:
        """Predictions count even if they were not drafted, so a low rate can recover."""
        for offset, (predicted, actual) in enumerate(
            zip(lookup.continuation, new_tokens, strict=False)
        ):
            index = _get_rate_index(lookup.match_length + offset)
            self._sample_counts[index] = min(self._sample_counts[index] + 1, _MAX_SAMPLE_COUNT)
            error = (predicted == actual) - self._rates[index]
            self._rates[index] += error / self._sample_counts[index]
            if predicted != actual:
                break


def _get_rate_index(match_length: int) -> int:
    return min(match_length, _MAX_MATCH_LENGTH) - 1
