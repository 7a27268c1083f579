import numpy as np
import pytest

from gpiqa_ort.graph.fusion.norms import fuse_rms_norms
from gpiqa_ort.graph.ir_utils import RMS_NORM, find_nodes, get_input
from tests.graph.builder import (
    TOKEN_IDS,
    apply_passes,
    assert_graph_unchanged,
    assert_outputs_preserved,
    build_state,
    list_op_types,
    make_weights,
    run_model,
)

NODES = """
squares = Pow (x, exponent)
mean = ReduceMean (squares, axes)
shifted = Add (mean, epsilon)
rms = Sqrt (shifted)
inverse = Div (numerator, rms)
normalized = Mul (x, inverse)
y = Mul (weight, normalized)
"""
INITIALIZERS = make_weights(weight=32) | {
    "exponent": np.float32(2),
    "axes": [-1],
    "epsilon": np.float32(0.01),
    "numerator": np.float32(1),
}
COMMUTED_NODES = (
    NODES.replace("mean, epsilon", "epsilon, mean")
    .replace("x, inverse", "inverse, x")
    .replace("weight, normalized", "normalized, weight")
)


@pytest.mark.parametrize("nodes", [NODES, COMMUTED_NODES], ids=["traced", "commuted"])
def test_rms_norm_is_fused(nodes):
    # ONNX Runtime 1.24 drops a commuted epsilon, so the reference is always the traced form.
    inputs = {"input_ids": TOKEN_IDS}
    expected = run_model(build_state(NODES, **INITIALIZERS).model, inputs)
    state = build_state(nodes, **INITIALIZERS)
    apply_passes(state, fuse_rms_norms)
    np.testing.assert_allclose(run_model(state.model, inputs), expected, atol=1e-5)
    assert list_op_types(state.graph) == ["Gather", RMS_NORM]


def test_shape_of_norm_output_is_read_from_its_input():
    outputs = "float[1, n, m] y, int64[3] shape"
    state = build_state(NODES + "shape = Shape (y)", outputs, **INITIALIZERS)
    assert_outputs_preserved(state, fuse_rms_norms)
    assert get_input(find_nodes(state.graph, "Shape")[0]).name == "x"


@pytest.mark.parametrize(
    "overrides",
    [
        {"exponent": np.float32(4)},
        {"axes": [1]},
        {"axes": [-2, -1]},
        {"axes": -1},
        {"numerator": np.float32(2)},
        {"epsilon": np.ones(32, np.float32)},
        {"weight": np.ones(1, np.float32)},
        {"weight": np.ones((7, 32), np.float32)},
    ],
)
def test_other_constants_are_unchanged(overrides):
    assert_graph_unchanged(build_state(NODES, **INITIALIZERS | overrides), fuse_rms_norms)


def test_norm_of_another_value_is_unchanged():
    nodes = "other = Relu (x)" + NODES.replace("x, inverse", "other, inverse")
    assert_graph_unchanged(build_state(nodes, **INITIALIZERS), fuse_rms_norms)
