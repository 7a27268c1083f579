"""Compare gpiqa.Attention with NumPy, for any batching and any KV cache slot assignment."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.kernels import get_instruction_sets, get_kv_cache_alignment
from tests.support.ops import compute_log_softmax, make_op_runner

pytestmark = pytest.mark.parametrize("isa", get_instruction_sets(), ids=lambda isa: isa.name)
SLOT_COUNT = 304
KV_CACHE_OFFSET = 5
LAYER_CONFIGS = st.fixed_dictionaries(
    {
        "kv_num_heads": st.integers(1, 3),
        "queries_per_kv": st.sampled_from([1, 2, 3, 7]),
        "head_size": st.sampled_from([2, 10, 16, 24, 64, 80, 128]),
        "rotary_fraction": st.sampled_from([0, 0.25, 1]),
        "rotary_interleaved": st.integers(0, 1),
        "sliding_window": st.sampled_from([0, 0, 1, 5, 33, 130]),
        "softcap": st.sampled_from([0.0, 0.0, 3.0]),
        "fp16_cache": st.integers(0, 1),
    }
)


def compute_reference_attention(qkv, rotary_caches, attributes):
    num_heads, kv_num_heads = attributes["num_heads"], attributes["kv_num_heads"]
    length = len(qkv)
    # One ulp of a rotated key can change its rounding to fp16, so that rotation is in float32.
    heads = qkv.astype(np.float32 if attributes["fp16_cache"] else float)
    heads = heads.reshape(length, -1, attributes["head_size"])
    if rotary_caches:
        cos, sin = (cache[:, None] for cache in rotary_caches)
        pairs = np.arange(cos.shape[-1])
        x_indices, y_indices = (
            (2 * pairs, 2 * pairs + 1)
            if attributes["rotary_interleaved"]
            else (pairs, pairs + len(pairs))
        )
        rotated = heads[:, : num_heads + kv_num_heads]
        x, y = rotated[..., x_indices], rotated[..., y_indices]
        rotated[..., x_indices], rotated[..., y_indices] = x * cos - y * sin, y * cos + x * sin
    if attributes["fp16_cache"]:
        heads = heads.astype(np.float16)
    queries, *kv_heads = np.split(heads.astype(float), [num_heads, num_heads + kv_num_heads], 1)
    keys, values = (array.repeat(num_heads // kv_num_heads, 1) for array in kv_heads)
    scores = np.einsum("qhd,khd->hqk", queries, keys) * attributes["scale"]
    if softcap := attributes["softcap"]:
        scores = softcap * np.tanh(scores / softcap)
    distance = np.arange(length)[:, None] - np.arange(length)
    scores[:, (distance < 0) | (distance >= (attributes["sliding_window"] or length))] = -np.inf
    probs = np.exp(compute_log_softmax(scores))
    return np.einsum("hqk,khd->qhd", probs, values).reshape(length, -1)


def run_attention(isa, qkv, rotary_caches, attributes, slot_mapping, batches):
    """`slot_mapping` has each position's slot. A batch lists the end positions of its segments."""
    floats_per_kv_head = 2 * attributes["head_size"] + get_kv_cache_alignment()
    floats_per_slot = KV_CACHE_OFFSET + attributes["kv_num_heads"] * floats_per_kv_head
    dtype = np.float16 if attributes.get("fp16_cache") else np.float32
    elements = np.full((floats_per_slot + floats_per_slot % 2, SLOT_COUNT), np.nan, dtype)
    kv_cache = elements.view(np.float32).reshape(-1, SLOT_COUNT)
    run = make_op_runner(
        "Attention",
        [qkv, kv_cache, np.int32([]), np.int32([]), *rotary_caches],
        attributes | {"isa": isa.index, "kv_cache_offset": KV_CACHE_OFFSET},
    )
    outputs, computed_count = [], 0
    for ends in batches:
        segments, slot_ranges = [], []
        for start, end in zip([computed_count, *ends], ends, strict=False):
            slots = slot_mapping[:end]
            contiguous_parts = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
            slot_ranges += [(part[0], len(part)) for part in contiguous_parts]
            segments.append((end - start, len(contiguous_parts)))
        rows = qkv[computed_count : ends[-1]]
        outputs += run(rows, kv_cache, np.int32(segments), np.int32(slot_ranges), *rotary_caches)
        computed_count = ends[-1]
    assert np.isnan(elements[:KV_CACHE_OFFSET]).all()
    return np.concatenate(outputs)


