"""Properties of grids and of bucketed sizes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.engine.batched.grid import build_prefill_grid
from gpiqa_ort.engine.batched.limits import BatchLimits, round_up_token_count, round_up_width

ROWS = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=6), st.booleans())


@given(st.lists(ROWS, min_size=1, max_size=6))
def test_each_token_stands_for_one_prefix_and_shared_prefixes_are_not_repeated(rows):
    sequences, shares_prefix = zip(*rows, strict=True)
    grid = build_prefill_grid(list(map(np.int32, sequences)), (8, 7), 0, shares_prefix)
    prefixes, new_count = {}, 0
    for row, sequence in enumerate(sequences):
        indices = grid.token_indices[row]
        assert grid.token_ids[indices[: len(sequence)]].tolist() == sequence
        assert set(indices[len(sequence) :]) == {indices[len(sequence) - 1]}
        previous = sequences[row - 1] if row and shares_prefix[row] else []
        for end in range(1, len(sequence) + 1):
            assert prefixes.setdefault(indices[end - 1], sequence[:end]) == sequence[:end]
            new_count += sequence[:end] != previous[:end]
    assert grid.token_indices.flat[grid.cell_indices].tolist() == list(range(new_count))


@given(st.integers(1, 10**5), st.integers(1, 10**5))
def test_buckets_are_monotonic_and_add_bounded_padding(size, context_limit):
    assert size <= round_up_token_count(size) <= round_up_token_count(size + 1)
    assert round_up_token_count(size) <= 1.125 * size
    width = round_up_width(size, context_limit)
    assert size <= width <= round_up_width(size + 1, context_limit)
    assert width <= min(max(16, 1.5 * size), max(size, context_limit))


@given(st.integers(1, 5000), st.integers(1, 4096), st.integers(1, 10**7))
def test_batch_shape_respects_limits(width, max_cells, max_pairs):
    row_count, chunk_width = BatchLimits(max_cells, max_pairs, 1, 1).get_batch_shape(width)
    assert 1 <= row_count * chunk_width <= max(1, min(max_cells, max_pairs // width))
    assert chunk_width == width or row_count == 1
