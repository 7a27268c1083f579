import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpiqa_ort.engine.interface import Request
from gpiqa_ort.engine.packed.trie import (
    ZERO_STATE,
    assign_states,
    build_trie,
    estimate_slot_count,
    split_into_steps,
)

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=8)


@settings(max_examples=300)
@given(SEQUENCES, st.integers(1, 9))
def test_trie_has_one_slot_per_distinct_prefix(sequences, max_step_tokens):
    requests = [Request(np.int32(tokens), 1) for tokens in sequences]
    trie = build_trie(requests)
    kv_cache, slot_prefixes = [], []
    steps = split_into_steps(trie.segments, max_step_tokens)
    for segment in (segment for step in steps for segment in step):
        kv_cache += segment.tokens
        ranges = zip(segment.slot_ranges[::2], segment.slot_ranges[1::2], strict=True)
        context = [token for slot, length in ranges for token in kv_cache[slot : slot + length]]
        positions = range(segment.start_position, len(context))
        slot_prefixes += [tuple(context[: position + 1]) for position in positions]
    expected = [[tuple(tokens[:end]) for end in range(1, len(tokens))] for tokens in sequences]
    assert sorted(slot_prefixes) == sorted({prefix for prefixes in expected for prefix in prefixes})
    assert [[slot_prefixes[slot] for slot in slots] for slots in trie.logit_slots] == expected
    assert len(kv_cache) == trie.slot_count <= estimate_slot_count(requests)


@settings(max_examples=200)
@given(SEQUENCES, st.integers(1, 9))
def test_each_segment_continues_from_the_state_of_its_prefix(sequences, max_step_tokens):
    trie = build_trie([Request(np.int32(tokens), 1) for tokens in sequences])
    segments, state_count = assign_states(trie.segments)
    assert state_count <= len(trie.segments)
    kv_cache, states = [], [None] * state_count
    for step in split_into_steps(segments, max_step_tokens):
        for segment in step:
            kv_cache += segment.tokens
            ranges = zip(segment.slot_ranges[::2], segment.slot_ranges[1::2], strict=True)
            context = [token for slot, length in ranges for token in kv_cache[slot : slot + length]]
            source = [] if segment.source_state == ZERO_STATE else states[segment.source_state]
            assert len(source) == segment.start_position
            assert source + segment.tokens == context
            states[segment.target_state] = context
    assert kv_cache == [token for segment in trie.segments for token in segment.tokens]
