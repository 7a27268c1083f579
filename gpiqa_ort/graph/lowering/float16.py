"""Run a float16 graph in float32, and round where ONNX Runtime's CPU provider does.

On x86, that provider computes every operator in float32. One with a float16 kernel reads and writes
float16 tensors. Any other is wrapped in Cast nodes, which cancel between two such operators, so
their intermediate values are never rounded. A kernel with only such neighbors is wrapped too.

`widen_float16` records the roundings in `node.meta`, where they do not obstruct the fusion passes,
and `insert_roundings` turns them into nodes.
"""

from collections.abc import Iterable

import onnx_ir as ir

from gpiqa_ort.graph.fusion.canonicalization import remove_noop_casts
from gpiqa_ort.graph.fusion.dequantization import COMPUTED_IN_FLOAT32
from gpiqa_ort.graph.ir_utils import (
    EMBEDDING_LOOKUPS,
    GROUP_QUERY_ATTENTION,
    RMS_NORM,
    add_node,
    find_activations,
    find_dependent_values,
    find_float16_values,
    get_graph_input,
    get_input,
    get_signature,
    insert_node,
    replace_value,
)
from gpiqa_ort.graph.state import RewriteState

_FLOAT, _FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_DATA_MOVEMENT_OPS = {
    *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
}
# The operators of decoders that have a float16 kernel in ONNX Runtime 1.32 on x86.
FLOAT16_KERNELS = {
    *_DATA_MOVEMENT_OPS,
    *("Cast", "Shape", GROUP_QUERY_ATTENTION, "RotaryEmbedding", "MRotaryEmbedding"),
    *("MatMulNBits", "GatherBlockQuantized", "Clip", "Max", "Min", "IsNaN"),
    *(RMS_NORM, "RMSNormalization", "LayerNormalization", "GatedRMSNorm", "LinearAttentionGate"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "GatedDeltaNet"),
}
_ROUNDED_INPUTS, _ROUNDED_OUTPUTS = "rounded_inputs", "rounded_outputs"


def mark_roundings(
    node: ir.Node, input_indices: Iterable[int] = (), output_indices: Iterable[int] = ()
) -> None:
    """Make `insert_roundings` round these inputs and outputs of `node` to float16."""
    node.meta.setdefault(_ROUNDED_INPUTS, set()).update(input_indices)
    node.meta.setdefault(_ROUNDED_OUTPUTS, set()).update(output_indices)


def has_roundings(node: ir.Node) -> bool:
    """Return whether `node` computes in float16, so that its outputs are to be rounded."""
    return bool(node.meta.get(_ROUNDED_OUTPUTS))


def get_rounded_input(node: ir.Node, index: int) -> ir.Value:
    """Return input `index` of `node`, with its rounding, for the nodes that replace `node`."""
    value = get_input(node, index)
    return _add_rounding(node, value) if index in node.meta.get(_ROUNDED_INPUTS, ()) else value


def replace_rounded_output(node: ir.Node, new_value: ir.Value) -> None:
    """Replace the first output of `node` with `new_value`, which takes over its rounding."""
    producer, index = new_value.producer(), new_value.index()
    if producer is not None and index is not None and has_roundings(node):
        mark_roundings(producer, (), [index])
    replace_value(node.outputs[0], new_value)


def _add_rounding(before: ir.Node, value: ir.Value) -> ir.Value:
    return add_node(before, "Cast", [add_node(before, "Cast", [value], to=_FLOAT16)], to=_FLOAT)


