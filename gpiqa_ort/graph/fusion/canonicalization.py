"""Passes that reduce equivalent subgraphs to one form, so later passes match one pattern."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, RemoveInitializersFromInputsPass

from gpiqa_ort.graph.ir_utils import (
    NON_FLOAT_OPS,
    Array,
    add_constant,
    add_node,
    bypass_node,
    find_dependent_values,
    find_float16_values,
    find_nodes,
    get_attribute,
    get_constant,
    get_graph_input,
    get_input,
    get_optional_input,
    get_producer,
    get_signature,
    is_intermediate,
    make_lazy_tensor,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.signature import INPUT_IDS

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# The input that has the type of the output, if it is not the first.
_TYPED_INPUT_INDICES = {"Where": 1, "DequantizeLinear": 1, "GatherBlockQuantized": 2}


def canonicalize_graph(state: RewriteState) -> None:
    """Remove no-op nodes and convert Gemm to MatMul."""
    RemoveInitializersFromInputsPass()(state.model)
    IdentityEliminationPass()(state.model)
    remove_noop_casts(state.graph)
    _expand_quick_gelus(state.graph)
    _convert_gemms_to_matmuls(state.graph)
    remove_unused_nodes(state.model)


def remove_noop_casts(graph: ir.Graph) -> None:
    """Remove each Cast of a float32 or float16 activation to its own type."""
    states = [get_graph_input(graph, name) for name in get_signature(graph).state_inputs]
    casts = [
        node for node in find_nodes(graph, "Cast") if get_attribute(node, "to") in _FLOAT_TYPES
    ]
    if not casts:
        return
    activations = find_dependent_values(graph, [get_graph_input(graph, INPUT_IDS), *states])
    float16_values = find_float16_values(graph)
    float_values = activations - _find_non_float_values(graph)
    for cast in casts:
        source = get_input(cast)
        source_type = ir.DataType.FLOAT16 if source in float16_values else ir.DataType.FLOAT
        if source in float_values and source_type == get_attribute(cast, "to"):
            bypass_node(cast, source)


def _find_non_float_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that are neither float32 nor float16, such as rows of an int8 embedding."""
    sources = (*graph.inputs, *graph.initializers.values())
    values = {value for value in sources if value.dtype not in _FLOAT_TYPES}
    for node in graph:
        if node.op_type == "Cast":
            is_float = get_attribute(node, "to") in _FLOAT_TYPES
        else:
            typed_input = get_optional_input(node, _TYPED_INPUT_INDICES.get(node.op_type, 0))
            is_float = typed_input not in values and node.op_type not in NON_FLOAT_OPS
        if not is_float:
            values.update(value for value in node.outputs if value.dtype not in _FLOAT_TYPES)
    return values


def _expand_quick_gelus(graph: ir.Graph) -> None:
    """Restore x * sigmoid(x), which ONNX Runtime's optimizer saves as QuickGelu."""
    for node in find_nodes(graph, "QuickGelu"):
        if get_attribute(node, "alpha") == 1:
            source = get_input(node)
            sigmoid = add_node(node, "Sigmoid", [source])
            replace_value(node.outputs[0], add_node(node, "Mul", [source, sigmoid]))


def _convert_gemms_to_matmuls(graph: ir.Graph) -> None:
    """Also remove the pair of Reshape nodes with which GPT-2 makes the input of a Gemm 2-D."""
    for gemm in find_nodes(graph, "Gemm"):
        is_scaled = get_attribute(gemm, "alpha", 1.0) != 1 or get_attribute(gemm, "beta", 1.0) != 1
        if is_scaled or get_attribute(gemm, "transA", 0):
            continue
        source, weights, old_output = get_input(gemm), get_input(gemm, 1), gemm.outputs[0]
        flatten = get_producer(source, "Reshape")
        if flatten and is_intermediate(old_output):
            [consumer] = old_output.consumers()
            if consumer.op_type == "Reshape":
                source, old_output = get_input(flatten), consumer.outputs[0]
        if get_attribute(gemm, "transB", 0):
            weights = add_node(gemm, "Transpose", [weights], perm=[1, 0])
        new_output = add_node(gemm, "MatMul", [source, weights])
        if (bias := get_optional_input(gemm, 2)) is not None:
            new_output = add_node(gemm, "Add", [new_output, bias])
        replace_value(old_output, new_output)


def fold_weight_views(state: RewriteState) -> None:
    """Constant-fold a Transpose, Reshape or Cast to float32 of an initializer.

    Examples are a tied embedding, and quantization scales that are stored as float16.
    """
    for node in find_nodes(state.graph, "Transpose", "Reshape", "Cast"):
        tensor = get_input(node).const_value
        if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.dtype.bitwidth < 8:
            continue
        fold_node = _fold_cast if node.op_type == "Cast" else _fold_view
        if (folded_tensor := fold_node(node, tensor)) is not None:
            replace_value(node.outputs[0], add_constant(state.graph, folded_tensor, "view"))
    remove_unused_nodes(state.model)


def _fold_cast(node: ir.Node, tensor: ir.TensorProtocol) -> ir.LazyTensor | None:
    if tensor.dtype not in _HALF_TYPES or get_attribute(node, "to") != ir.DataType.FLOAT:
        return None
    return make_lazy_tensor(
        lambda: tensor.numpy().astype(np.float32), ir.DataType.FLOAT, tensor.shape.numpy()
    )


def _fold_view(node: ir.Node, tensor: ir.TensorProtocol) -> ir.LazyTensor | None:
    shape = get_constant(get_optional_input(node, 1))
    if node.op_type == "Reshape" and (shape is None or 0 in shape):
        return None
    axes = get_attribute(node, "perm")

    def compute_view(array: Array) -> Array:
        return np.transpose(array, axes) if shape is None else array.reshape(shape)

    # An array with zero strides gives the shape without reading the weights.
    view_shape = compute_view(np.broadcast_to(False, tensor.shape.numpy())).shape
    return make_lazy_tensor(lambda: compute_view(tensor.numpy()), tensor.dtype, view_shape)
