import numpy as np
import pytest

from gpiqa_ort.graph.ir_utils import find_nodes
from gpiqa_ort.graph.lowering.attention import lower_attention
from gpiqa_ort.graph.lowering.head import split_lm_head
from gpiqa_ort.graph.lowering.recurrent import cancel_transposes, lower_recurrent_layers
from gpiqa_ort.model.session import ORT_VERSION
from tests.graph.builder import (
    HIDDEN_SIZE,
    TOKEN_IDS,
    apply_passes,
    assert_graph_unchanged,
    assert_unsupported,
    make_decoder_inputs,
    make_state,
    make_weights,
    run_model,
)
from tests.graph.decoders import build_fused_decoder
from tests.graph.lowering.packed_inputs import make_packed_inputs

_GATED_CONV = """
channels = Transpose <perm = [0, 2, 1]> (projected)
{}
gated = Mul (channels, mixed)
final = Transpose <perm = [0, 2, 1]> (gated)
"""
_CONCAT = "padded = Concat <axis = 2> (past_state, channels)"
CONV = _GATED_CONV.format(f"{_CONCAT} mixed = Conv <group = 32> (padded, taps, bias)")
SLICED_CONV = _GATED_CONV.format(f"""{_CONCAT}
    unsliced = Conv <group = 32> (padded, taps)
    mixed = Slice (unsliced, slice_start, slice_end, last_axis)
""")
FUSED_CONV = _GATED_CONV.format("""
    mixed, present = com.microsoft.CausalConvWithState <activation = "silu">
        (channels, taps, bias, past_state)
""")
LINEAR_ATTENTION = """
gate = MatMul (x, gate_weight)
beta = Sigmoid (gate)
decay = Neg (beta)
final, present = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2>
    (q, k, projected, past_state, decay, beta)
"""
PACKED_DELTA_NET = """
gate = MatMul (x, gate_weight)
qkv = Concat <axis = -1> (q, k, projected)
heads, present = com.microsoft.GatedDeltaNet
    <gate_activation = "qwen", beta_activation = "sigmoid", qk_l2_norm = 1>
    (qkv, "", "", "", gate, gate, past_state, log_rate, log_rate)
final = Reshape (heads, merged_shape)
"""
DELTA_NET = """
gate = MatMul (x, gate_weight)
beta = Sigmoid (gate)
decay = Neg (beta)
q_heads = Reshape (q, split_shape)
k_heads = Reshape (k, split_shape)
v_heads = Reshape (projected, split_shape)
heads, present = com.microsoft.GatedDeltaNet <scale = 0.5>
    (q_heads, k_heads, v_heads, "", decay, beta, past_state)
final = Reshape (heads, merged_shape)
"""
needs_recent_runtime = pytest.mark.skipif(
    ORT_VERSION < (1, 32), reason="this ONNX Runtime version lacks the fused operator"
)


def build_hybrid_state(layer, state_shape):
    """Return a decoder whose last layer is `layer`, which reads the input `past_state`."""
    replacements = {
        "final = Add (x, projected)": layer,
        "position_ids,": f"position_ids, float[batch, {state_shape}] past_state,",
    }
    weights = make_weights(
        taps=(HIDDEN_SIZE, 1, 3), bias=HIDDEN_SIZE, gate_weight=(HIDDEN_SIZE, 2), log_rate=2
    )
    return make_state(
        build_fused_decoder(replacements, slice_start=[1], slice_end=[2**63 - 1], **weights)
    )


@pytest.mark.parametrize(
    ("layer", "state_shape", "transpose_count"),
    [
        pytest.param(CONV, "32, 2", 0, id="conv"),
        pytest.param(SLICED_CONV, "32, 3", 0, id="sliced"),
        pytest.param(CONV.replace("Mul", "Max"), "32, 2", 3, id="transposes remain"),
        pytest.param(FUSED_CONV, "32, 2", 0, id="fused", marks=needs_recent_runtime),
        pytest.param(LINEAR_ATTENTION, "2, 16, 16", 0, id="linear", marks=needs_recent_runtime),
        pytest.param(DELTA_NET, "2, 16, 16", 0, id="delta net", marks=needs_recent_runtime),
        # One query and key head of size 32 serves two value heads of size 16.
        pytest.param(PACKED_DELTA_NET, "2, 16, 32", 0, id="packed", marks=needs_recent_runtime),
    ],
)
def test_lowered_layer_matches_stock_operators(layer, state_shape, transpose_count):
    state = build_hybrid_state(layer, state_shape)
    inputs = make_decoder_inputs(state.graph)
    inputs["past_state"][:] = 0
    expected = run_model(state.model, inputs)[0]
    [head] = (node for node in state.graph if node.name == "logits")
    head_weight = head.inputs[1].const_value.numpy()
    apply_passes(state, lower_attention, lower_recurrent_layers, cancel_transposes, split_lm_head)
    body = state.submodels["body"]
    assert len(find_nodes(body.graph, "Transpose")) == transpose_count

    inputs |= make_packed_inputs(state) | {
        "state_cache": np.full((2, state.floats_per_state), np.nan, np.float32),
        "state_segments": np.int32([[1, -1, 1], [TOKEN_IDS.size - 1, 1, 0]]),
        "output_rows": np.int32([0, 2, 6]),
    }
    [hidden_states] = run_model(body, inputs)
    tolerance = 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(hidden_states @ head_weight, expected[:, [0, 2, 6]], atol=tolerance)


@pytest.mark.parametrize(
    ("layer", "state_shape", "reason_pattern", "node_name"),
    [
        (CONV, "32, 1", "not depthwise and causal", "mixed"),
        (CONV, "32, 3", "not sliced", "mixed"),
        (CONV, "32, length", "static dimensions", "mixed"),
        (CONV.replace("group = 32", "group = 16"), "32, 2", "not depthwise", "mixed"),
        (CONV.replace("= 32", "= 32, dilations = [2]"), "32, 4", "'dilations'", "mixed"),
        (CONV.replace("taps", "x"), "32, 2", "not a constant", "mixed"),
        (CONV.replace("axis = 2", "axis = 1"), "32, 2", "not that of a causal", "padded"),
        (SLICED_CONV.replace("slice_end", "index_8"), "32, 3", "not sliced", "unsliced"),
        (FUSED_CONV.replace("<act", "<dilation = 2, act"), "32, 4", "'dilation'", "mixed"),
        (LINEAR_ATTENTION.replace("<", '<update_rule = "gated", '), "2, 16, 16", "gated", "final"),
        (LINEAR_ATTENTION, "1, 16, 16", "several query heads", "final"),
        (PACKED_DELTA_NET.replace("qwen", "kda"), "2, 16, 32", "'kda'", "heads"),
        (DELTA_NET.replace('""', "one"), "2, 16, 16", "ragged", "heads"),
        ("final = Add (projected, past_state)", "1, 32", "not that of a causal", "final"),
    ],
    ids=lambda value: value if len(value) < 30 else "layer",
)
def test_other_layers_are_unsupported(layer, state_shape, reason_pattern, node_name):
    state = build_hybrid_state(layer, state_shape)
    apply_passes(state, lower_attention)
    assert_unsupported(state, lower_recurrent_layers, reason_pattern, node_name)


@pytest.mark.parametrize("graph_pass", [lower_recurrent_layers, cancel_transposes])
def test_graph_with_only_a_kv_cache_is_unchanged(graph_pass):
    assert_graph_unchanged(make_state(build_fused_decoder()), graph_pass)
