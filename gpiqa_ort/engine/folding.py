"""The first stage of a sketch, which engines compute: one distribution folded into buckets.

The vocabulary is split into blocks of BUCKET_COUNT token IDs. The fold of a distribution is the sum
of its blocks of square-rooted probabilities, each multiplied by a pseudorandom sign. The hash and
the constants are part of the run format (docs/formats.md).
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpiqa_ort.engine.interface import Request

BUCKET_COUNT = 256  # equals FOLD_BUCKET_COUNT in kernels.h
_SIGN_OFFSET_COUNT = 1 << 16

Seeds = NDArray[np.uint32]


def hash_uint32(values: NDArray[np.uint32]) -> Seeds:
    """Apply the 32-bit finalizer of MurmurHash3 to each element."""
    values = (values ^ values >> 16) * np.uint32(0x85EBCA6B)
    values = (values ^ values >> 13) * np.uint32(0xC2B2AE35)
    values ^= values >> 16
    return values


def get_signs(seeds: Seeds, sign_count: int) -> NDArray[np.float32]:
    """Return [len(seeds), sign_count] signs. A larger `sign_count` only appends columns."""
    return _create_sign_windows(sign_count)[get_sign_offsets(seeds)]


def get_sign_offsets(seeds: Seeds) -> Seeds:
    """Return the index in the sign table at which the signs of each seed start."""
    return seeds % _SIGN_OFFSET_COUNT


@functools.cache
def create_sign_table(sign_count: int) -> NDArray[np.float32]:
    hashes = hash_uint32(np.arange(_SIGN_OFFSET_COUNT + sign_count, dtype=np.uint32))
    return 1 - 2 * (hashes >> 31).astype(np.float32)


@functools.cache
def _create_sign_windows(sign_count: int) -> NDArray[np.float32]:
    return sliding_window_view(create_sign_table(sign_count), sign_count)


def compute_context_keys(requests: Sequence[Request]) -> NDArray[np.uint32]:
    """Return a key for each scored token of `requests` that depends only on its context.

    Sequences with a common prefix can therefore share the folds of that prefix.
    """
    return np.concatenate(
        [
            (request.tokens[:-1] + 1).cumsum(dtype=np.uint32)[request.start - 1 :]
            for request in requests
        ]
    )


def get_block_signs(context_keys: NDArray[np.uint32], vocabulary_size: int) -> NDArray[np.float32]:
    """Return the sign of each block of the vocabulary, for each of `context_keys`."""
    return get_signs(hash_uint32(context_keys), -(-vocabulary_size // BUCKET_COUNT))