def widen_float16(state: RewriteState) -> None:
    """Convert float16 activations to float32, and set `state.cache_dtype`.

    Weights, masks and rotary tables stay float16, behind a Cast.
    """
    graph = state.graph
    if not (float16_values := find_float16_values(graph)):
        return
    state_inputs = get_signature(graph).state_inputs
    states = [get_graph_input(graph, name) for name in state_inputs]
    activations = find_activations(graph) | find_dependent_values(graph, states)
    if not (widened := float16_values & activations):
        return
    state.has_float16_activations = True
    # A converter that keeps the types of the graph's inputs casts the cache in every step.
    if any(
        value in widened
        or any(node.op_type == "Cast" and node.outputs[0] in widened for node in value.consumers())
        for value, info in zip(states, state_inputs.values(), strict=True)
        if info.is_kv_cache
    ):
        state.cache_dtype = "float16"

    nodes = [node for node in graph if node.outputs[0] in activations]
    for node in nodes:
        _mark_node(node, widened)
    for value in widened:
        value.type = ir.TensorType(_FLOAT)
    casts: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if node.op_type in EMBEDDING_LOOKUPS and get_input(node) not in activations:
            if node.outputs[0] in widened:
                node.meta.pop(_ROUNDED_OUTPUTS, None)
                _append_cast(node.outputs[0], _FLOAT)  # and not the whole table
            continue
        if node.op_type == "Cast" and node.outputs[0] in widened:
            node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
        for index, source in enumerate(node.inputs):
            if source is not None and source in float16_values and source not in widened:
                if source not in casts:
                    source.type = ir.TensorType(_FLOAT16)
                    casts[source] = add_node(node, "Cast", [source], to=_FLOAT)
                node.replace_input_with(index, casts[source])
    remove_noop_casts(graph)


def _mark_node(node: ir.Node, widened: set[ir.Value]) -> None:
    inputs = [index for index, value in enumerate(node.inputs) if value in widened]
    outputs = [index for index, value in enumerate(node.outputs) if value in widened]
    if node.op_type == "Cast":  # about to be removed, so its consumers round instead
        for consumer, index in node.outputs[0].uses() if outputs else ():
            mark_roundings(consumer, [index])
    elif _has_float16_kernel(node) and not _is_isolated(node, widened):
        mark_roundings(node, inputs, outputs)
    else:
        mark_roundings(
            node, (), (index for index in outputs if node.outputs[index].is_graph_output())
        )


def _has_float16_kernel(node: ir.Node) -> bool:
    return node.op_type in FLOAT16_KERNELS and COMPUTED_IN_FLOAT32 not in node.outputs[0].meta


def _is_isolated(node: ir.Node, widened: set[ir.Value]) -> bool:
    """Return whether no node that shares a float16 activation with `node` has a float16 kernel."""
    # ONNX Runtime inspects only the first of the variadic inputs, and the first output.
    inputs = node.inputs[:1] if node.op_type in {"Concat", "Max", "Min"} else node.inputs
    producers = [value.producer() for value in inputs if value and value in widened]
    outputs = [value for value in node.outputs if value in widened]
    consumers = [consumer for value in outputs[:1] for consumer in value.consumers()]
    return (
        bool(producers)
        and not any(value.is_graph_output() for value in outputs)
        and all(other and not _has_float16_kernel(other) for other in producers + consumers)
    )


def insert_roundings(state: RewriteState) -> None:
    """Insert a Cast to float16 and back for each rounding that `mark_roundings` recorded."""
    if not state.has_float16_activations:
        return
    pending: set[ir.Value] = set()  # rounded for every consumer
    rounded: dict[ir.Value, ir.Value] = {}
    for node in list(state.graph):
        # One rounding after the Concat lets the query, key and value projections merge.
        if node.op_type == "Concat" and pending.issuperset(node.inputs):
            pending.add(node.outputs[0])
            continue
        for index, value in enumerate(node.inputs):
            if value is None or node.op_type == "Shape":
                continue
            if value in pending or index in node.meta.get(_ROUNDED_INPUTS, ()):
                if value not in rounded:
                    rounded[value] = _add_rounding(node, value)
                node.replace_input_with(index, rounded[value])
        outputs = [
            node.outputs[index]
            for index in node.meta.get(_ROUNDED_OUTPUTS, ())
            if index < len(node.outputs)
        ]
        if node.op_type in _DATA_MOVEMENT_OPS and node.meta.get(_ROUNDED_INPUTS):
            rounded |= {value: value for value in outputs}
        else:
            pending.update(outputs)
    for output in [value for value in state.graph.outputs if value in pending]:
        _append_cast(_append_cast(output, _FLOAT16), _FLOAT)


def _append_cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Cast `value` to `dtype` for all of its consumers, and return the result."""
    producer = value.producer()
    assert producer is not None
    cast = insert_node(producer, "Cast", [None], to=dtype)
    producer.append(cast)
    replace_value(value, cast.outputs[0])
    cast.replace_input_with(0, value)
    cast.outputs[0].type = ir.TensorType(dtype)
    value.type, value.shape = None, None
    return cast.outputs[0]
