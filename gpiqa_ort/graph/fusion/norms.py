"""Fuse the RMS normalization that torch traces into one stock operator."""

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.ir_utils import (
    RMS_NORM,
    add_constant,
    add_node,
    find_nodes,
    get_attribute,
    get_constant,
    get_input,
    get_optional_input,
    get_producer,
    get_scalar,
    iter_commuted_inputs,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.state import RewriteState


def fuse_rms_norms(state: RewriteState) -> None:
    """Fuse weight * (x * (1 / sqrt(mean(x ** 2) + epsilon))), with the mean on the last axis."""
    for weight_mul in find_nodes(state.graph, "Mul"):
        for weight, normalized in iter_commuted_inputs(weight_mul):
            tensor = weight.const_value
            if tensor is None or len(tensor.shape) != 1 or tensor.size <= 1:
                continue
            for source, inverse_rms in iter_commuted_inputs(get_producer(normalized, "Mul")):
                if epsilon := _match_inverse_rms(inverse_rms, source):
                    fused_output = add_node(
                        weight_mul, RMS_NORM, [source, weight], epsilon=epsilon, axis=-1
                    )
                    replace_value(weight_mul.outputs[0], fused_output)
    # A Shape consumer would keep a norm alive after it is folded. Its input has the same shape.
    for shape_node in find_nodes(state.graph, "Shape"):
        if (norm := get_producer(get_input(shape_node), RMS_NORM)) is not None:
            shape_node.replace_input_with(0, get_input(norm))
    remove_unused_nodes(state.model)


def add_head_norm(
    before: ir.Node, value: ir.Value, weight: ir.Value, head_size: int, epsilon: float
) -> ir.Value:
    """Apply an RMS norm to each head of `value`, which is [batch, tokens, heads * `head_size`]."""
    heads = add_node(before, "Reshape", [value, add_constant(before.graph, [0, 0, -1, head_size])])
    normalized = add_node(before, RMS_NORM, [heads, weight], epsilon=epsilon, axis=-1)
    return add_node(before, "Reshape", [normalized, add_constant(before.graph, [0, 0, -1])])


def _match_inverse_rms(value: ir.Value, source: ir.Value) -> float | None:
    """Return epsilon if `value` is 1 / sqrt(mean(source ** 2) + epsilon), else None."""
    reciprocal = get_producer(value, "Div")
    if reciprocal is None or get_scalar(get_input(reciprocal)) != 1:
        return None
    if (sqrt := get_producer(get_input(reciprocal, 1), "Sqrt")) is None:
        return None
    for mean_square, epsilon in iter_commuted_inputs(get_producer(get_input(sqrt), "Add")):
        if (mean := get_producer(mean_square, "ReduceMean")) is None:
            continue
        axes = get_attribute(mean, "axes", get_constant(get_optional_input(mean, 1)))
        power = get_producer(get_input(mean), "Pow")
        if np.array_equal(axes, [-1]) and power and get_input(power) is source:
            return get_scalar(epsilon) if get_scalar(get_input(power, 1)) == 2 else None
    return None
