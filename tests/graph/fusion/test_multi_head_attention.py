import pytest

from gpiqa_ort.graph.fusion.multi_head_attention import convert_multi_head_attention
from gpiqa_ort.graph.ir_utils import GROUP_QUERY_ATTENTION, find_nodes, get_attribute
from tests.graph.builder import assert_outputs_preserved, assert_unsupported, make_state
from tests.graph.decoders import build_multi_head_decoder

CAUSAL = {"num_heads = 2": "num_heads = 2, unidirectional = 1"}


@pytest.mark.parametrize(
    ("replacements", "mask_window", "expected"),
    [
        ({}, 99, -1),
        ({"num_heads = 2": "num_heads = 2, scale = 0.5"}, 4, 4),
        (CAUSAL | {'"", bias,': '"", "",'}, 4, -1),
        (CAUSAL | {'"", bias,': 'padding_mask, "",'}, 4, -1),
    ],
)
def test_causal_attention_is_converted(replacements, mask_window, expected):
    state = make_state(build_multi_head_decoder(replacements, window_size=mask_window))
    assert_outputs_preserved(state, convert_multi_head_attention, past_length=3)
    [node] = find_nodes(state.graph, GROUP_QUERY_ATTENTION)
    assert get_attribute(node, "local_window_size") == expected


@pytest.mark.parametrize(
    ("replacements", "reason_pattern"),
    [
        ({'"", bias,': '"", "",'}, "not causal"),
        ({'v, "",': "v, x,"}, "input 'x' at index 3"),
        ({'"", bias,': "input_ids, bias,"}, "input 'input_ids' at index 4"),
    ],
)
def test_other_attention_is_unsupported(replacements, reason_pattern):
    state = make_state(build_multi_head_decoder(replacements))
    assert_unsupported(state, convert_multi_head_attention, reason_pattern, "attention")
