import pytest

from gpiqa_ort.graph.fusion.branches import inline_branches
from tests.graph.builder import (
    CONTEXT_LIMIT,
    assert_outputs_preserved,
    list_op_types,
    make_state,
)
from tests.graph.decoders import build_fused_decoder

SWITCH = """mask_shape = Shape (attention_mask) mask_length = Gather (mask_shape, one)
    table = Identity (cos_cache) token_count = Size (input_ids)
    is_long = Greater ({}, threshold)
    cosines = If <
        then_branch = long () => (float[m, n] a) {{ a = Neg (table) }},
        else_branch = short () => (float[m, n] b) {{ b = Identity (table) }}
    > (is_long) token_counts ="""


@pytest.mark.parametrize(
    ("length", "threshold", "is_inlined"),
    [
        ("rope_context_length", CONTEXT_LIMIT, True),
        ("mask_length", CONTEXT_LIMIT, True),
        ("rope_context_length", CONTEXT_LIMIT - 1, False),
        ("token_count", CONTEXT_LIMIT, False),
    ],
)
def test_switch_is_inlined_only_if_no_sequence_reaches_it(length, threshold, is_inlined):
    replacements = {
        "input_ids, int64": "input_ids, int64 rope_context_length, int64",
        "cos_cache,": "cosines,",
        "token_counts =": SWITCH.format(length),
    }
    state = make_state(build_fused_decoder(replacements, threshold=threshold))
    assert_outputs_preserved(state, inline_branches)
    assert ("If" not in list_op_types(state.graph)) == is_inlined


@pytest.mark.parametrize("is_initializer", [False, True])
def test_constant_output_of_a_branch_becomes_an_initializer(is_initializer):
    """onnxruntime-genai writes a Constant node, which ONNX Runtime's optimizer then removes."""
    body = (
        "<float[1] b = {2}> {}" if is_initializer else "{ b = Constant <value = float[1] {2}> () }"
    )
    nodes = f"""is_long = Greater (rope_context_length, threshold)
        factor = If <
            then_branch = long () => (float[1] a) {{ a = Constant <value = float[1] {{3}}> () }},
            else_branch = short () => (float[1] b) {body}
        > (is_long)
        final = Mul (projected, factor)"""
    replacements = {
        "input_ids, int64": "input_ids, int64 rope_context_length, int64",
        "final = Add (x, projected)": nodes,
    }
    state = make_state(build_fused_decoder(replacements, threshold=CONTEXT_LIMIT))
    assert_outputs_preserved(state, inline_branches)
    assert {"If", "Constant"}.isdisjoint(list_op_types(state.graph))
