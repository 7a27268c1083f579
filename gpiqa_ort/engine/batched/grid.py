"""A batch as a right-padded grid of sequences, and as one row of its distinct tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.engine.interface import TokenIds

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Grid:
    """The input of one call of the body."""

    token_ids: Indices  # [tokens]
    cell_indices: Indices  # [tokens]: the first cell of the flattened grid that holds each token
    token_indices: Indices  # [sequences, width]: the token in each cell
    past_lengths: Indices  # [sequences]: the position of each sequence's first cell


def build_prefill_grid(
    sequences: Sequence[TokenIds],
    shape: tuple[int, int],
    past_length: int = 0,
    shares_prefix: Sequence[bool] | None = None,
) -> Grid:
    """Lay out the non-empty `sequences`, which follow `past_length` cached tokens.

    A sequence with `shares_prefix` reuses its common prefix with the previous sequence.
    """
    row_count, columns = len(sequences), np.arange(shape[1])
    lengths = np.array([len(sequence) for sequence in sequences])[:, None]
    is_new = columns < lengths
    cells = np.full(is_new.shape, -1, np.int64)
    cells[is_new] = np.concatenate(sequences)
    if shares_prefix is not None:
        is_shared = np.logical_and.accumulate(cells[1:] == cells[:-1], axis=1)
        is_new[1:] &= ~(is_shared & np.array(shares_prefix)[1:, None])

    cell_indices = np.flatnonzero(is_new)
    indices = np.zeros(is_new.shape, np.int64)
    indices[is_new] = np.arange(len(cell_indices))
    indices = np.maximum.accumulate(indices, axis=0)  # a shared cell takes the token above it
    # Padding repeats the last token of its own sequence, because a NaN would cross a causal mask.
    token_indices = np.zeros(shape, np.int64)
    token_indices[:row_count] = np.take_along_axis(indices, np.minimum(columns, lengths - 1), 1)
    return Grid(cells[is_new], cell_indices, token_indices, np.full(shape[0], past_length))


def build_decode_grid(
    token_ids: Sequence[int], positions: Sequence[int], slots: Sequence[int], slot_count: int
) -> Grid:
    """Put one token in each of `slots`. Any other slot must be free: its position 0 is written."""
    cell_indices = np.array(slots, np.int64)
    token_indices = np.zeros((slot_count, 1), np.int64)
    token_indices[cell_indices, 0] = np.arange(len(slots))
    past_lengths = np.zeros(slot_count, np.int64)
    past_lengths[cell_indices] = positions
    return Grid(np.array(token_ids, np.int64), cell_indices, token_indices, past_lengths)
