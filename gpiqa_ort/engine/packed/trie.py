"""Prefix tries of token sequences, in which a shared token is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.engine.interface import Request, RequestGroup, get_common_prefix_length
from gpiqa_ort.engine.slot_ranges import SlotRanges, append_slot_range, truncate_slot_ranges

ZERO_STATE = -1  # the source state of a sequence's first token


@dataclass(slots=True)  # a frozen one takes three times as long to create
class Segment:
    """Consecutive new tokens of one sequence."""

    tokens: Sequence[int]
    start_position: int
    slot_ranges: SlotRanges  # of the whole sequence, up to the last of `tokens`
    # The indices of the recurrent states before and after `tokens`, if the model has any.
    source_state: int = ZERO_STATE
    target_state: int = 0

    def slice_tokens(self, start: int, end: int) -> "Segment":
        """Return the segment of `tokens[start:end]`, which runs after the tokens before it."""
        return Segment(
            self.tokens[start:end],
            self.start_position + start,
            truncate_slot_ranges(self.slot_ranges, self.start_position + end),
            self.target_state if start else self.source_state,
            self.target_state,
        )


@dataclass(frozen=True)
class Trie:
    """Slots are numbered in the order of the segments' tokens."""

    segments: list[Segment]
    slot_count: int
    logit_slots: list[NDArray[np.int32]]  # for each request, the slot before each scored token


def build_trie(requests: Sequence[Request]) -> Trie:
    """In lexicographic order, a sequence shares its longest prefix with its predecessor."""
    segments: list[Segment] = []
    logit_slots: dict[int, NDArray[np.int32]] = {}
    previous_ids = slots = np.zeros(0, np.int32)
    slot_ranges: SlotRanges = []
    slot_count = 0
    order = sorted(range(len(requests)), key=lambda index: requests[index].tokens[:-1].tolist())
    for index in order:
        input_ids = requests[index].tokens[:-1]  # the last token is only a target
        prefix_length = get_common_prefix_length(previous_ids, input_ids)
        if new_count := len(input_ids) - prefix_length:
            slot_ranges = truncate_slot_ranges(slot_ranges, prefix_length)
            append_slot_range(slot_ranges, slot_count, new_count)
            segments.append(Segment(input_ids[prefix_length:].tolist(), prefix_length, slot_ranges))
            new_slots = np.arange(slot_count, slot_count + new_count, dtype=np.int32)
            slots = np.concatenate([slots[:prefix_length], new_slots])
            previous_ids, slot_count = input_ids, slot_count + new_count
        logit_slots[index] = slots[requests[index].start - 1 : len(input_ids)]
    return Trie(segments, slot_count, [logit_slots[index] for index in range(len(requests))])


def assign_states(segments: Sequence[Segment]) -> tuple[list[Segment], int]:
    """Split the `segments` of a trie at its forks, and give each part its recurrent states.

    Return the parts, and the number of states, which is at most the number of `segments`. The last
    child of a fork updates the fork's state in place, and every other child works on a copy.
    """
    # A stack of the positions at which later segments branch off. State i holds the i-th of them.
    pending: list[int] = []
    reversed_parts = []
    for segment in reversed(segments):
        start, end = segment.start_position, len(segment.tokens)
        fork_offsets = [0]
        while pending and pending[-1] > start:
            fork_offsets.insert(1, pending.pop() - start)
        target_state = len(pending)
        if start and start not in pending[-1:]:
            pending.append(start)
        source_state = len(pending) - 1 if start else ZERO_STATE
        for depth, offset in reversed(list(enumerate(fork_offsets))):
            if offset < end:
                part = segment.slice_tokens(offset, end)
                source = target_state + depth - 1 if depth else source_state
                reversed_parts.append(
                    replace(part, source_state=source, target_state=target_state + depth)
                )
                end = offset
    return reversed_parts[::-1], 1 + max(part.target_state for part in reversed_parts)


def estimate_slot_count(group: RequestGroup) -> int:
    """Return an upper bound on the slot count of the trie of `group`."""
    first_ids = group[0].tokens[:-1]
    other_ids = (request.tokens[:-1] for request in group[1:])
    return len(first_ids) + sum(
        len(input_ids) - get_common_prefix_length(first_ids, input_ids) for input_ids in other_ids
    )


def iter_batches(
    order: Sequence[int], sizes: Sequence[int], max_batch_size: int, worker_count: int = 1
) -> Iterator[list[int]]:
    """Split `order` into batches whose `sizes` sum to at most `max_batch_size`.

    A larger element forms its own batch. The last batches shrink, so that the workers finish
    together.
    """
    batch: list[int] = []
    batch_size, remaining_size = 0, sum(sizes)
    for index in order:
        size_limit = min(max_batch_size, max(remaining_size // worker_count, max_batch_size // 4))
        if batch and batch_size + sizes[index] > size_limit:
            yield batch
            batch, batch_size, remaining_size = [], 0, remaining_size - batch_size
        batch.append(index)
        batch_size += sizes[index]
    if batch:
        yield batch


def split_into_steps(segments: Sequence[Segment], max_step_tokens: int) -> Iterator[list[Segment]]:
    """Yield the segments of each forward pass, splitting a segment at a step boundary."""
    step: list[Segment] = []
    token_budget = max_step_tokens
    for segment in segments:
        offset = 0
        while offset < len(segment.tokens):
            count = min(token_budget, len(segment.tokens) - offset)
            step.append(segment.slice_tokens(offset, offset + count))
            offset, token_budget = offset + count, token_budget - count
            if not token_budget:
                yield step
                step, token_budget = [], max_step_tokens
    if step:
        yield step
