import dataclasses

import numpy as np
import pytest

from gpiqa_ort.graph.ir_utils import (
    GROUP_QUERY_ATTENTION,
    RMS_NORM,
    find_nodes,
    get_attribute,
    get_input,
)
from gpiqa_ort.graph.lowering.attention import lower_attention
from tests.graph.builder import (
    CONFIG,
    apply_passes,
    assert_unsupported,
    make_decoder_inputs,
    make_state,
    make_weights,
    run_model,
)
from tests.graph.decoders import build_fused_decoder
from tests.graph.lowering.packed_inputs import make_packed_inputs

PACKED_QKV = {
    "q, k, v,": 'qkv, "", "",',
    "longest =": "qkv = Concat <axis = -1> (q, k, v) longest =",
}
TRUNCATED_PAST = {
    'v, "past_key_values.0.key"': "v, window",
    "longest =": 'window = Slice ("past_key_values.0.key", index_0, index_16, one) longest =',
}


@pytest.mark.parametrize(
    ("replacements", "window_size"),
    [
        ({}, 0),
        (PACKED_QKV, 0),
        ({"do_rotary = 1": "do_rotary = 1, local_window_size = 3"}, 3),
        ({"do_rotary = 1": "do_rotary = 1, rotary_interleaved = 1, smooth_softmax = 0"}, 0),
        ({"do_rotary = 1": "do_rotary = 1, scale = 0.5, softcap = 1.0"}, 0),
        ({"past, 16]": "past, size]"}, 0),
    ],
)
def test_lowered_attention_preserves_logits(replacements, window_size):
    state = make_state(build_fused_decoder(replacements))
    inputs = make_decoder_inputs(state.graph)
    expected = run_model(state.model, inputs)[0]
    apply_passes(state, lower_attention)
    assert not find_nodes(state.graph, GROUP_QUERY_ATTENTION)
    assert (state.window_sizes, state.floats_per_slot) == ([window_size], 2 * (16 + 16))
    [actual] = run_model(state.model, inputs | make_packed_inputs(state))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_values_are_padded_in_the_kv_cache():
    state = make_state(build_fused_decoder({"past, 16]": "past, 24]"}))
    apply_passes(state, lower_attention)
    assert state.floats_per_slot == 2 * (24 + 32)


@pytest.mark.parametrize("qkv_replacements", [{}, PACKED_QKV])
def test_qk_norm_inputs_become_norm_nodes(qkv_replacements):
    replacements = {
        "sin_cache)": 'sin_cache, "", "", "", "", "", q_norm, k_norm)',
        "do_rotary = 1": "do_rotary = 1, qk_norm_epsilon = 0.5, k_norm_epsilon = 0.25",
    }
    norm_weights = make_weights(q_norm=16, k_norm=16)
    state = make_state(build_fused_decoder(replacements | qkv_replacements, **norm_weights))
    apply_passes(state, lower_attention)
    norms = find_nodes(state.graph, RMS_NORM)
    epsilons = {get_input(norm, 1).name: get_attribute(norm, "epsilon") for norm in norms}
    assert epsilons == {"q_norm": 0.5, "k_norm": 0.25}


@pytest.mark.parametrize(
    ("replacements", "reason_pattern"),
    [
        ({"sin_cache)": 'sin_cache, "", x)'}, "input 'x' at index 10"),
        ({"sin_cache)": "sin_cache, input_ids)"}, "positions are not"),
        ({"do_rotary = 1": "do_rotary = 1, smooth_softmax = 1"}, "'smooth_softmax' = 1"),
        ({"cos_cache, sin_cache": "cos_cache"}, "no input at index 8"),
        ({"past, 16]": "past, size]"}, "head size"),
        (TRUNCATED_PAST, "past 'window' is not a KV cache input"),
    ],
)
def test_unsupported_attention_names_the_node(replacements, reason_pattern):
    config = dataclasses.replace(CONFIG, head_size=None)
    state = make_state(build_fused_decoder(replacements), config=config)
    assert_unsupported(state, lower_attention, reason_pattern, "attention")


@pytest.mark.parametrize("reduction", ["ReduceMax (position_ids)", "CumSum (position_ids, one)"])
def test_reduction_of_the_positions_is_unsupported(reduction):
    nodes = f"reduced = {reduction} a = Gather (embedding, reduced) final = Add (a, projected)"
    state = make_state(build_fused_decoder({"final = Add (x, projected)": nodes}))
    assert_unsupported(state, lower_attention, "positions of other tokens", "reduced")
