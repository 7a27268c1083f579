"""Compare gpiqa.Linear with NumPy and with stock MatMulNBits, on every instruction set."""

from dataclasses import replace
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpiqa_ort.graph.lowering.weights import (
    ActivationFormat,
    WeightFormat,
    WeightMatrix,
    pack_weights,
)
from gpiqa_ort.kernels import get_host_target, get_instruction_sets
from tests.support.linear import (
    EPSILON,
    make_random_matrix,
    run_linear,
    run_stock_matmul,
    select_target,
)

pytestmark = pytest.mark.parametrize(
    "isa", [isa for isa in get_instruction_sets() if isa.nr], ids=lambda isa: isa.name
)
M_SIZES = st.integers(1, 30) | st.sampled_from([97, 200])
N_SIZES = st.integers(1, 80)
K_SIZES = st.integers(1, 200) | st.sampled_from([576, 800, 1600])
BLOCK_SIZES = st.sampled_from([16, 32, 64, 128, 256])
QUANTIZED_FORMATS = st.builds(
    WeightFormat, K_SIZES, st.sampled_from([4, 8]), BLOCK_SIZES, st.booleans()
)
PER_ROW_FORMATS = st.builds(
    lambda block_count, size: WeightFormat(block_count * size, 4, size, ActivationFormat.PER_ROW),
    st.sampled_from([1, 2, 5, 27]),
    st.sampled_from([32, 64, 256]),
)
FORMATS = QUANTIZED_FORMATS | st.builds(WeightFormat, K_SIZES)
SEEDS = st.integers(0, 2**32)


def fake_quantize_int8(x, block_size):
    m, k = x.shape
    blocks = np.pad(x, [(0, 0), (0, -k % block_size)]).reshape(m, -1, block_size)
    absmax = np.abs(blocks).max(-1, keepdims=True)
    quantized = np.rint(blocks * (np.float32(127) / np.where(absmax, absmax, np.float32(1))))
    return (quantized * absmax.astype(float) / 127).reshape(m, -1)[:, :k]


def fake_quantize_rows(x):
    maximum = x.max(-1, keepdims=True, initial=0)
    value_range = maximum - x.min(-1, keepdims=True, initial=0)
    multiplier = np.float32(255) / np.where(value_range, value_range, np.float32(1))
    zero_point = np.rint(127 - maximum * multiplier)
    quantized = np.clip(np.rint(x * multiplier) + zero_point, -128, 127)
    return (quantized - zero_point) / multiplier.astype(float)


@given(SEEDS, FORMATS, M_SIZES, N_SIZES, st.lists(st.booleans(), min_size=5, max_size=5))
def test_linear_matches_numpy(isa, seed, weight_format, m, n, flags):
    assert_linear_matches_numpy(isa, seed, weight_format, m, n, flags)


@settings(max_examples=25)
@given(SEEDS, PER_ROW_FORMATS, M_SIZES, N_SIZES, st.lists(st.booleans(), min_size=4, max_size=4))
def test_per_row_linear_matches_numpy(isa, seed, weight_format, m, n, flags):
    assert_linear_matches_numpy(isa, seed, weight_format, m, n, [False, *flags])


