import numpy as np
import pytest

from gpiqa_ort.graph.fusion.step_inputs import (
    fold_attention_biases,
    fold_rotary_embeddings,
    remove_logits_slice,
)
from gpiqa_ort.graph.ir_utils import GROUP_QUERY_ATTENTION, find_nodes, get_attribute
from tests.graph.builder import (
    apply_passes,
    assert_outputs_preserved,
    assert_unsupported,
    list_op_types,
    make_decoder_inputs,
    make_state,
    run_model,
)
from tests.graph.decoders import MASK_NODES, build_fused_decoder


def build_biased_state(window_attribute=-1, **initializers):
    replacements = {
        "token_counts =": f"{MASK_NODES} bias = Unsqueeze (mask, index_0) token_counts =",
        "sin_cache)": 'sin_cache, "", bias)',
        "do_rotary = 1": f"do_rotary = 1, local_window_size = {window_attribute}",
    }
    return make_state(build_fused_decoder(replacements, **initializers))


@pytest.mark.parametrize(
    ("bias_window", "window_attribute", "expected"),
    [(99, -1, -1), (5, -1, 5), (5, 3, 3), (4, 6, 4)],
)
def test_bias_becomes_a_window_size(bias_window, window_attribute, expected):
    state = build_biased_state(window_attribute, window_size=bias_window)
    assert_outputs_preserved(state, fold_attention_biases)
    [node] = find_nodes(state.graph, GROUP_QUERY_ATTENTION)
    assert get_attribute(node, "local_window_size") == expected
    assert "Where" not in list_op_types(state.graph)


def test_position_bias_is_unsupported():
    state = build_biased_state(window_size=5, masked_bias=np.float32(-1))
    assert_unsupported(state, fold_attention_biases, "position bias", "bias")


def build_rotary_state(position_node, key_interleaved=0, query_interleaved=0, **edits):
    rotary_nodes = "".join(
        f"{name}_rotated = com.microsoft.RotaryEmbedding <interleaved = {interleaved}> "
        f"({name}, positions, cos_cache, sin_cache) "
        for name, interleaved in (("q", query_interleaved), ("k", key_interleaved))
    )
    replacements = {
        "token_counts =": f"positions = {position_node} {rotary_nodes} token_counts =",
        "(q, k, v,": "(q_rotated, k_rotated, v,",
        "do_rotary = 1": "do_rotary = 0",
        "total_length,\n     cos_cache, sin_cache": "total_length",
    }
    return make_state(build_fused_decoder(replacements | edits))


@pytest.mark.parametrize(
    ("interleaved", "remaining_count"), [((0, 0), 0), ((1, 1), 0), ((0, 1), 2)]
)
def test_equal_rotary_embeddings_fold_into_attention(interleaved, remaining_count):
    state = build_rotary_state("Add (position_ids, zero)", *interleaved)
    assert_outputs_preserved(state, fold_rotary_embeddings, past_length=3)
    assert len(find_nodes(state.graph, "RotaryEmbedding")) == remaining_count


def test_tables_per_token_remain_and_get_two_dimensional_positions():
    """As onnxruntime-genai 0.13 to 0.15 writes the multimodal RoPE of Qwen3.5."""
    table_nodes = """axis = Gather (position_ids, one) indices = Squeeze (axis, index_0)
        cosines = Gather (cos_cache, indices) sines = Gather (sin_cache, indices)
        row_count = Size (indices) rows = Range (zero, row_count, one) positions ="""
    edits = {
        "positions, cos_cache, sin_cache": "positions, cosines, sines",
        "int64[batch, n] position_ids": "int64[3, batch, n] position_ids",
        "positions =": table_nodes,
    }
    state = build_rotary_state("Unsqueeze (rows, index_0)", **edits)
    expected = run_model(state.model, make_decoder_inputs(state.graph, 3))[0]
    apply_passes(state, fold_rotary_embeddings)
    inputs = make_decoder_inputs(state.graph, 3)
    assert inputs["position_ids"].ndim == 2
    np.testing.assert_array_equal(run_model(state.model, inputs)[0], expected)


def test_shifted_positions_are_unsupported():
    state = build_rotary_state("Add (position_ids, one)")
    assert_unsupported(state, fold_rotary_embeddings, "not the tokens' indices", "positions")


@pytest.mark.parametrize(
    ("start_node", "is_removed"), [("Neg (count)", True), ("Sub (last_axis, count)", False)]
)
def test_logits_slice_is_removed_only_if_it_keeps_every_position(start_node, is_removed):
    nodes = f"""count = Unsqueeze (num_logits_to_keep, index_0) starts = {start_node}
        kept = Slice (final, starts, ends, axes) logits = MatMul (kept,"""
    replacements = {
        "input_ids, int64": "input_ids, int64 num_logits_to_keep, int64",
        "logits = MatMul (final,": nodes,
    }
    state = make_state(build_fused_decoder(replacements, ends=[2**63 - 1], axes=[1]))
    assert_outputs_preserved(state, remove_logits_slice)
    assert ("Slice" not in list_op_types(state.graph)) == is_removed
