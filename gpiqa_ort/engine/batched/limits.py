"""Batch sizes that fit a memory budget, and the buckets that keep the number of shapes small."""

from dataclasses import dataclass

import numpy as np

from gpiqa_ort.graph.batching.layout import BatchedLayout

MAX_TENSOR_ELEMENTS = 2**31 - 1  # many GPU kernels use int32 offsets
_MIN_WIDTH = 16
_WIDTHS_PER_OCTAVE = 2  # padding costs only in attention, so these buckets are coarse
_TOKEN_COUNTS_PER_OCTAVE = 8
_ACTIVATION_BYTES_PER_CHANNEL = 128  # the widest tensors of a layer, with the arena's overhead
_BYTES_PER_LOGIT = 24  # the logits and their float32 intermediates
_BYTES_PER_ATTENTION_SCORE = 16  # the scores, the masked scores, their softmax, and the overhead
_BUDGET_PARTS = 8  # tokens, logits and attention scores take up to one part each


def round_up_to_bucket(size: int, buckets_per_octave: int) -> int:
    """Round `size` up, so that each doubling has `buckets_per_octave` distinct results."""
    step = max(1, (1 << (size - 1).bit_length()) // (2 * buckets_per_octave))
    return -(-size // step) * step


def round_up_width(length: int, context_limit: int) -> int:
    """Return the bucket of a sequence length. No position beyond `context_limit` is valid."""
    width = round_up_to_bucket(max(length, _MIN_WIDTH), _WIDTHS_PER_OCTAVE)
    return max(length, min(width, context_limit))


def round_up_token_count(token_count: int) -> int:
    return round_up_to_bucket(token_count, _TOKEN_COUNTS_PER_OCTAVE)


@dataclass(frozen=True)
class BatchLimits:
    max_cells: int  # sequences * width, in one call of the body
    max_attention_pairs: int  # sequences * width * total length
    max_logit_rows: int  # in one call of the head
    max_sequence_count: int  # that are decoded together

    def halve(self) -> "BatchLimits":
        return BatchLimits(*(max(1, limit // 2) for limit in vars(self).values()))

    def get_batch_shape(self, width: int) -> tuple[int, int]:
        """Return the most sequences of `width` in a batch, and the width of one call.

        A sequence that exceeds the limits is alone in its batch, and takes several calls.
        """
        cell_count = max(1, min(self.max_cells, self.max_attention_pairs // width))
        if cell_count < width:
            return 1, 1 << cell_count.bit_length() - 1
        sequence_count = cell_count // width
        return max(1, sequence_count & ~1), width  # an even count keeps pairs of choices together


# Beyond these sizes, larger batches are no faster.
HOST_LIMITS = BatchLimits(1024, 1 << 21, 64, 64)
DEVICE_LIMITS = BatchLimits(32768, 1 << 26, 4096, 1024)


def get_cache_bytes_per_token(layout: BatchedLayout) -> int:
    element_count = len(layout.cache_names) * layout.kv_head_count * layout.head_size
    return element_count * np.dtype(layout.cache_dtype).itemsize


def fit_limits(
    max_limits: BatchLimits, layout: BatchedLayout, memory_budget_bytes: int
) -> tuple[BatchLimits, int]:
    """Return limits that fit `memory_budget_bytes`, and the bytes that remain for the KV cache."""
    activation_bytes = _ACTIVATION_BYTES_PER_CHANNEL * layout.head_count * layout.head_size
    max_logit_rows = min(max_limits.max_logit_rows, MAX_TENSOR_ELEMENTS // layout.vocabulary_size)
    counts, remaining_bytes = [], memory_budget_bytes
    for max_count, unit_bytes in (
        (max_limits.max_cells, activation_bytes + get_cache_bytes_per_token(layout)),
        (max_limits.max_attention_pairs, _BYTES_PER_ATTENTION_SCORE * layout.head_count),
        (max_logit_rows, _BYTES_PER_LOGIT * layout.vocabulary_size),
    ):
        count = max(1, min(max_count, memory_budget_bytes // _BUDGET_PARTS // unit_bytes))
        # Powers of two keep the batches, and thus the rounding, the same when free memory varies.
        counts.append(1 << count.bit_length() - 1)
        remaining_bytes -= counts[-1] * unit_bytes
    max_cells, max_attention_pairs, max_logit_rows = counts
    limits = BatchLimits(
        max_cells, max_attention_pairs, max_logit_rows, max_limits.max_sequence_count
    )
    return limits, remaining_bytes
