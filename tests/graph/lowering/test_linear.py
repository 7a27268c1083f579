import numpy as np
import pytest

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import RMS_NORM
from gpiqa_ort.graph.lowering import linear
from gpiqa_ort.kernels import choose_instruction_set
from tests.graph.builder import (
    apply_passes,
    assert_graph_unchanged,
    assert_outputs_preserved,
    build_state,
    list_op_types,
    make_weights,
)

requires_gemm = pytest.mark.skipif(
    not choose_instruction_set().nr, reason="this instruction set has no GEMM kernel"
)
RNG = np.random.default_rng(0)
INITIALIZERS = {
    **make_weights(w1=(32, 32), w2=(32, 32), narrow=(32, 1), batched=(1, 32, 32)),
    **make_weights(bias=32, gamma=32, scales=(32, 2), scalar=()),
    "int4": RNG.integers(256, size=(32, 2, 8), dtype=np.uint8),
    "int8": RNG.integers(256, size=(32, 2, 16), dtype=np.uint8),
    "zero_points": RNG.integers(256, size=(32, 1), dtype=np.uint8),
    "halves": np.array([16, 16]),
    "uneven": np.array([31, 1]),
    "group_indices": np.zeros(32, np.int32),
}
PROJECTIONS = "a = MatMul (x, w1) b = MatMul (x, w2) "
SILU_GATE = "sigmoid = Sigmoid (a) silu = Mul (a, sigmoid) y = Mul (silu, b)"
SPLIT = "c = MatMul (x, w1) a, b = Split <axis = -1, num_outputs = 2> (c) "


def format_rounding(output, source):
    return f"{output}_half = Cast <to = 10> ({source}) {output} = Cast <to = 1> ({output}_half) "


def format_nbits(inputs, attributes="bits = 4, block_size = 16"):
    return f"com.microsoft.MatMulNBits <K = 32, N = 32, {attributes}> (x, {inputs})"


@pytest.mark.parametrize(("bias_input", "add_count"), [("", 1), (", bias", 2)])
def test_skip_norm_is_split(bias_input, add_count):
    nodes = f"""a = Relu (x)
        y, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1>
            (x, a, gamma{bias_input})"""
    state = build_state(nodes, "float[1, n, m] y, float[1, n, m] total", **INITIALIZERS)
    assert_outputs_preserved(state, linear.split_skip_norms)
    assert list_op_types(state.graph) == ["Gather", "Relu", *["Add"] * add_count, RMS_NORM]


@requires_gemm
@pytest.mark.parametrize(
    "matmul",
    [
        "MatMul (x, w1)",
        "MatMul (x, narrow)",
        format_nbits("int4, scales"),
        format_nbits('int4, scales, zero_points, "", bias'),
        format_nbits("int8, scales", "bits = 8, block_size = 16"),
    ],
)
def test_matmul_becomes_linear(matmul):
    state = build_state(f"y = {matmul}", **INITIALIZERS)
    passes = (linear.lower_matmuls, linear.pack_linear_weights)
    assert_outputs_preserved(state, *passes, tolerance=1e-4)
    assert list_op_types(state.graph) == ["Gather", "Linear"]


@pytest.mark.parametrize(
    ("function", "nodes"),
    [
        (linear.split_skip_norms, "y = com.microsoft.SkipLayerNormalization (x, x, gamma)"),
        (linear.lower_matmuls, "a = Transpose (x) y = MatMul (x, a)"),
        (linear.lower_matmuls, "y = MatMul (x, batched)"),
        (linear.lower_matmuls, "y = " + format_nbits("int4, scales", "bits = 2, block_size = 32")),
        (linear.lower_matmuls, "y = " + format_nbits("int4, scales", "block_size = 512")),
        (linear.lower_matmuls, "y = " + format_nbits("int4, scales, scales")),
        (linear.lower_matmuls, "y = " + format_nbits('int4, scales, "", group_indices')),
        (linear.lower_matmuls, "a = Neg (scales) y = " + format_nbits("int4, a")),
        (linear.pack_linear_weights, "y = MatMul (x, w1)"),
    ],
)
def test_other_operators_are_unchanged(function, nodes):
    assert_graph_unchanged(build_state(nodes, **INITIALIZERS), function)


@requires_gemm
@pytest.mark.parametrize(
    ("function", "nodes", "other_op_types"),
    [
        (linear.fold_biases, "a = MatMul (x, w1) y = Add (a, bias)", []),
        (linear.fold_biases, "a = MatMul (x, w1) b = Add (bias, a) y = Add (b, gamma)", ["Add"]),
        (linear.merge_qkv_projections, PROJECTIONS + "y = Concat <axis = -1> (b, a)", []),
        (linear.fold_silu_gates, PROJECTIONS + SILU_GATE, []),
        (linear.fold_silu_gates, PROJECTIONS + SILU_GATE.replace("silu, b", "b, silu"), []),
        (linear.fold_silu_gates, SPLIT + SILU_GATE, []),
        (linear.fold_silu_gates, SPLIT.replace("a, b", "b, a") + SILU_GATE, []),
        (
            linear.fold_silu_gates,
            "c = "
            + format_nbits('int4, scales, zero_points, "", bias')
            + "a, b = Split <axis = -1> (c, halves) "
            + SILU_GATE,
            [],
        ),
        (
            linear.fold_rms_norms,
            f"a = {RMS_NORM} <epsilon = 0.1> (x, gamma) y = MatMul (a, w1)",
            [],
        ),
        (linear.fold_residuals, "a = MatMul (x, w1) y = Add (x, a)", []),
        (linear.fold_residuals, "a = MatMul (x, w1) b = Relu (x) y = Add (a, b)", ["Relu"]),
        (linear.fold_residuals, "a = MatMul (x, w1) b = Add (a, x) y = Add (b, x)", ["Add"]),
    ],
)
def test_pattern_is_folded_into_one_linear(function, nodes, other_op_types):
    state = build_state(nodes, **INITIALIZERS)
    assert_outputs_preserved(state, linear.lower_matmuls, function, linear.pack_linear_weights)
    assert sorted(list_op_types(state.graph)) == sorted(["Gather", "Linear", *other_op_types])