def assert_linear_matches_numpy(isa, seed, weight_format, m, n, flags):
    has_zero_points, has_bias, gated, has_norm, has_residual = flags
    rng, k = np.random.default_rng(seed), weight_format.k
    pairs = [make_random_matrix(rng, weight_format, n, has_zero_points, has_bias) for _ in range(2)]
    x = rng.standard_normal((m, k), np.float32)
    x[0, : weight_format.block_size] = 0
    norm_weight = rng.standard_normal(k, np.float32) if has_norm else None
    residual = rng.standard_normal((m, n * (2 - gated)), np.float32) if has_residual else None

    lhs = x
    if has_norm:
        lhs = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + np.float32(EPSILON)) * norm_weight
    if weight_format.int8_activations == ActivationFormat.PER_ROW:
        lhs = fake_quantize_rows(lhs)
    elif weight_format.int8_activations:
        lhs = fake_quantize_int8(lhs, weight_format.block_size)
    gate, up = (
        lhs @ weights + (matrix.bias.numpy() if has_bias else 0) for matrix, weights in pairs
    )
    expected = gate * (1 + np.tanh(gate / 2)) / 2 * up if gated else np.hstack([gate, up])
    expected += residual if has_residual else 0
    # A 1-ULP difference in the norm can round an activation to the adjacent int8 value.
    tolerance = 5e-3 if has_norm and weight_format.int8_activations else 2e-5
    actual = run_linear(isa, [matrix for matrix, _ in pairs], x, gated, norm_weight, residual)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max() + 1e-6)


@given(SEEDS, QUANTIZED_FORMATS, M_SIZES, N_SIZES, st.booleans(), st.booleans())
def test_linear_matches_matmul_nbits(isa, seed, weight_format, m, n, has_zero_points, has_bias):
    rng, k = np.random.default_rng(seed), weight_format.k
    matrix, _ = make_random_matrix(rng, weight_format, n, has_zero_points, has_bias)
    x = rng.standard_normal((m, k), np.float32)
    expected = run_stock_matmul(matrix, x, 4 if weight_format.int8_activations else 0)
    if weight_format.int8_activations:
        matrix = select_target(matrix, get_host_target())
    # MatMulNBits rounds ties differently. Unquantized activations would give 30 times this error.
    error = np.abs(run_linear(isa, [matrix], x) - expected)
    assert np.median(error) <= 1e-4 * np.abs(expected).mean() + 1e-6
    assert error.max() <= 5e-3 * np.abs(expected).max() + 1e-6


@given(SEEDS, FORMATS | PER_ROW_FORMATS, st.booleans())
def test_linear_is_invariant_to_batch_and_thread_count(isa, seed, weight_format, has_zero_points):
    rng, k = np.random.default_rng(seed), weight_format.k
    has_zero_points &= weight_format.int8_activations != ActivationFormat.PER_ROW
    matrices = [
        make_random_matrix(rng, weight_format, 50, has_zero_points, True)[0] for _ in range(2)
    ]
    x, norm_weight = rng.standard_normal((130, k), np.float32), np.ones(k, np.float32)
    full_batch = run_linear(isa, matrices, x, True, norm_weight, thread_count=3)
    for rows in (slice(129, 130), slice(3, 5), slice(7, 18), slice(20, 61)):
        partial_batch = run_linear(isa, matrices, x[rows], True, norm_weight, thread_count=1)
        np.testing.assert_array_equal(partial_batch, full_batch[rows])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("weight_byte", [0, 255])
def test_int8_dot_product_does_not_saturate(isa, bits, sign, weight_byte):
    weights = ir.Tensor(np.full((1, 1, 32 * bits), weight_byte, np.uint8))
    matrix = WeightMatrix(
        WeightFormat(256, bits, 256, True), 1, weights, ir.Tensor(np.float32([[1]]))
    )
    x = np.full((20, 256), 127 * sign, np.float32)
    expected = 256 * 127 * sign * (weight_byte % 2**bits - 2 ** (bits - 1))
    assert (run_linear(isa, [matrix], x) == expected).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("m", [2, 20], ids=["packed", "unpacked"])
def test_dot_product_is_exact_at_the_largest_distance_from_the_zero_point(isa, bits, m):
    weights = np.uint8([0, 255]).repeat(4 * bits).reshape(2, 1, -1)
    tensors = [weights, np.ones((2, 1), np.float32), np.uint8([[2**bits - 1], [0]])]
    matrix = WeightMatrix(WeightFormat(32, bits, 32, True), 2, *map(ir.Tensor, tensors))
    x = np.resize(np.float32([127, -127]), m).repeat(32).reshape(m, 32)
    expected = np.outer(x.sum(1), [1 - 2**bits, 2**bits - 1])
    np.testing.assert_array_equal(run_linear(isa, [matrix], x), expected)