@given(st.integers(0, 2**32), LAYER_CONFIGS, st.integers(1, 150))
def test_attention_matches_numpy_and_is_invariant_to_slots_and_batching(isa, seed, config, length):
    rng, attributes = np.random.default_rng(seed), config | {"scale": 0.3}
    attributes["num_heads"] = config["kv_num_heads"] * attributes.pop("queries_per_kv")
    head_count = attributes["num_heads"] + 2 * config["kv_num_heads"]
    qkv = rng.standard_normal((length, head_count * config["head_size"]), np.float32)
    pair_count = int(attributes.pop("rotary_fraction") * config["head_size"] / 2)
    angles = rng.standard_normal((length, pair_count), np.float32)
    rotary_caches = [np.cos(angles), np.sin(angles)] if pair_count else []

    single_batch = run_attention(isa, qkv, rotary_caches, attributes, np.arange(length), [[length]])
    expected = compute_reference_attention(qkv, rotary_caches, attributes)
    np.testing.assert_allclose(single_batch, expected, atol=3e-5)

    ranges = np.split(np.arange(SLOT_COUNT), np.sort(rng.integers(SLOT_COUNT, size=12)))
    shuffled_slots = np.concatenate([ranges[index] for index in rng.permutation(len(ranges))])
    ends = np.unique([*rng.integers(1, length + 1, size=6), max(length - 1, 1), length])
    batches = [batch.tolist() for batch in np.array_split(ends, 4) if len(batch)]
    multi_batch = run_attention(isa, qkv, rotary_caches, attributes, shuffled_slots, batches)
    np.testing.assert_array_equal(multi_batch, single_batch)


@pytest.mark.parametrize("sliding_window", [0, 3, 140])
def test_decoding_by_partition_is_bit_identical_to_prefill(isa, sliding_window):
    """The drafts cross positions 128 and 256, and their partitions have very different maxima."""
    attributes = {"num_heads": 6, "kv_num_heads": 2, "head_size": 20, "scale": 0.3}
    attributes |= {"rotary_interleaved": 0, "softcap": 0.0, "fp16_cache": 0}
    attributes["sliding_window"] = sliding_window
    qkv = np.random.default_rng(0).standard_normal((270, 10, 20), np.float32)
    qkv[128:256, 6] *= 50
    qkv = qkv.reshape(270, -1)
    prefill = run_attention(isa, qkv, [], attributes, np.arange(270), [[270]])
    np.testing.assert_allclose(prefill, compute_reference_attention(qkv, [], attributes), atol=2e-4)

    batches = [[125], [131], [132], [133, 140], [250], [252, 260], [261], [269], [270]]
    slot_mapping = np.roll(np.arange(SLOT_COUNT), 45)
    decoding = run_attention(isa, qkv, [], attributes, slot_mapping, batches)
    np.testing.assert_array_equal(decoding, prefill)


def test_nan_does_not_propagate_to_earlier_tokens(isa):
    attributes = {"num_heads": 1, "kv_num_heads": 1, "head_size": 16, "scale": 1.0}
    attributes |= {"rotary_interleaved": 0, "sliding_window": 0, "softcap": 0.0}
    qkv = np.ones((5, 48), np.float32)
    qkv[3] = np.nan
    output = run_attention(isa, qkv, [], attributes, np.arange(5), [[5]])
    assert np.isnan(output).any(1).tolist() == [False, False, False, True, True]


def test_fp16_cache_rounds_values_to_nearest_even(isa):
    attributes = {"num_heads": 1, "kv_num_heads": 1, "head_size": 8, "scale": 1.0, "fp16_cache": 1}
    attributes |= {"rotary_interleaved": 0, "sliding_window": 0, "softcap": 0.0}
    values = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, -0.1, 65519, 65520, np.nan]
    qkv = np.float32([[0] * 16 + values])
    [output] = run_attention(isa, qkv, [], attributes, np.arange(1), [[1]])
    expected = [1, 1 + 2**-9, 0, 2**-23, np.float16(-0.1), 65504, np.inf, np.nan]
    np.testing.assert_array_equal(output, np.float32(expected))
