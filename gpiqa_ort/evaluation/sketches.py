"""Sketches of an item's next-token distributions, and the divergence between two runs' sketches.

A sketch is a random projection of the square roots of the probabilities at all scored tokens. The
projection depends only on the item's tokens, so the distance between two runs' sketches estimates
the Hellinger distance between their distributions. docs/formats.md specifies the encoding.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.engine.folding import BUCKET_COUNT, get_signs, hash_uint32
from gpiqa_ort.engine.interface import Distributions, Request
from gpiqa_ort.evaluation.records import Record

TEXT_SEGMENT_COUNT = 4  # a text may be the only item of its run, so its sketch is larger
_STORED_TYPE = np.dtype("<f2")
_ITEMS_PER_ENCODING = 8  # their folds fit in the CPU caches
_RECORDS_PER_CHUNK = 1024  # bounds the memory of decoded sketches
_MIN_AFFINITY = 0.05  # a smaller Bhattacharyya coefficient is within the noise of one sketch


class SketchFields(TypedDict):
    """The fields of a Record that hold its sketch."""

    tokens_digest: int
    sketch: bytes
    top_tokens: bytes


@dataclass(frozen=True)
class ItemDivergences:
    """One element per item. Divide sums over items to get means per token."""

    kl_sums: NDArray[np.float64]  # in nats, summed over the item's scored tokens
    top1_match_counts: NDArray[np.int64]
    token_counts: NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class SketchInput:
    """One item. `distributions` has a row for each scored token of `requests`, in order."""

    requests: Sequence[Request]
    distributions: Sequence[Distributions]
    segment_count: int


def encode_sketches(items: Sequence[SketchInput]) -> Iterator[SketchFields]:
    """Encode several items in each NumPy call, whose overhead would exceed the work on one."""
    for start in range(0, len(items), _ITEMS_PER_ENCODING):
        yield from _encode_chunk(items[start : start + _ITEMS_PER_ENCODING])


def _encode_chunk(items: Sequence[SketchInput]) -> Iterator[SketchFields]:
    distributions = Distributions.concatenate(
        [part for item in items for part in item.distributions]
    )
    digests = [_compute_tokens_digest(item.requests) for item in items]
    counts = [sum(len(part.folds) for part in item.distributions) for item in items]
    bounds = np.cumsum([0, *counts])
    rows = np.arange(bounds[-1])
    # A seed hashes the item's digest plus the token's index in the item, modulo 2**32.
    seeds = hash_uint32((rows + np.repeat(digests - bounds[:-1], counts)).astype(np.uint32))

    # The rotation spreads tokens that are likely at many positions over all buckets.
    terms = _get_rotations(distributions.folds)[rows, seeds >> 24]
    terms *= get_signs(seeds, BUCKET_COUNT)
    token_ids = distributions.top_token_ids.astype(np.uint32)
    fingerprints = (token_ids + hash_uint32(seeds + token_ids // BUCKET_COUNT)).astype(np.uint8)
    spans = itertools.pairwise(bounds.tolist())
    for item, digest, (start, end) in zip(items, digests, spans, strict=True):
        step = item.segment_count
        segments = [terms[start + index : end : step].sum(axis=0) for index in range(step)]
        yield SketchFields(
            tokens_digest=digest,
            sketch=np.array(segments, _STORED_TYPE).tobytes(),
            top_tokens=fingerprints[start:end].tobytes(),
        )


def _compute_tokens_digest(requests: Sequence[Request]) -> int:
    hasher = xxhash.xxh32()
    for request in requests:
        hasher.update(struct.pack("<2i", request.start, len(request.tokens)))
        hasher.update(request.tokens.astype("<i4", copy=False).tobytes())
    return hasher.intdigest()


def _get_rotations(folds: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return a view whose element [row, shift] is `folds[row]` rotated left by `shift`.

    It equals numpy's sliding_window_view, whose checks take a fifth of the time of a sketch.
    """
    doubled = np.ascontiguousarray(np.concatenate([folds, folds], axis=1))
    shape, strides = (len(folds), BUCKET_COUNT, BUCKET_COUNT), (*doubled.strides, doubled.itemsize)
    return np.ndarray(shape, doubled.dtype, doubled, strides=strides)


def compare_sketches(
    baseline: Sequence[Record], candidate: Sequence[Record]
) -> ItemDivergences | None:
    """Compare aligned records. Return None if one has no sketch or if a pair's tokens differ."""
    if not all(
        first.sketch
        and first.tokens_digest == second.tokens_digest
        and len(first.sketch) == len(second.sketch)
        and len(first.top_tokens) == len(second.top_tokens)
        for first, second in zip(baseline, candidate, strict=True)
    ):
        return None
    squared_distances = np.empty(len(baseline))
    match_counts = np.empty(len(baseline), np.int64)
    for start in range(0, len(baseline), _RECORDS_PER_CHUNK):
        chunk = slice(start, start + _RECORDS_PER_CHUNK)
        squared_distances[chunk] = _compute_squared_distances(baseline[chunk], candidate[chunk])
        match_counts[chunk] = _count_top_token_matches(baseline[chunk], candidate[chunk])
    if not (is_finite := np.isfinite(squared_distances)).all():
        raise GpiqaError(
            f"{baseline[int(is_finite.argmin())]}: a run's sketch is damaged (it is not finite); "
            "restore its items.jsonl"
        )
    token_counts = np.array([len(record.top_tokens) for record in baseline], np.int64)
    # -4 log of the Bhattacharyya coefficient equals KL for small changes, and for Gaussian noise
    # in the logits of a flat distribution. The squared distance alone saturates.
    affinities = np.maximum(1 - squared_distances / (2 * token_counts), _MIN_AFFINITY)
    return ItemDivergences(4 * np.log(1 / affinities) * token_counts, match_counts, token_counts)


def _compute_squared_distances(
    baseline: Sequence[Record], candidate: Sequence[Record]
) -> NDArray[np.float32]:
    first, second = (
        np.frombuffer(b"".join([record.sketch for record in records]), _STORED_TYPE)
        for records in (baseline, candidate)
    )
    with np.errstate(invalid="ignore"):
        differences = np.subtract(first, second, dtype=np.float32)
    sizes = np.array([len(record.sketch) for record in baseline]) // _STORED_TYPE.itemsize
    return np.add.reduceat(np.square(differences), sizes.cumsum() - sizes)


def _count_top_token_matches(
    baseline: Sequence[Record], candidate: Sequence[Record]
) -> NDArray[np.int32]:
    first, second = (
        np.frombuffer(b"".join([record.top_tokens for record in records]), np.uint8)
        for records in (baseline, candidate)
    )
    sizes = np.array([len(record.top_tokens) for record in baseline])
    return np.add.reduceat(first == second, sizes.cumsum() - sizes, dtype=np.int32)
