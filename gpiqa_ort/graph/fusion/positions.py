"""Recognize the token positions that a graph computes from its mask or the length of its cache."""

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.probing import SubgraphEvaluator
from gpiqa_ort.graph.ir_utils import (
    add_constant,
    find_activations,
    find_dependent_values,
    find_nodes,
    get_input,
    insert_node,
)
from gpiqa_ort.model.signature import POSITION_IDS

_PROBE_POSITION_COUNT = 4
_REDUCTION_PREFIXES = ("Reduce", "CumSum", "ArgMax", "ArgMin", "TopK")


def are_token_positions(evaluator: SubgraphEvaluator, value: ir.Value, context_limit: int) -> bool:
    """Return whether `value` holds each new token's index, at both ends of the context."""
    count = min(_PROBE_POSITION_COUNT, context_limit)
    for start in (0, context_limit - count):
        actual = evaluator.evaluate(value, start, count)
        if actual.shape[-1:] != (count,) or np.any(actual != np.arange(start, start + count)):
            return False
    return True


def add_position_input(graph: ir.Graph, evaluator: SubgraphEvaluator, context_limit: int) -> None:
    """Index learned position embeddings with a new input `position_ids`, if the graph has none."""
    if any(value.name == POSITION_IDS for value in graph.inputs):
        return
    activations = find_activations(graph)
    position_ids = ir.val(POSITION_IDS, ir.DataType.INT64, ["batch_size", "sequence_length"])
    for node in find_nodes(graph, "Gather"):
        table, indices = get_input(node).const_value, get_input(node, 1)
        if (
            table is not None
            and len(table.shape) == 2
            and any(add.op_type == "Add" for add in node.outputs[0].consumers())
            and indices not in activations
            and are_token_positions(evaluator, indices, context_limit)
        ):
            node.replace_input_with(1, position_ids)
    if position_ids.uses():
        graph.inputs.append(position_ids)


def find_position_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that depend on the input `position_ids`, but not on the token ids."""
    sources = [value for value in graph.inputs if value.name == POSITION_IDS]
    return find_dependent_values(graph, sources) - find_activations(graph)


def require_independent_positions(graph: ir.Graph) -> None:
    """Reject a reduction of the positions, which would span all sequences of a batch.

    Length-dependent RoPE has one, and it takes effect only past the length of any probe.
    """
    position_values = find_position_values(graph)
    for node in graph:
        if node.op_type.startswith(_REDUCTION_PREFIXES) and get_input(node) in position_values:
            raise UnsupportedGraphError("a token depends on the positions of other tokens", node)


def flatten_position_input(graph: ir.Graph) -> None:
    """Make `position_ids` [batch, tokens] if it has the equal axes of multimodal RoPE in front."""
    for positions in graph.inputs:
        shape = positions.shape
        if positions.name != POSITION_IDS or shape is None or len(shape) != 3:
            continue
        if positions.uses() and isinstance(axis_count := shape[0], int):
            expand = insert_node(
                graph[0], "Expand", [None, add_constant(graph, [axis_count, 1, 1])]
            )
            positions.replace_all_uses_with(expand.outputs[0])
            expand.replace_input_with(0, positions)
            positions.shape = ir.Shape(shape[1:])
