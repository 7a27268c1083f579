"""Allocation of a paged KV cache in fixed-size blocks, independent of any model."""

import heapq
from dataclasses import dataclass

from gpiqa_ort.engine.scheduler import SequenceState
from gpiqa_ort.engine.slot_ranges import SlotRanges, append_slot_range, truncate_slot_ranges

BLOCK_SIZE = 64  # slots


def count_blocks(slot_count: int, block_size: int = BLOCK_SIZE) -> int:
    return -(-slot_count // block_size)


@dataclass
class _BlockTable:
    block_ids: list[int]
    slot_ranges: SlotRanges  # of the tokens scheduled so far
    position_count: int  # that `slot_ranges` cover
    state_index: int  # of the sequence's recurrent state, if the model has any


class BlockManager:
    """A KVCacheManager. The first blocks hold `prefix_length` tokens that all sequences share."""

    def __init__(self, block_count: int, prefix_length: int, block_size: int = BLOCK_SIZE) -> None:
        self._prefix_length, self._block_size = prefix_length, block_size
        # A min-heap: reusing the lowest ids keeps the resident part of the KV cache small.
        self._free_block_ids = list(range(count_blocks(prefix_length, block_size), block_count))
        self._free_state_indices: list[int] = []
        self._block_tables: dict[int, _BlockTable] = {}

    @property
    def free_block_count(self) -> int:
        return len(self._free_block_ids)

    def allocate(self, sequence: SequenceState) -> bool:
        block_count = count_blocks(len(sequence.tokens) - self._prefix_length, self._block_size)
        # Reserve a block for each running sequence, or `sequence` would be preempted at once.
        if block_count + len(self._block_tables) > self.free_block_count:
            return False
        block_ids = [heapq.heappop(self._free_block_ids) for _ in range(block_count)]
        prefix_ranges = [0, self._prefix_length] if self._prefix_length else []
        free_states = self._free_state_indices
        state_index = free_states.pop() if free_states else len(self._block_tables)
        self._block_tables[sequence.prompt_index] = _BlockTable(
            block_ids, prefix_ranges, self._prefix_length, state_index
        )
        sequence.computed_token_count = self._prefix_length
        return True

    def append_slot(self, sequence: SequenceState) -> bool:
        block_ids = self._block_tables[sequence.prompt_index].block_ids
        if len(sequence.tokens) - self._prefix_length > len(block_ids) * self._block_size:
            if not self._free_block_ids:
                return False
            block_ids.append(heapq.heappop(self._free_block_ids))
        return True

    def count_spare_slots(self, sequence: SequenceState) -> int:
        """Return the number of slots in the blocks of `sequence` after that of its last token."""
        slot_count = len(self._block_tables[sequence.prompt_index].block_ids) * self._block_size
        return self._prefix_length + slot_count - len(sequence.tokens)

    def free(self, sequence: SequenceState) -> None:
        table = self._block_tables.pop(sequence.prompt_index)
        self._free_state_indices.append(table.state_index)
        for block_id in table.block_ids:
            heapq.heappush(self._free_block_ids, block_id)

    def get_state_index(self, sequence: SequenceState) -> int:
        """Return an index that only `sequence` has, below the peak count of allocated sequences."""
        return self._block_tables[sequence.prompt_index].state_index

    def assign_slots(self, sequence: SequenceState, token_count: int) -> SlotRanges:
        """Map the next `token_count` positions to slots, and return all ranges of `sequence`.

        Call it once for each scheduled chunk. Threads may call it for distinct sequences.
        """
        table, block_size = self._block_tables[sequence.prompt_index], self._block_size
        if table.position_count > sequence.computed_token_count:  # draft tokens were rejected
            table.slot_ranges = truncate_slot_ranges(
                table.slot_ranges, sequence.computed_token_count
            )
        table.position_count = sequence.computed_token_count + token_count
        start = sequence.computed_token_count - self._prefix_length
        end = start + token_count
        while start < end:
            table_index, offset = divmod(start, block_size)
            length = min(block_size - offset, end - start)
            first_slot = table.block_ids[table_index] * block_size + offset
            append_slot_range(table.slot_ranges, first_slot, length)
            start += length
        return table.slot_ranges
