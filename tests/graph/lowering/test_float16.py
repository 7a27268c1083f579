"""Widened graphs must round exactly where the CPU provider rounds the float16 graph."""

import platform

import numpy as np
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from gpiqa_ort.graph.fusion.canonicalization import canonicalize_graph, fold_weight_views
from gpiqa_ort.graph.fusion.dequantization import convert_quantized_weights
from gpiqa_ort.graph.lowering.float16 import FLOAT16_KERNELS, insert_roundings, widen_float16
from gpiqa_ort.model.session import ORT_VERSION
from tests.graph.builder import (
    HIDDEN_SIZE,
    TOKEN_IDS,
    VOCABULARY_SIZE,
    apply_passes,
    assert_graph_unchanged,
    build_state,
    make_weights,
    run_model,
)

pytestmark = pytest.mark.skipif(
    platform.machine().lower() not in {"x86_64", "amd64"} or ORT_VERSION < (1, 32),
    reason="other builds of ONNX Runtime have other float16 kernels",
)
WEIGHTS = {
    name: array.astype(np.float16)
    for name, array in make_weights(
        embedding=(VOCABULARY_SIZE, HIDDEN_SIZE), a=HIDDEN_SIZE, b=HIDDEN_SIZE, matrix=(32, 32)
    ).items()
} | {"large": np.float16(60000), "shape": [1, -1, 32]}
WEIGHTS |= {"int8_matrix": (100 * WEIGHTS["matrix"]).astype(np.int8), "scale": np.float16(0.01)}
NORM = "SimplifiedLayerNormalization <axis = -1>"


def run_stock_and_widened(nodes):
    state = build_state(nodes, "float16[1, n, m] y", **WEIGHTS)
    state.graph.opset_imports[""] = 21
    [expected] = run_model(state.model, {"input_ids": TOKEN_IDS})
    apply_passes(state, canonicalize_graph, convert_quantized_weights)
    apply_passes(state, widen_float16, fold_weight_views, insert_roundings)
    [actual] = run_model(state.model, {"input_ids": TOKEN_IDS})
    assert (expected.dtype, actual.dtype) == (np.float16, np.float32)
    return actual, expected


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Mul (x, a) q = Add (p, b) y = Mul (q, q)",
        "p = MatMul (x, matrix) q = Sigmoid (p) r = Mul (p, q) y = Add (r, x)",
        f"p = {NORM} (x, a) q = Mul (p, b) y = Add (q, p)",
        f"p = Mul (x, a) q = {NORM} (p, a) y = Mul (q, b)",  # the norm is isolated
        f"p = Mul (x, a) q = {NORM} (p, a) r = {NORM} (q, b) y = Add (p, r)",
        "p = Mul (x, a) q = Reshape (p, shape) y = Add (q, b)",
        "p = Mul (x, a) q = Concat <axis = -1> (p, x) y = Mul (q, q)",
        "p = Mul (x, a) q = Concat <axis = -1> (x, p) y = Mul (q, q)",
        "p = Cast <to = 1> (x) q = Exp (p) r = Cast <to = 10> (q) s = Concat <axis = -1> (r, x) "
        "y = Mul (s, s)",
    ],
)
def test_roundings_match_the_cpu_provider(nodes):
    actual, expected = run_stock_and_widened(nodes)
    # One missing or extra rounding changes about a quarter of the elements.
    assert np.mean(actual != expected) < 0.01


@pytest.mark.parametrize(
    ("middle_node", "overflows"), [("Neg (q)", False), ("Concat <axis = -1> (x, q)", True)]
)
def test_overflow_occurs_only_where_a_value_is_rounded(middle_node, overflows):
    nodes = f"""p = Mul (x, large) q = Mul (p, large) r = {middle_node}
        s = Div (r, large) y = Div (s, large)"""
    actual, expected = run_stock_and_widened(nodes)
    assert np.isinf(expected).any() == overflows
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_matmul_of_dequantized_weights_is_not_rounded():
    nodes = """p = Mul (x, a) weights = DequantizeLinear (int8_matrix, scale)
        q = MatMul (p, weights) y = Concat <axis = -1> (x, q)"""
    actual, expected = run_stock_and_widened(nodes)
    assert np.mean(actual != expected) < 0.01


def test_listed_kernels_exist_in_onnx_runtime():
    assert {
        kernel.op_name
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
        and any("tensor(float16)" in types for types in kernel.type_constraints.values())
    } >= FLOAT16_KERNELS


def test_float16_constant_behind_a_cast_is_not_an_activation():
    state = build_state("p = Cast <to = 1> (a) y = Mul (x, p)", a=WEIGHTS["a"])
    assert_graph_unchanged(state, widen_float16)
    assert (state.has_float16_activations, state.cache_dtype) == (False, "float32")
