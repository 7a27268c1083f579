import numpy as np
import pytest

from gpiqa_ort.graph.ir_utils import get_graph_input
from gpiqa_ort.graph.lowering.attention import lower_attention
from gpiqa_ort.graph.lowering.head import split_lm_head
from tests.graph.builder import (
    VOCABULARY_SIZE,
    apply_passes,
    assert_unsupported,
    list_op_types,
    make_decoder_inputs,
    make_state,
    run_model,
)
from tests.graph.decoders import build_fused_decoder
from tests.graph.lowering.packed_inputs import make_packed_inputs
from tests.support.ops import compute_log_softmax

HEAD = "logits = MatMul (final, head_weight)"
RAW_HEAD = "raw = MatMul (final, head_weight) "
FINAL = "final = Add (x, projected)"


@pytest.mark.parametrize(
    ("replacements", "head_op_types", "gathered_values"),
    [
        ({}, ["MatMul"], 2),
        ({HEAD: RAW_HEAD + "logits = Mul (raw, scale)"}, ["MatMul", "Mul"], 2),
        (
            {HEAD: RAW_HEAD + "a = Div (raw, scale) b = Tanh (a) logits = Mul (b, scale)"},
            ["MatMul"],
            2,
        ),
        (
            {HEAD: RAW_HEAD + "a = Div (raw, two) b = Tanh (a) logits = Mul (b, scale)"},
            ["MatMul", "Div", "Tanh", "Mul"],
            2,
        ),
        # The shape covers all tokens, so rows are selected only at the head's input.
        ({FINAL: "shape = Shape (x) final = Reshape (projected, shape)"}, ["MatMul"], 1),
    ],
)
def test_body_and_head_compute_the_logprobs(replacements, head_op_types, gathered_values):
    state = make_state(build_fused_decoder(replacements, two=np.float32(2)))
    inputs, rows, target_ids = make_decoder_inputs(state.graph), np.int32([2, 6]), [11, 39]
    logits = run_model(state.model, inputs)[0][0, rows]
    apply_passes(state, lower_attention, split_lm_head)

    body, head = state.submodels["body"], state.submodels["head"]
    assert state.vocabulary_size == VOCABULARY_SIZE
    assert list_op_types(head.graph)[:-1] == head_op_types
    assert len(get_graph_input(body.graph, "output_rows").uses()) == gathered_values
    [hidden] = run_model(body, inputs | make_packed_inputs(state) | {"output_rows": rows})
    head_inputs = {
        "hidden_states": hidden,
        "targets": np.int32(list(enumerate(target_ids))),
        "sampling_params": np.float64([0, 1, 0]),
        "uniform_samples": np.float64([]),
        "block_signs": np.zeros((0, 0), np.float32),
    }
    logprobs, token_ids, _ = run_model(head, head_inputs)
    np.testing.assert_allclose(logprobs, compute_log_softmax(logits)[[0, 1], target_ids], atol=1e-5)
    assert token_ids.tolist() == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("replacements", "reason_pattern", "node_name"),
    [
        ({HEAD: RAW_HEAD + "logits = Relu (raw)"}, "not the output of Linear", "logits"),
        ({HEAD: RAW_HEAD + "logits = Add (raw, raw)"}, "single matmul", "logits"),
        ({HEAD: "w = Neg (head_weight) logits = MatMul (final, w)"}, "not a constant", "logits"),
        ({FINAL: "final = Relu (x)"}, "do not depend on attention", "logits"),
        (
            {FINAL: "a = Cast <to = 1> (attention_mask) final = Add (a, projected)"},
            "'attention_mask' is used outside attention",
            "a",
        ),
    ],
)
def test_unsupported_head_names_the_node(replacements, reason_pattern, node_name):
    state = make_state(build_fused_decoder(replacements))
    apply_passes(state, lower_attention)
    assert_unsupported(state, split_lm_head, reason_pattern, node_name)
