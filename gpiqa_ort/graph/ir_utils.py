"""Helpers for matching and editing onnx-ir graphs, shared by all passes."""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from gpiqa_ort.common.errors import get_first_line
from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.model.signature import INPUT_IDS, DecoderSignature, InputInfo

MICROSOFT_DOMAIN = "com.microsoft"
SWAP_HEAD_AND_SEQUENCE_AXES = (0, 2, 1, 3)  # the `perm` of a Transpose
GROUP_QUERY_ATTENTION = "GroupQueryAttention"
MULTI_HEAD_ATTENTION = "MultiHeadAttention"
EMBEDDING_LOOKUPS = ("Gather", "GatherBlockQuantized")
RMS_NORM = "SimplifiedLayerNormalization"
Array = NDArray[Any]
_name_counter = itertools.count()
# Operators whose output is not a float, whatever their inputs.
NON_FLOAT_OPS = (
    *("Shape", "Size", "NonZero", "ArgMax", "ArgMin", "QuantizeLinear", "IsNaN", "IsInf", "Not"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)


class GqaInput(enum.IntEnum):
    """Input indices of GroupQueryAttention."""

    PAST_KEY = 3
    COS_CACHE = 7
    SIN_CACHE = 8
    POSITIONS = 9
    BIAS = 10
    QUERY_NORM = 14
    KEY_NORM = 15


def get_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that produces `value` if its type is in `op_types`, else None."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def require_producer(value: ir.Value, *op_types: str) -> ir.Node:
    if (node := get_producer(value, *op_types)) is None:
        raise UnsupportedGraphError(
            f"{value.name!r} is not the output of {' or '.join(op_types)}", value.producer()
        )
    return node


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    if (value := get_optional_input(node, index)) is None:
        raise UnsupportedGraphError(f"{node.op_type} has no input at index {index}", node)
    return value


def iter_commuted_inputs(node: ir.Node | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield the two inputs of a commutative `node` in both orders; nothing if `node` is None."""
    if node is not None:
        left, right = get_input(node, 0), get_input(node, 1)
        yield left, right
        yield right, left


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def get_constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_scalar(value: ir.Value | None) -> float | None:
    """Return the element of a one-element constant, or None for any other `value`."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def get_graph_input(graph: ir.Graph, name: str) -> ir.Value:
    for value in graph.inputs:
        if value.name == name:
            return value
    raise UnsupportedGraphError(f"the graph has no input {name!r}")


def get_signature(graph: ir.Graph) -> DecoderSignature:
    inputs = (
        InputInfo(
            value.name or "",
            (value.dtype or ir.DataType.UNDEFINED).name.lower(),
            tuple(value.shape or ()),
        )
        for value in graph.inputs
    )
    return DecoderSignature.from_inputs(inputs, {value.name or "" for value in graph.outputs})


def is_intermediate(value: ir.Value, use_count: int = 1) -> bool:
    """Return whether `value` has exactly `use_count` uses and is not a graph output."""
    return len(value.uses()) == use_count and not value.is_graph_output()


def is_widening_cast(node: ir.Node) -> bool:
    return (
        node.op_type == "Cast"
        and get_attribute(node, "to") == ir.DataType.FLOAT
        and get_input(node).dtype == ir.DataType.FLOAT16
    )


def find_nodes(graph: ir.Graph, *op_types: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type in op_types]


def find_dependent_values(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Return `sources` and the values that depend on their data, not only on their shapes."""
    dependents = set(sources)
    for node in graph:
        if node.op_type != "Shape" and not dependents.isdisjoint(node.inputs):
            dependents.update(node.outputs)
    return dependents


def find_activations(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that depend on the token ids."""
    return find_dependent_values(graph, [get_graph_input(graph, INPUT_IDS)])


def find_float16_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the float16 values. Many graphs annotate only their inputs and outputs with types."""
    float16 = ir.DataType.FLOAT16
    sources = (*graph.inputs, *graph.initializers.values())
    values = {value for value in sources if value.dtype == float16}
    for node in graph:
        if node.op_type == "Cast":
            is_float16 = get_attribute(node, "to") == float16
        elif node.op_type == "ConstantOfShape":
            is_float16 = (
                "value" in node.attributes and get_attribute(node, "value").dtype == float16
            )
        elif node.op_type == RMS_NORM:  # the output has the type of the weight
            is_float16 = get_input(node, 1) in values
        else:
            is_float16 = not values.isdisjoint(node.inputs) and node.op_type not in NON_FLOAT_OPS
        if is_float16:
            values.update(value for value in node.outputs if value.dtype in {None, float16})
    return values


def insert_node(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    domain: str = "",
    output_count: int = 1,
    **attributes: Any,
) -> ir.Node:
    """Insert a uniquely named node ahead of the node `before`."""
    name = f"gpiqa/{op_type}_{next(_name_counter)}"
    outputs = [ir.val(f"{name}:{index}") for index in range(output_count)]
    node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)
    before.prepend(node)
    return node


def add_node(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    domain: str = "",
    **attributes: Any,
) -> ir.Value:
    """Insert a single-output node ahead of the node `before`, and return its output."""
    return insert_node(before, op_type, inputs, domain, **attributes).outputs[0]


def add_constant(graph: ir.Graph | None, data: Any, name: str = "constant") -> ir.Value:
    """Add an initializer. `data` is a tensor, an array, or Python integers (stored as int64)."""
    assert graph is not None
    if isinstance(data, int | list):
        data = np.array(data, np.int64)
    tensor = ir.Tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
    # A loaded export already has names that were generated by another process's counter.
    candidate_names = (f"gpiqa/{name}_{index}" for index in _name_counter)
    unique_name = next(name for name in candidate_names if name not in graph.initializers)
    value = ir.val(unique_name, tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def make_lazy_tensor(
    compute_array: Callable[[], Array], dtype: ir.DataType, shape: Iterable[int]
) -> ir.LazyTensor:
    """Return a tensor that is recomputed on every read, so weights do not accumulate in memory."""
    return ir.LazyTensor(lambda: ir.Tensor(compute_array()), dtype, ir.Shape(shape))


def replace_value(old_value: ir.Value, new_value: ir.Value) -> None:
    """Redirect all uses of `old_value`. A graph output keeps its name, type and shape."""
    if old_value.is_graph_output():
        new_value.name, old_value.name = old_value.name, f"gpiqa/replaced_{next(_name_counter)}"
        new_value.type, new_value.shape = old_value.type, old_value.shape
    old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)


def bypass_node(node: ir.Node, new_value: ir.Value) -> None:
    """Remove the single-output `node`, and redirect its consumers to `new_value`."""
    assert node.graph is not None
    replace_value(node.outputs[0], new_value)
    node.graph.remove(node, safe=True)


def remove_unused_nodes(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)


def remove_unused_inputs(graph: ir.Graph) -> None:
    for unused_input in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused_input)


def clear_shapes(graph: ir.Graph) -> None:
    """Remove the shape annotation of every node output."""
    for node in graph:
        for output in node.outputs:
            output.shape = None


def extract_model(
    model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    """Copy the nodes that compute `outputs` from `inputs` into a new model."""
    try:
        graph = ir.convenience.extract(model.graph, inputs, outputs)
    except ValueError as error:  # `outputs` depend on a value that is not in `inputs`
        raise UnsupportedGraphError(
            f"the subgraph of {outputs[0].name!r} cannot be extracted: {get_first_line(error)}",
            outputs[0].producer(),
        ) from error
    except RuntimeError as error:  # from cloning a node before the producer of its input
        raise UnsupportedGraphError(
            f"the nodes that compute {outputs[0].name!r} are not in topological order",
            outputs[0].producer(),
        ) from error
    return ir.Model(graph, ir_version=model.ir_version)
