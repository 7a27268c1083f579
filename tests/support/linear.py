"""Random weight matrices, and their product through gpiqa.Linear or the stock operator."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.lowering.weights import ActivationFormat, WeightMatrix, pack_weights
from tests.support.ops import run_op

EPSILON = 1e-5


def pack_bytes(values, bits):
    if bits == 4:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
        values = values[..., ::2] | values[..., 1::2] << 4
    return values.astype(np.uint8)


def make_random_matrix(rng, weight_format, n, has_zero_points, has_bias):
    """Return a WeightMatrix, and its dequantized weights as float64 [k, n]."""
    k, bits = weight_format.k, weight_format.bits
    bias = ir.Tensor(rng.standard_normal(n, np.float32)) if has_bias else None
    if bits == 32:
        weights = rng.standard_normal((k, n), np.float32)
        return WeightMatrix(weight_format, n, ir.Tensor(weights), bias=bias), weights.astype(float)
    level_count, scale_shape = 2**bits, (n, weight_format.block_count)
    quantized = rng.integers(level_count, size=(*scale_shape, weight_format.block_size))
    scales = rng.standard_normal(scale_shape, np.float32) / level_count
    zero_points = (
        rng.integers(level_count, size=scale_shape)
        if has_zero_points
        else np.full(scale_shape, level_count // 2)
    )
    packed_weights = ir.Tensor(pack_bytes(quantized, bits))
    packed_zero_points = ir.Tensor(pack_bytes(zero_points, bits)) if has_zero_points else None
    matrix = WeightMatrix(
        weight_format, n, packed_weights, ir.Tensor(scales), packed_zero_points, bias
    )
    if weight_format.int8_activations == ActivationFormat.PER_ROW:
        mantissas, exponents = np.frexp(scales)
        scales = np.ldexp(np.trunc(mantissas * 256), exponents - 8)  # bfloat16, truncated
    weights = ((quantized - zero_points[..., None]) * scales[..., None]).reshape(n, -1)
    return matrix, weights[:, :k].T


def select_target(matrix, target):
    """Return `matrix` with the arithmetic of accuracy level 4 on `target`."""
    if not matrix.format.is_quantized:
        return matrix
    has_zero_points = matrix.zero_points is not None
    return replace(matrix, format=matrix.format.with_int8_activations(target, has_zero_points))


def run_linear(isa, matrices, x, gated=False, norm_weight=None, residual=None, thread_count=2):
    weight_format = matrices[0].format
    tensors = pack_weights(matrices, gated, isa.nr)
    *packed, column_sums = [tensor and tensor.numpy() for tensor in tensors]
    attributes = {
        "isa": isa.index,
        "K": x.shape[1],
        "N": sum(matrix.n for matrix in matrices) // (1 + gated),
        "bits": weight_format.bits,
        "block_size": weight_format.block_size,
        "int8_activations": int(weight_format.int8_activations),
        "gated": int(gated),
        "epsilon": EPSILON,
    }
    inputs = [x, *packed, norm_weight, residual, column_sums]
    return run_op("Linear", inputs, attributes, thread_count=thread_count)[0]


def run_stock_matmul(matrix, x, accuracy_level):
    tensors = (matrix.weights, matrix.scales, matrix.zero_points, None, matrix.bias)
    attributes = {
        "K": matrix.format.k,
        "N": matrix.n,
        "bits": matrix.format.bits,
        "block_size": matrix.format.block_size,
        "accuracy_level": accuracy_level,
    }
    inputs = [x, *(tensor and tensor.numpy() for tensor in tensors)]
    return run_op("MatMulNBits", inputs, attributes, constant_indices=range(1, 6))[0]
