import dataclasses

import numpy as np
import pytest

from gpiqa_ort.graph.fusion.attention import fuse_attention
from gpiqa_ort.graph.ir_utils import GROUP_QUERY_ATTENTION, find_nodes, get_attribute
from tests.graph.builder import (
    CONFIG,
    TOKEN_IDS,
    assert_graph_unchanged,
    assert_outputs_preserved,
    assert_unsupported,
    make_state,
)
from tests.graph.decoders import build_fused_decoder, build_traced_decoder

SCALE = "scores = Mul (raw_scores, scale)"
SOFTCAP = "a = Div (raw_scores, divisor) b = Tanh (a) scores = Mul (b, softcap)"
MASK = "mask = Where (is_visible, float_zero, masked_bias)"
POSITION_SCALE = """a = Div (float_positions, period) b = Floor (a) c = Exp (b)
    scaled = Mul (q_rotated, c) raw_scores = MatMul (scaled,"""
SCALE_FROM_SHAPE = """a = Shape (k_split) b = Gather (a, head_axis) c = Cast <to = 1> (b)
    scores = Div (raw_scores, c)"""
SPLIT_HALVES = {
    "q_low = Slice (q_heads, index_0, index_8, last_axis)": "",
    "q_high = Slice (q_heads, index_8, index_16, last_axis)": (
        "q_low, q_high = Split <axis = -1, num_outputs = 2> (q_heads)"
    ),
}
BADDBMM = {
    'transposed_keys = Transpose <perm = [0, 1, 3, 2]> ("present.0.key")': """
        keys = Reshape ("present.0.key", batched_shape)
        transposed_keys = Transpose <perm = [0, 2, 1]> (keys)""",
    "raw_scores = MatMul (q_rotated,": """
        queries = Reshape (q_rotated, batched_shape) raw_scores = MatMul (queries,""",
    SCALE: """b = Mul (raw_scores, scale) c = Shape (b) fill = ConstantOfShape (c)
        d = Add (b, fill) scores = Reshape (d, score_shape)""",
}
INITIALIZERS = {
    "head_axis": 2,
    "batched_shape": [2, -1, 16],
    "score_shape": [1, 2, TOKEN_IDS.size, -1],
    "period": np.float32(32),
    "divisor": np.float32(8),
    "softcap": np.float32(2),
    "head_scales": np.float32([[[1]], [[2]]]),
    "fixed_shape": [1, 3, 3],
}


@pytest.mark.parametrize(
    ("replacements", "initializers", "expected_attributes"),
    [
        ({}, {}, {"scale": 0.25, "softcap": 0, "local_window_size": -1, "do_rotary": 1}),
        ({}, {"window_size": 3}, {"local_window_size": 3}),
        ({}, {"window_size": 50}, {"local_window_size": 50}),
        ({SCALE: "scores = Div (raw_scores, divisor)"}, {}, {"scale": 0.125}),
        ({SCALE: SOFTCAP}, {}, {"scale": 0.25, "softcap": 2}),
        ({"<start = 1> (attention_mask)": '<start = 2, end = 3> ("present.0.key")'}, {}, {}),
        (SPLIT_HALVES, {}, {"do_rotary": 1}),
        (BADDBMM, {}, {"scale": 0.25}),
        ({SCALE: SCALE_FROM_SHAPE}, {}, {"scale": 0.5}),
        ({"q_rotated,": "q_heads,", "k_rotated)": "k_heads)"}, {}, {"do_rotary": 0}),
    ],
)
@pytest.mark.parametrize("past_length", [0, 5])
def test_attention_is_fused(replacements, initializers, expected_attributes, past_length):
    proto = build_traced_decoder(replacements, **INITIALIZERS | initializers)
    state = make_state(proto, for_export=True)
    assert_outputs_preserved(state, fuse_attention, past_length=past_length)
    [node] = find_nodes(state.graph, GROUP_QUERY_ATTENTION, "Softmax")
    assert {name: get_attribute(node, name) for name in expected_attributes} == expected_attributes


def test_fused_graph_is_unchanged():
    assert_graph_unchanged(make_state(build_fused_decoder()), fuse_attention)


UNSUPPORTED_CASES = {
    "no mask": ({"Add (scores, mask)": "Neg (scores)"}, "not scores plus a mask", "probabilities"),
    "score bias": ({SCALE: "scores = Add (raw_scores, scale)"}, "ALiBi", "scores"),
    "batched bias": (
        BADDBMM | {"ConstantOfShape": "ConstantOfShape <value = float[1] {2}>"},
        "ALiBi",
        "scores",
    ),
    "mask bias": ({"is_visible, float_zero": "is_visible, scale"}, "ALiBi", "mask"),
    "bidirectional": (
        {"And (is_causal, is_in_window)": "Or (is_causal, is_in_window)"},
        "neither causal nor",
        "is_visible",
    ),
    "scalar mask": ({MASK: "mask = Neg (float_zero)"}, r"shape \(1, 1\)", "mask"),
    "failing mask": (
        {MASK: "a = Cast <to = 1> (distances) mask = Reshape (a, fixed_shape)"},
        "cannot be evaluated",
        "mask",
    ),
    "unknown mask operator": (
        {MASK: "mask = com.microsoft.Unknown (is_visible)"},
        "cannot be evaluated",
        "mask",
    ),
    "vector scale": (
        {"raw_scores, scale": "raw_scores, head_scales"},
        "not a nonzero scalar",
        "probabilities",
    ),
    "scale per position": (  # it is 1 at every position that validation scores
        {"raw_scores = MatMul (q_rotated,": POSITION_SCALE},
        "not a nonzero scalar",
        "probabilities",
    ),
    "zero divisor": (
        {SCALE: "scores = Div (raw_scores, float_zero)"},
        "not a nonzero scalar",
        "probabilities",
    ),
    "no cache": (
        {'("present.0.key")': "(k_rotated)"},
        "does not read a KV cache",
        "k_rotated",
    ),
    "symbolic head size": ({"past, 16]": "past, size]"}, "no static head", "present.0.key"),
    "unrotated keys": ({"k_rotated)": "k_heads)"}, "different rotary", "probabilities"),
    "other angles": ({"Sin (angles)": "Tan (angles)"}, "not position times frequency", "sin"),
    "second consumer": (
        {"final = Add (x, projected)": "a = ReduceMax (probabilities) final = Add (a, projected)"},
        "another consumer",
        "probabilities",
    ),
    "unsorted nodes": (
        {"sin = Sin (angles)": "sin = Sin (late_angles) late_angles = Abs (angles)"},
        "not in topological order",
        "sin",
    ),
    "no softmax": ({"Softmax <axis = -1>": "Relu"}, "no Softmax", None),
    "no embedding": ({"Gather (embedding, input_ids)": "Neg (embedding)"}, "embedding", None),
}


@pytest.mark.parametrize("case", UNSUPPORTED_CASES)
def test_unsupported_attention_names_the_node(case):
    replacements, reason_pattern, node_name = UNSUPPORTED_CASES[case]
    state = make_state(build_traced_decoder(replacements, **INITIALIZERS))
    assert_unsupported(state, fuse_attention, reason_pattern, node_name)


@pytest.mark.parametrize(
    ("config_changes", "reason_pattern"),
    [
        ({"head_count": None}, "number of attention heads"),
        ({"context_limit": 10**30}, "exceeds int32"),
    ],
)
def test_unusable_config_is_unsupported(config_changes, reason_pattern):
    config = dataclasses.replace(CONFIG, **config_changes)
    state = make_state(build_traced_decoder(), config=config)
    assert_unsupported(state, fuse_attention, reason_pattern, None)
