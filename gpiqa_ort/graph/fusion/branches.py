"""Replace an If node with the one branch that is needed within the context limit."""

import onnx_ir as ir

from gpiqa_ort.graph.ir_utils import (
    add_constant,
    find_nodes,
    get_attribute,
    get_input,
    get_producer,
    get_scalar,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.signature import ATTENTION_MASK, ROPE_CONTEXT_LENGTH, USE_CACHE_BRANCH


def inline_branches(state: RewriteState) -> None:
    """Keep the cached branch of a merged decoder, and the short rotary tables of LongRoPE."""
    graph = state.graph
    if not (nodes := find_nodes(graph, "If")):
        return
    for node in nodes:
        if get_input(node).name == USE_CACHE_BRANCH:
            _inline_branch(graph, node, "then_branch")
            state.has_single_token_masks = True
    for node in find_nodes(graph, "If"):
        if _is_length_above_limit(get_input(node), state.config.context_limit):
            _inline_branch(graph, node, "else_branch")
    remove_unused_nodes(state.model)
    for value in list(graph.inputs):
        if value.name in {USE_CACHE_BRANCH, ROPE_CONTEXT_LENGTH} and not value.uses():
            graph.inputs.remove(value)


def _is_length_above_limit(condition: ir.Value, context_limit: int) -> bool:
    """Return whether `condition` is sequence length > n, for an n of at least `context_limit`."""
    greater = get_producer(condition, "Greater")
    if greater is None or (get_scalar(get_input(greater, 1)) or 0) < context_limit:
        return False
    length = get_input(greater)
    if (gather := get_producer(length, "Gather")) and get_scalar(get_input(gather, 1)) == 1:
        shape = get_producer(get_input(gather), "Shape")
        return shape is not None and get_input(shape).name == ATTENTION_MASK
    return length.name == ROPE_CONTEXT_LENGTH


def _inline_branch(graph: ir.Graph, if_node: ir.Node, attribute_name: str) -> None:
    branch: ir.Graph = get_attribute(if_node, attribute_name)
    outputs, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(nodes)
    if_node.prepend(nodes)
    # The names of a branch's initializers may shadow those of the outer graph.
    tensors = {value: value.const_value for value in branch.initializers.values()}
    # `load_graph` converts Constant nodes to initializers, except those that a branch outputs.
    for node in nodes:
        if node.op_type == "Constant" and "value" in node.attributes:
            tensors[node.outputs[0]] = get_attribute(node, "value")
    constants = {value: add_constant(graph, tensor, "branch") for value, tensor in tensors.items()}
    for value, constant in constants.items():
        value.replace_all_uses_with(constant)
    for old_value, new_value in zip(if_node.outputs, outputs, strict=True):
        replace_value(old_value, constants.get(new_value, new_value))
    # The other branch must not count as a consumer of the outer graph's values.
    for attribute in if_node.attributes.values():
        for node in attribute.as_graph().all_nodes():
            node.resize_inputs(0)
    graph.remove(if_node, safe=True)
