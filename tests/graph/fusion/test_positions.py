"""Forms that older releases of transformers trace, and that merged decoders on the Hub have."""

import numpy as np
import pytest

from gpiqa_ort.graph.fusion.attention import fuse_attention
from gpiqa_ort.graph.ir_utils import GROUP_QUERY_ATTENTION, find_nodes, get_attribute, get_input
from tests.graph.builder import (
    CONTEXT_LIMIT,
    HIDDEN_SIZE,
    apply_passes,
    assert_outputs_preserved,
    make_decoder_inputs,
    make_state,
    make_weights,
    run_model,
)
from tests.graph.decoders import build_traced_decoder


def test_rotary_tables_sliced_to_the_key_length_are_fused():
    nodes = """key_shape = Shape (k_heads) new_length = Gather (key_shape, axis_2)
        past_shape = Shape ("past_key_values.0.key") past_length = Gather (past_shape, axis_2)
        length = Add (past_length, new_length)
        cos_pairs = Slice (cos_cache, index_0, length)
        cos_rows = Concat <axis = 1> (cos_pairs, cos_pairs)
        sin_pairs = Slice (sin_cache, index_0, length)
        sin_rows = Concat <axis = 1> (sin_pairs, sin_pairs)
        cos = Gather (cos_rows, position_ids) sin = Gather (sin_rows, position_ids) q_low ="""
    replacements = {"cos = Cos (angles)": "", "sin = Sin (angles)": "", "q_low =": nodes}
    state = make_state(build_traced_decoder(replacements, axis_2=[2]))
    assert_outputs_preserved(state, fuse_attention, past_length=3)
    assert get_attribute(find_nodes(state.graph, GROUP_QUERY_ATTENTION)[0], "do_rotary")


def test_causal_selection_before_a_padding_mask_is_fused():
    nodes = """selected = Where (is_visible, scores, masked_bias)
        is_token = Cast <to = 9> (attention_mask)
        padding = Where (is_token, float_zero, masked_bias)
        masked_scores = Add (selected, padding)"""
    replacements = {"masked_scores = Add (scores, mask)": nodes}
    state = make_state(build_traced_decoder(replacements, window_size=4))
    assert_outputs_preserved(state, fuse_attention, past_length=3)
    [node] = find_nodes(state.graph, GROUP_QUERY_ATTENTION)
    assert get_attribute(node, "local_window_size") == 4


@pytest.mark.parametrize(("offset", "expected_name"), [("zero", "position_ids"), ("one", "rows")])
def test_only_token_positions_become_an_input(offset, expected_name):
    nodes = f"""counts = CumSum (attention_mask, one) indices = Sub (counts, one)
        new_length = Shape <start = 1> (input_ids) start = Neg (new_length)
        positions = Slice (indices, start, end, last_axis) rows = Add (positions, {offset})
        learned = Gather (table, rows) tokens = Gather (embedding, input_ids)
        x = Add (tokens, learned)"""
    replacements = {
        "int64[batch, n] position_ids,": "",
        "Unsqueeze (position_ids": "Unsqueeze (positions",
        "x = Gather (embedding, input_ids)": nodes,
    }
    table = make_weights(table=(CONTEXT_LIMIT + 1, HIDDEN_SIZE))
    state = make_state(build_traced_decoder(replacements, end=[2**62], **table))
    expected = run_model(state.model, make_decoder_inputs(state.graph, 3))[0]
    apply_passes(state, fuse_attention)
    actual = run_model(state.model, make_decoder_inputs(state.graph, 3))[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    [lookup] = (node for node in state.graph if node.name == "learned")
    assert get_input(lookup, 1).name == expected_name
