import pytest

from gpiqa_ort.graph.lowering.preconditions import check_decoder
from tests.graph.builder import assert_graph_unchanged, assert_unsupported, make_state
from tests.graph.decoders import build_fused_decoder, build_traced_decoder

BRANCH = "branch () => (float[] {0}) {{ {0} = Neg (x) }}"
IF_NODE = (
    f"final = If <then_branch = {BRANCH.format('a')}, else_branch = {BRANCH.format('b')}> (one)"
)


@pytest.mark.parametrize("build_decoder", [build_traced_decoder, build_fused_decoder])
def test_float32_decoder_is_accepted_unchanged(build_decoder):
    assert_graph_unchanged(make_state(build_decoder()), check_decoder)


@pytest.mark.parametrize(
    ("replacements", "reason_pattern", "node_name"),
    [
        ({"final = Add (x, projected)": IF_NODE}, "branches or loops", "final"),
        ({"logits": "scores"}, "output logits", None),
        ({"past_key_values": "memory"}, "no KV cache", None),
        ({"past_key_values.0.": "past_conv.0_"}, "no KV cache", None),
        ({"float[batch, 2, past": "bfloat16[batch, 2, past"}, "not all float32", None),
    ],
)
def test_other_graphs_are_unsupported(replacements, reason_pattern, node_name):
    state = make_state(build_fused_decoder(replacements))
    assert_unsupported(state, check_decoder, reason_pattern, node_name)