@settings(max_examples=25)
@given(SEEDS, QUANTIZED_FORMATS | PER_ROW_FORMATS, M_SIZES, N_SIZES, st.booleans())
def test_fp16_scales_give_the_same_bits_as_float_scales(isa, seed, weight_format, m, n, gated):
    rng = np.random.default_rng(seed)
    matrix, _ = make_random_matrix(rng, weight_format, n, False, False)
    scales = matrix.read_scales().astype(np.float16).astype(np.float32)
    matrices = [replace(matrix, scales=ir.Tensor(scales))] * 2
    x = rng.standard_normal((m, weight_format.k), np.float32)
    assert pack_weights(matrices, gated, isa.nr)[1].shape[-1] == isa.nr // 2
    with mock.patch.object(WeightMatrix, "has_fp16_scales", return_value=False):
        expected = run_linear(isa, matrices, x, gated)
    np.testing.assert_array_equal(run_linear(isa, matrices, x, gated), expected)


@pytest.mark.parametrize(
    ("block_count", "scale", "is_fp16"),
    [(256, 0.5, True), (257, 0.5, False), (1, 0.1, False), (1, 2.0**16, False)],
)
def test_scales_are_fp16_only_if_exact_and_within_the_limit(isa, block_count, scale, is_fp16):
    weights = ir.Tensor(np.full((1, block_count, 8), 0x99, np.uint8))
    scales = ir.Tensor(np.full((1, block_count), scale, np.float32))
    matrix = WeightMatrix(WeightFormat(16 * block_count, 4, 16), 1, weights, scales)
    assert pack_weights([matrix], False, isa.nr)[1].shape[-1] == isa.nr >> is_fp16
    x = np.ones((1, matrix.format.k), np.float32)
    assert run_linear(isa, [matrix], x).item() == pytest.approx(x.size * scale)


def test_fp16_scales_beyond_the_limit_are_rejected(isa):
    weight_format = WeightFormat(16 * 257, 4, 16)
    matrix, _ = make_random_matrix(np.random.default_rng(0), weight_format, 1, False, False)
    with (
        mock.patch.object(WeightMatrix, "has_fp16_scales", return_value=True),
        pytest.raises(Exception, match="fp16 scales need at most 256 blocks"),
    ):
        run_linear(isa, [matrix], np.ones((1, weight_format.k), np.float32))


@pytest.mark.parametrize("value", [-255, 255])
def test_per_row_dot_product_does_not_saturate(isa, value):
    """A constant row maps to -128 or 127, and its zero point to the other end of the range."""
    weights = ir.Tensor(np.full((1, 1, 128), 255, np.uint8))
    weight_format = WeightFormat(256, 4, 256, ActivationFormat.PER_ROW)
    matrix = WeightMatrix(weight_format, 1, weights, ir.Tensor(np.float32([[1]])))
    x = np.full((20, 256), value, np.float32)
    assert (run_linear(isa, [matrix], x) == 256 * value * 7).all()


@pytest.mark.parametrize(
    "weight_format",
    [
        WeightFormat(40),
        WeightFormat(40, 4, 32, True),
        WeightFormat(40, 8, 16, False),
        WeightFormat(64, 4, 32, ActivationFormat.PER_ROW),
    ],
)
@pytest.mark.parametrize("non_finite", [np.nan, -np.nan, np.inf, -np.inf])
def test_non_finite_input_propagates_only_to_its_row(isa, weight_format, non_finite):
    matrix, _ = make_random_matrix(np.random.default_rng(0), weight_format, 5, False, False)
    x = np.ones((3, weight_format.k), np.float32)
    x[1, 37] = non_finite
    assert np.isfinite(run_linear(isa, [matrix], x)).any(1).tolist() == [True, False, True]
