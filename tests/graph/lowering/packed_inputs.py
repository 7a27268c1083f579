"""Inputs of the lowered graphs."""

import mmap

import numpy as np

from tests.graph.builder import TOKEN_IDS

_SLOT_COUNT = 16


def make_packed_inputs(state):
    """Return the inputs that store `TOKEN_IDS` as one sequence in an empty KV cache."""
    aligned_buffer = mmap.mmap(-1, 4 * state.floats_per_slot * _SLOT_COUNT)
    return {
        "kv_cache": np.frombuffer(aligned_buffer, np.float32).reshape(-1, _SLOT_COUNT),
        "segments": np.int32([[TOKEN_IDS.size, 1]]),
        "slot_ranges": np.int32([[0, TOKEN_IDS.size]]),
    }
