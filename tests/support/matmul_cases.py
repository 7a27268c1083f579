"""Seeded single-node matmuls. As a script, saves this CPU's outputs to the .npz file in argv[1]."""

import sys

import numpy as np
import onnx
import onnxruntime

from gpiqa_ort.graph.lowering.weights import WeightFormat
from gpiqa_ort.kernels import get_host_target, get_instruction_sets
from tests.support.linear import make_random_matrix, run_linear, run_stock_matmul, select_target

# name: (format, whether it has zero points, m)
CASES = {
    "float": (WeightFormat(200), False, 11),
    "int4": (WeightFormat(832, 4, 32), False, 21),
    "int4, one row": (WeightFormat(256, 4, 128), False, 1),
    "int4, blocks of 16": (WeightFormat(64, 4, 16), False, 5),
    "int4, partial block": (WeightFormat(80, 4, 32), False, 5),
    "int4, zero points": (WeightFormat(96, 4, 32), True, 14),
    "int8": (WeightFormat(128, 8, 32), False, 14),
    "int8, zero points": (WeightFormat(128, 8, 64), True, 2),
}


def make_case(name):
    """Return the weight matrix, and activations with two outlier channels."""
    weight_format, has_zero_points, m = CASES[name]
    rng = np.random.default_rng(0)
    matrix, _ = make_random_matrix(rng, weight_format, 21, has_zero_points, name != "float")
    x = rng.standard_normal((m, weight_format.k), np.float32)
    x[:, [7, 50]] *= np.float32([30, 12])
    return matrix, x


def compute_stock_output(name):
    matrix, x = make_case(name)
    if matrix.format.is_quantized:
        return run_stock_matmul(matrix, x, accuracy_level=4)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> '
        "graph (float[m, k] x, float[k, n] w) => (float[m, n] y) { y = MatMul (x, w) }"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": x, "w": matrix.weights.numpy()})[0]


def compute_kernel_output(name, isa, target):
    matrix, x = make_case(name)
    return run_linear(isa, [select_target(matrix, target)], x, thread_count=1)


def save_outputs(path):
    """The keys are `stock/CASE`, and `ISA/TARGET/CASE` for the host's target and for x86."""
    outputs = {f"stock/{name}": compute_stock_output(name) for name in CASES}
    outputs |= {
        f"{isa.name}/{target}/{name}": compute_kernel_output(name, isa, target)
        for isa in get_instruction_sets()
        for target in (get_host_target(), "x86")
        for name in CASES
        if isa.nr
    }
    np.savez(path, **outputs)


if __name__ == "__main__":
    save_outputs(sys.argv[1])
