"""Converts the activations and the float weights of a graph to float16.

Masks, rotary angles and position biases stay in float32 and are cast at the nodes that combine
them with activations, because float16 represents integers exactly only up to 2,048.
"""

import functools

import numpy as np
import onnx_ir as ir

from gpiqa_export.quantizers.blocks import add_lookup_zero_points
from gpiqa_export.weights import find_lookups
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.graph.ir_utils import (
    Array,
    add_constant,
    add_node,
    find_dependent_values,
    find_nodes,
    get_attribute,
    get_input,
    get_producer,
    make_lazy_tensor,
    remove_unused_nodes,
)

_FLOAT, _FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_NON_FLOAT_OPS = {"Shape", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}


def has_float16_activations(record: Json) -> bool:
    """Return whether the export `record` asks for quantized weights with float16 activations."""
    return record.get("activations") == "fp16"


def convert_to_float16(model: ir.Model) -> None:
    """Convert `model` in place. Its matrices may be float32 or block-quantized."""
    graph = model.graph
    kv_cache_inputs = [value for value in graph.inputs if value.dtype == _FLOAT]
    quantized_lookups = find_nodes(graph, "GatherBlockQuantized")
    embeddings = [node.outputs[0] for node in (*find_lookups(graph), *quantized_lookups)]
    activations = find_dependent_values(graph, [*kv_cache_inputs, *embeddings])
    float_values = _find_float_values(graph)
    converted: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node.outputs[0] in activations]:
        for index, value in enumerate(node.inputs):
            if value is not None and value in float_values and value not in activations:
                converted[value] = converted.get(value) or _cast_to_float16(value, node)
                node.replace_input_with(index, converted[value])
        if node.op_type == "Cast" and get_attribute(node, "to") == _FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", _FLOAT16)
    for value in activations:
        if value.dtype == _FLOAT:
            value.type = ir.TensorType(_FLOAT16)
    for node in find_nodes(graph, "MatMulNBits"):
        # CUDA never rounds activations to int8. With the default level, no provider does.
        node.attributes.pop("accuracy_level", None)
    for node in quantized_lookups:
        add_lookup_zero_points(node)
    remove_unused_nodes(model)


def _find_float_values(graph: ir.Graph) -> set[ir.Value]:
    float_values = {value for value in graph.initializers.values() if value.dtype == _FLOAT}
    for node in graph:
        if node.op_type == "Cast":
            is_float = get_attribute(node, "to") == _FLOAT
        elif node.op_type == "ConstantOfShape":
            is_float = (
                get_attribute(node, "value") is None or get_attribute(node, "value").dtype == _FLOAT
            )
        else:
            is_float = node.op_type not in _NON_FLOAT_OPS and not float_values.isdisjoint(
                node.inputs
            )
        if is_float:
            float_values.update(node.outputs)
    return float_values


def _cast_to_float16(value: ir.Value, consumer: ir.Node) -> ir.Value:
    if (cast := get_producer(value, "Cast")) and get_input(cast).dtype == _FLOAT16:
        return get_input(cast)  # scales that are stored as float16
    if (tensor := value.const_value) is None:
        return add_node(consumer, "Cast", [value], to=_FLOAT16)
    float16_tensor = make_lazy_tensor(
        functools.partial(_clip_to_float16, tensor), _FLOAT16, tensor.shape.numpy()
    )
    return add_constant(consumer.graph, float16_tensor, "half")


def _clip_to_float16(tensor: ir.TensorProtocol) -> Array:
    max_value = float(np.finfo(np.float16).max)
    return np.asarray(np.clip(tensor.numpy(), -max_value, max_value), np.float16)
