import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi._pybind_state import quantize_matmul_bnb4

from gpiqa_ort.graph.fusion.dequantization import convert_quantized_weights
from gpiqa_ort.model.session import ORT_VERSION
from tests.graph.builder import (
    assert_graph_unchanged,
    assert_outputs_preserved,
    build_state,
    list_op_types,
    make_weights,
)

K, N = 80, 24  # K is not a multiple of the block size


def build_qdq_state(dtype, scale_shape, attributes, has_zero_points):
    rng, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    initializers = make_weights(projection=(32, K)) | {
        name: rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
        for name, shape in (("values", (K, N)), ("zero_points", scale_shape))
    }
    scales = rng.uniform(0.5, 1, scale_shape) / limits.max
    zero_points = ", zero_points" * has_zero_points
    nodes = f"""a = MatMul (x, projection)
        weights = DequantizeLinear <{attributes}> (values, scales{zero_points})
        y = MatMul (a, weights)"""
    state = build_state(nodes, scales=np.float32(scales), **initializers)
    state.graph.opset_imports[""] = 21
    return state


@pytest.mark.skipif(ORT_VERSION < (1, 32), reason="earlier releases fuse fewer patterns")
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("scale_shape", "attributes", "op_type"),
    [
        ((), "axis = 1", "MatMulNBits"),
        ((N,), "axis = 1", "MatMulNBits"),
        ((N,), "axis = -1", "MatMul"),
        ((3, N), "axis = 0, block_size = 32", "MatMulNBits"),
        ((K,), "axis = 0", "MatMul"),
        ((10, N), "axis = 0, block_size = 8", "MatMul"),
        ((K, 2), "axis = 1, block_size = 16", "MatMul"),
    ],
)
def test_qdq_weights_keep_the_arithmetic_of_the_optimized_graph(
    dtype, scale_shape, attributes, op_type, has_zero_points
):
    state = build_qdq_state(dtype, scale_shape, attributes, has_zero_points)
    assert_outputs_preserved(state, convert_quantized_weights)
    assert list_op_types(state.graph) == ["Gather", "MatMul", op_type]


def test_dequantized_activation_is_unchanged():
    nodes = "a = QuantizeLinear (x, scale) y = DequantizeLinear (a, scale)"
    assert_graph_unchanged(build_state(nodes, scale=np.float32(0.1)), convert_quantized_weights)


@pytest.mark.parametrize("quant_type", [0, 1], ids=["fp4", "nf4"])
def test_bnb4_weights_are_dequantized_exactly(quant_type):
    rows = make_weights(rows=(N + 1, 32))["rows"]
    codes, scales = np.zeros(rows.size // 2, np.uint8), np.zeros(-(-rows.size // 64), np.float32)
    quantize_matmul_bnb4(codes, rows, scales, 64, quant_type, N + 1, 32)
    attributes = f"K = 32, N = {N + 1}, block_size = 64, quant_type = {quant_type}"
    nodes = f"y = com.microsoft.MatMulBnb4 <{attributes}> (x, codes, scales)"
    state = build_state(nodes, codes=codes, scales=scales)
    assert_outputs_preserved(state, convert_quantized_weights, tolerance=1e-6)
    assert list_op_types(state.graph) == ["Gather", "MatMul"]
