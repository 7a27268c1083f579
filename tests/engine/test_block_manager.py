"""KV cache allocation, with no model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.engine.block_manager import BlockManager, count_blocks
from gpiqa_ort.engine.interface import Prompt
from gpiqa_ort.engine.scheduler import create_sequence

OPERATIONS = st.lists(
    st.tuples(st.sampled_from(["run", "run", "run", "free"]), st.integers(0, 3), st.integers(1, 9)),
    min_size=20,
    max_size=80,
)


def make_sequence(prompt_index, token_count):
    return create_sequence(prompt_index, Prompt(np.zeros(token_count, np.int32), 1, (0,)), [])


def expand_slot_ranges(slot_ranges):
    pairs = zip(slot_ranges[::2], slot_ranges[1::2], strict=True)
    return [slot for first_slot, length in pairs for slot in range(first_slot, first_slot + length)]


def test_slots_follow_prefix_and_reuse_lowest_free_block():
    manager = BlockManager(block_count=8, prefix_length=3, block_size=4)
    first, second, third = make_sequence(0, 5), make_sequence(1, 5), make_sequence(2, 12)
    assert manager.allocate(first) and manager.allocate(second)
    assert first.computed_token_count == 3
    assert manager.assign_slots(first, 2) == [0, 3, 4, 2]
    assert manager.assign_slots(second, 2) == [0, 3, 8, 2]
    manager.free(first)
    assert manager.allocate(third)
    assert manager.assign_slots(third, 9) == [0, 3, 4, 4, 12, 5]


def test_allocate_reserves_one_block_per_running_sequence():
    manager = BlockManager(block_count=4, prefix_length=0, block_size=4)
    assert manager.allocate(make_sequence(0, 4))
    assert not manager.allocate(make_sequence(1, 9))
    assert manager.free_block_count == 3
    assert manager.allocate(make_sequence(1, 8))


def test_append_slot_fails_only_at_block_boundary_of_full_cache():
    manager, sequence = BlockManager(2, prefix_length=0, block_size=2), make_sequence(0, 1)
    assert manager.allocate(sequence)
    results = []
    for _ in range(4):
        sequence.tokens.append(0)
        results.append((manager.append_slot(sequence), manager.free_block_count))
    assert results == [(True, 1), (True, 0), (True, 0), (False, 0)]


@given(OPERATIONS, st.integers(1, 12), st.integers(0, 6), st.integers(1, 5))
def test_slots_are_stable_disjoint_and_never_leaked(
    operations, capacity, prefix_length, block_size
):
    block_count = count_blocks(prefix_length, block_size) + capacity
    manager = BlockManager(block_count, prefix_length, block_size)
    sequences, slots, peak_count = {}, {}, 0
    for operation, index, token_count in operations:
        sequence = sequences.get(index)
        if sequence is None:
            sequence = make_sequence(index, prefix_length + token_count)
            if manager.allocate(sequence):
                sequences[index], slots[index] = sequence, list(range(prefix_length))
        elif operation == "free" or not manager.append_slot(sequence):
            manager.free(sequence)
            del sequences[index], slots[index]
        else:
            token_count = min(token_count, sequence.pending_token_count)
            assigned_slots = expand_slot_ranges(manager.assign_slots(sequence, token_count))
            assert assigned_slots[:-token_count] == slots[index]
            slots[index] = assigned_slots
            sequence.computed_token_count += token_count
            if not sequence.pending_token_count:
                sequence.tokens.append(0)
        private_slots = [slot for values in slots.values() for slot in values[prefix_length:]]
        assert len(set(private_slots)) == len(private_slots)
        assert all(prefix_length <= slot < block_count * block_size for slot in private_slots)
        state_indices = set(map(manager.get_state_index, sequences.values()))
        peak_count = max(peak_count, len(sequences))
        assert len(state_indices) == len(sequences) and state_indices <= set(range(peak_count))
    for sequence in sequences.values():
        manager.free(sequence)
    assert manager.free_block_count == capacity