@pytest.mark.parametrize(
    ("function", "nodes"),
    [
        (linear.fold_biases, "a = MatMul (x, w1) y = Add (a, scalar)"),
        (linear.fold_biases, "a = MatMul (x, w1) y = Add (a, x)"),
        (linear.fold_biases, "a = MatMul (x, w1) b = Add (a, bias) y = Mul (a, b)"),
        (linear.merge_qkv_projections, PROJECTIONS + "y = Concat <axis = 1> (a, b)"),
        (linear.merge_qkv_projections, PROJECTIONS + "y = Concat <axis = -1> (a, b, x)"),
        (
            linear.merge_qkv_projections,
            "a = MatMul (x, w1) c = Relu (x) b = MatMul (c, w2) y = Concat <axis = -1> (a, b)",
        ),
        (
            linear.merge_qkv_projections,
            f"a = MatMul (x, w1) b = {format_nbits('int4, scales')} y = Concat <axis = -1> (a, b)",
        ),
        (linear.fold_silu_gates, PROJECTIONS + SILU_GATE.replace("Sigmoid", "Tanh")),
        (linear.fold_silu_gates, PROJECTIONS + SILU_GATE.replace("Sigmoid (a)", "Sigmoid (x)")),
        (linear.fold_silu_gates, PROJECTIONS.replace("w2", "narrow") + SILU_GATE),
        (
            linear.fold_silu_gates,
            PROJECTIONS + SILU_GATE.replace("y =", "c =") + "y = Add (c, silu)",
        ),
        (linear.fold_silu_gates, SPLIT.replace("-1", "1") + SILU_GATE),
        (
            linear.fold_silu_gates,
            "c = MatMul (x, w1) a, b = Split <axis = -1> (c, uneven) " + SILU_GATE,
        ),
        (linear.fold_silu_gates, SPLIT + SILU_GATE.replace("y =", "d =") + "y = Add (d, b)"),
        (linear.fold_roundings, "a = MatMul (x, w1) b = Cast <to = 11> (a) y = Cast <to = 1> (b)"),
        (linear.fold_roundings, f"a = MatMul (x, w1) {format_rounding('b', 'a')} y = Add (a, b)"),
        (linear.fold_rms_norms, f"a = {RMS_NORM} <axis = 1> (x, gamma) y = MatMul (a, w1)"),
        (linear.fold_rms_norms, "a = LayerNormalization (x, gamma) y = MatMul (a, w1)"),
        (linear.fold_residuals, "a = MatMul (x, w1) y = Add (a, bias)"),
        (linear.fold_residuals, "a = MatMul (x, w1) b = Add (a, x) y = Mul (a, b)"),
    ],
)
def test_other_patterns_are_not_folded(function, nodes):
    state = build_state(nodes, **INITIALIZERS)
    apply_passes(state, linear.lower_matmuls)
    assert_graph_unchanged(state, function)


@requires_gemm
@pytest.mark.parametrize(
    "nodes",
    [
        f"a = {RMS_NORM} (x, gamma) {format_rounding('b', 'a')} y = MatMul (b, w1)",
        f"a = MatMul (x, w1) b = Add (a, bias) {format_rounding('c', 'b')} y = Add (c, x)",
        f"a = MatMul (x, w1) {format_rounding('b', 'x')} y = Add (a, b)",
        f"d = MatMul (x, w1) {format_rounding('c', 'd')}"
        f"a, b = Split <axis = -1> (c, halves) {SILU_GATE}",
    ],
)
def test_roundings_are_folded_into_one_linear(nodes):
    # The tolerance is far below float16's error, so an omitted or misplaced rounding fails.
    state = build_state(nodes, **INITIALIZERS)
    passes = (linear.fold_biases, linear.fold_roundings, linear.fold_silu_gates)
    passes += (linear.fold_rms_norms, linear.fold_residuals, linear.pack_linear_weights)
    assert_outputs_preserved(state, linear.lower_matmuls, *passes)
    assert list_op_types(state.graph) == ["Gather", "Linear"]


@requires_gemm
def test_unsupported_int8_matmul_is_refused_only_for_another_target():
    nodes = "y = " + format_nbits("int4, scales", "bits = 2, block_size = 32, accuracy_level = 4")
    state = build_state(nodes, **INITIALIZERS)
    assert_graph_unchanged(state, linear.lower_matmuls)
    other_target = "arm-neon" if state.isa.target == "x86" else "x86"
    state.isa = choose_instruction_set(target=other_target)
    with pytest.raises(UnsupportedGraphError, match="the host's arithmetic"):
        apply_passes(state, linear.lower_matmuls)
