"""One-layer decoders in ONNX text, as Optimum traces them and as onnxruntime-genai builds them."""

import re

import numpy as np

from tests.graph.builder import (
    CONTEXT_LIMIT,
    HIDDEN_SIZE,
    VOCABULARY_SIZE,
    make_weights,
    parse_proto,
)

_CACHE_TYPE = "float[batch, 2, past, 16]"
_INTERFACE = f"""
decoder (
    int64[batch, n] input_ids, int64[batch, total] attention_mask, int64[batch, n] position_ids,
    {_CACHE_TYPE} "past_key_values.0.key", {_CACHE_TYPE} "past_key_values.0.value"
) => (
    float[batch, n, vocabulary] logits,
    float[batch, 2, total, 16] "present.0.key", float[batch, 2, total, 16] "present.0.value"
)"""
_PROJECTIONS = """
x = Gather (embedding, input_ids)
q = MatMul (x, q_weight)
k = MatMul (x, k_weight)
v = MatMul (x, v_weight)
"""
_OUTPUT_LAYERS = """
projected = MatMul (attention, o_weight)
final = Add (x, projected)
logits = MatMul (final, head_weight)
"""
_SPLIT_HEADS = """
{0}_split = Reshape ({0}, split_shape)
{0}_heads = Transpose <perm = [0, 2, 1, 3]> ({0}_split)
"""
_ROTARY_EMBEDDING = """
{0}_low = Slice ({0}_heads, index_0, index_8, last_axis)
{0}_high = Slice ({0}_heads, index_8, index_16, last_axis)
{0}_negated = Neg ({0}_high)
{0}_swapped = Concat <axis = -1> ({0}_negated, {0}_low)
{0}_cos = Mul ({0}_heads, cos)
{0}_sin = Mul ({0}_swapped, sin)
{0}_rotated = Add ({0}_cos, {0}_sin)
"""
MASK_NODES = """
position_column = Unsqueeze (position_ids, last_axis)
mask_length = Shape <start = 1> (attention_mask)
key_count = Squeeze (mask_length)
key_positions = Range (zero, key_count, one)
distances = Sub (position_column, key_positions)
is_causal = GreaterOrEqual (distances, zero)
is_in_window = Less (distances, window_size)
is_visible = And (is_causal, is_in_window)
mask = Where (is_visible, float_zero, masked_bias)
"""
_TRACED_ATTENTION = f"""
{MASK_NODES}
float_positions = Cast <to = 1> (position_column)
half_angles = Mul (float_positions, frequencies)
angles = Concat <axis = -1> (half_angles, half_angles)
cos = Cos (angles)
sin = Sin (angles)
{"".join(map(_SPLIT_HEADS.format, "qkv"))}
{"".join(map(_ROTARY_EMBEDDING.format, "qk"))}
"present.0.key" = Concat <axis = 2> ("past_key_values.0.key", k_rotated)
"present.0.value" = Concat <axis = 2> ("past_key_values.0.value", v_heads)
transposed_keys = Transpose <perm = [0, 1, 3, 2]> ("present.0.key")
raw_scores = MatMul (q_rotated, transposed_keys)
scores = Mul (raw_scores, scale)
masked_scores = Add (scores, mask)
probabilities = Softmax <axis = -1> (masked_scores)
context = MatMul (probabilities, "present.0.value")
transposed_context = Transpose <perm = [0, 2, 1, 3]> (context)
attention = Reshape (transposed_context, merged_shape)
"""
_FUSED_ATTENTION = """
token_counts = ReduceSum <keepdims = 0> (attention_mask, last_axis)
last_positions = Sub (token_counts, one)
seqlens_k = Cast <to = 6> (last_positions)
longest = ReduceMax <keepdims = 0> (token_counts)
total_length = Cast <to = 6> (longest)
attention, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
    <num_heads = 2, kv_num_heads = 2, do_rotary = 1>
    (q, k, v, "past_key_values.0.key", "past_key_values.0.value", seqlens_k, total_length,
     cos_cache, sin_cache)
"""
_MULTI_HEAD_ATTENTION = f"""
{MASK_NODES}
bias = Unsqueeze (mask, index_0)
padding_mask = Cast <to = 6> (attention_mask)
attention, "present.0.key", "present.0.value" = com.microsoft.MultiHeadAttention <num_heads = 2>
    (q, k, v, "", "", bias, "past_key_values.0.key", "past_key_values.0.value")
"""


def _make_initializers():
    frequencies = np.float32(100.0) ** -np.linspace(0, 1, 8, dtype=np.float32)
    angles = np.arange(CONTEXT_LIMIT, dtype=np.float32)[:, None] * frequencies
    weights = make_weights(
        embedding=(VOCABULARY_SIZE, HIDDEN_SIZE),
        head_weight=(HIDDEN_SIZE, VOCABULARY_SIZE),
        **{f"{name}_weight": (HIDDEN_SIZE, HIDDEN_SIZE) for name in "qkvo"},
    )
    return {
        **weights,
        **{f"index_{index}": [index] for index in (0, 8, 16)},
        "last_axis": [-1],
        "split_shape": [0, 0, 2, 16],
        "merged_shape": [0, 0, HIDDEN_SIZE],
        "zero": 0,
        "one": 1,
        "window_size": 10**6,
        "float_zero": np.float32(0),
        "masked_bias": np.float32(-1e9),
        "scale": np.float32(0.25),
        "frequencies": frequencies,
        "cos_cache": np.cos(angles),
        "sin_cache": np.sin(angles),
    }


def _build_decoder(attention, replacements, initializers):
    text = f"{_INTERFACE} {{ {_PROJECTIONS} {attention} {_OUTPUT_LAYERS} }}"
    for old_text, new_text in (replacements or {}).items():
        text, count = re.subn(rf"(?<!\w){re.escape(old_text)}", new_text, text)
        assert count, old_text
    return parse_proto(text, _make_initializers() | initializers)


def build_traced_decoder(replacements=None, **initializers):
    """Return a decoder with unfused attention. `replacements` maps old graph text to new text."""
    return _build_decoder(_TRACED_ATTENTION, replacements, initializers)


def build_fused_decoder(replacements=None, **initializers):
    """Return a decoder with GroupQueryAttention. `replacements` maps old graph text to new text."""
    return _build_decoder(_FUSED_ATTENTION, replacements, initializers)


def build_multi_head_decoder(replacements=None, **initializers):
    """Return a decoder with MultiHeadAttention. `replacements` maps old graph text to new text."""
    return _build_decoder(_MULTI_HEAD_ATTENTION, replacements, initializers)
