"""The quantizers on random matrices, and the recipes that select them."""

import numpy as np
import pytest
import torch
from gpiqa_export.quantizers.blocks import BlockFormat, QuantizedMatrix
from gpiqa_export.quantizers.equalization import whiten_matrix
from gpiqa_export.quantizers.ldlq import estimate_losses, quantize_ldlq
from gpiqa_export.recipes import RECIPES
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import matmul_nbits_quantizer

from gpiqa_ort.inputs.export_settings import PRECISIONS


def unpack_int4(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


def dequantize(matrix):
    values, zero_points = matrix.quantized_values, 128
    if matrix.format.bits == 4:
        values = unpack_int4(values)
        zero_points = unpack_int4(matrix.zero_points)[:, : values.shape[1], None]
    blocks = (values.astype(np.float32) - zero_points) * matrix.scales[..., None]
    return blocks.reshape(len(values), -1)[:, : matrix.k]


def quantize_symmetrically(matrix):
    """ONNX Runtime's default 4-bit rounding."""
    config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(32, is_symmetric=True)
    quantizer = matmul_nbits_quantizer.DefaultWeightOnlyQuantizer(config)
    values, scales, _ = quantizer.qbits_block_quant(matrix.T.copy())
    scales = scales.reshape(len(matrix), -1)
    zero_points = np.full(scales.shape, 0x88, np.uint8)
    return QuantizedMatrix(BlockFormat(4), matrix.shape[1], values, scales, zero_points)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(40, 200))
def test_ldlq_has_lower_error_than_rtn_on_correlated_inputs(seed, k):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((24, k), np.float32)
    matrix[0] = 0
    inputs = rng.standard_normal((500, k // 2)) @ rng.standard_normal((k // 2, k))
    inputs[:, 3] = 0
    hessian = torch.tensor(inputs.T @ inputs / 500 + 0.01 * k * np.eye(k)).float()
    ldlq_error, rtn_error = (
        np.linalg.norm(inputs @ (dequantize(quantized) - matrix).T)
        for quantized in (
            quantize_ldlq(torch.tensor(matrix), hessian, torch.ones(24), BlockFormat(4), 16),
            quantize_symmetrically(matrix),
        )
    )
    assert ldlq_error < 0.7 * rtn_error


def make_hessian(rng, size):
    factors = rng.standard_normal((size // 2, size))
    return torch.tensor(factors.T @ factors / size + 0.05 * np.eye(size)).float()


def compute_loss(matrix, quantized, input_hessian, output_hessian):
    errors = torch.tensor(dequantize(quantized)) - matrix
    return float(torch.trace(output_hessian @ errors @ input_hessian @ errors.T))


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(90, 140), st.integers(90, 200))
def test_feedback_along_rows_lowers_the_loss(seed, n, k):
    rng = np.random.default_rng(seed)
    matrix = torch.tensor(rng.standard_normal((n, k), np.float32))
    input_hessian, output_hessian = make_hessian(rng, k), make_hessian(rng, n)
    two_sided_loss, one_sided_loss = (
        compute_loss(
            matrix,
            quantize_ldlq(matrix, input_hessian, rows, BlockFormat(4), 4),
            input_hessian,
            output_hessian,
        )
        for rows in (output_hessian, output_hessian.diagonal())
    )
    assert two_sided_loss < 0.7 * one_sided_loss


@pytest.mark.parametrize("block_format", [BlockFormat(4), BlockFormat(4, 128), BlockFormat(8, 64)])
def test_estimate_and_size_match_the_quantized_matrix(block_format):
    rng = np.random.default_rng(0)
    matrix = torch.tensor(rng.standard_normal((200, 384), np.float32))
    hessians = make_hessian(rng, 384), make_hessian(rng, 200)
    quantized = quantize_ldlq(matrix, *hessians, block_format, 10)
    [estimate] = estimate_losses(matrix, *hessians, [block_format])
    assert compute_loss(matrix, quantized, *hessians) == pytest.approx(estimate, rel=0.2)
    arrays = (quantized.quantized_values, quantized.scales, quantized.zero_points)
    size_bytes = sum(array.nbytes for array in arrays if array is not None)
    assert size_bytes == block_format.compute_size_bytes(200, 384)


def test_whitening_keeps_the_matrix_and_lowers_the_loss():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((700, 64)) + 3 * rng.standard_normal(64)
    matrix, hessian = torch.tensor(rows).float(), make_hessian(rng, 64)
    whitened, whitened_hessian, basis = whiten_matrix(matrix, hessian)
    torch.testing.assert_close(whitened @ basis, matrix, rtol=0, atol=1e-3)
    whitened_error, plain_error = (
        torch.tensor(dequantize(quantize_ldlq(*arguments, torch.ones(700), BlockFormat(4), 4)))
        @ transform
        - matrix
        for *arguments, transform in (
            (whitened, whitened_hessian, basis),
            (matrix, hessian, torch.eye(64)),
        )
    )
    whitened_loss, plain_loss = (
        (item @ hessian * item).sum() for item in (whitened_error, plain_error)
    )
    assert whitened_loss < 0.5 * plain_loss


def test_recipes_cover_every_precision():
    assert set(RECIPES) == {("int4", "calibrated"), *((name, "nearest") for name in PRECISIONS)}
