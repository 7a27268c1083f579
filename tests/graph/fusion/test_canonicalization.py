import numpy as np
import onnx_ir as ir
import pytest

from gpiqa_ort.graph.fusion.canonicalization import canonicalize_graph, fold_weight_views
from tests.graph.builder import (
    assert_graph_unchanged,
    assert_outputs_preserved,
    build_state,
    list_op_types,
    make_weights,
)

INITIALIZERS = make_weights(weight=(32, 32), bias=32) | {
    "flat_shape": [-1, 32],
    "batch_shape": [1, -1, 32],
    "half_weight": make_weights(weight=(32, 32))["weight"].astype(np.float16),
    "copied_shape": [0, 32],
    "int8_table": np.ones((40, 32), np.int8),
}


def test_cast_of_a_selection_with_a_boolean_condition_is_removed():
    state = build_state("a = IsNaN (x) b = Where (a, x, x) y = Cast <to = 1> (b)")
    assert_outputs_preserved(state, canonicalize_graph)
    assert "Cast" not in list_op_types(state.graph)


def test_identity_and_float_cast_are_removed():
    state = build_state("a = Identity (x) b = Cast <to = 1> (a) y = Relu (b)")
    assert_outputs_preserved(state, canonicalize_graph)
    assert list_op_types(state.graph) == ["Gather", "Relu"]


@pytest.mark.parametrize(("transposed", "weight_ops"), [(0, []), (1, ["Transpose"])])
def test_gemm_between_reshapes_becomes_matmul(transposed, weight_ops):
    nodes = f"""a = Reshape (x, flat_shape)
        b = Gemm <transB = {transposed}> (a, weight, bias)
        y = Reshape (b, batch_shape)"""
    state = build_state(nodes, **INITIALIZERS)
    assert_outputs_preserved(state, canonicalize_graph)
    assert list_op_types(state.graph) == ["Gather", *weight_ops, "MatMul", "Add"]
    assert state.graph.outputs[0].name == "y"


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Reshape (x, flat_shape) y = Gemm <alpha = 2.0> (a, weight)",
        "a = Reshape (x, flat_shape) y = Gemm <beta = 2.0> (a, weight, bias)",
        "a = Reshape (x, flat_shape) y = Gemm <transA = 1> (a, a)",
        "a = IsNaN (x) y = Cast <to = 1> (a)",
        "a = Cast <to = 6> (x) y = Cast <to = 1> (a)",
        "a = Cast <to = 1> (input_ids) y = Mul (x, a)",
        "a = Gather (int8_table, input_ids) b = Abs (a) c = Cast <to = 1> (b) y = Mul (x, c)",
        "a = IsNaN (x) b = And (a, a) y = Cast <to = 1> (b)",
        "a = Shape (x) b = Cast <to = 1> (a) y = Mul (x, b)",
    ],
)
def test_scaled_gemm_and_converting_cast_are_unchanged(nodes):
    assert_graph_unchanged(build_state(nodes, **INITIALIZERS), canonicalize_graph)


@pytest.mark.parametrize(
    "view",
    [
        "Transpose (embedding)",
        "Transpose <perm = [1, 0]> (weight)",
        "Reshape (weight, flat_shape)",
        "Cast <to = 1> (half_weight)",
    ],
)
def test_weight_view_becomes_an_initializer(view):
    state = build_state(f"view = {view} y = MatMul (x, view)", **INITIALIZERS)
    assert_outputs_preserved(state, fold_weight_views)
    assert list_op_types(state.graph) == ["Gather", "MatMul"]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Transpose (x)",
        "a = Cast <to = 6> (half_weight) b = Cast <to = 1> (a) y = MatMul (x, b)",
        "shape = Shape (x) y = Reshape (weight, shape)",
        "view = Reshape (weight, copied_shape) y = MatMul (x, view)",
        "view = Transpose (int4_weight) a = Cast <to = 1> (view) y = Add (x, a)",
        "view = Transpose (strings) a = Cast <to = 1> (view) y = Add (x, a)",
    ],
)
def test_unfoldable_view_is_unchanged(nodes):
    int4_weight = np.zeros((32, 1), ir.DataType.INT4.numpy())
    strings = np.array([["1"]], object)
    state = build_state(nodes, **INITIALIZERS, int4_weight=int4_weight, strings=strings)
    assert_graph_unchanged(state, fold_weight_views)
