"""Split a decoder before its LM head, so that the head runs only on the scored tokens."""

import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import (
    add_node,
    clear_shapes,
    extract_model,
    find_activations,
    find_dependent_values,
    find_nodes,
    get_attribute,
    get_input,
    get_producer,
    get_scalar,
    iter_commuted_inputs,
    remove_unused_inputs,
    remove_unused_nodes,
    require_producer,
)
from gpiqa_ort.graph.lowering.custom_ops import (
    ATTENTION,
    CAUSAL_CONV,
    CUSTOM_DOMAIN,
    GATED_DELTA_RULE,
    LINEAR,
    REDUCE_LOGITS,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.signature import INPUT_IDS, POSITION_IDS

_BODY_INPUT_NAMES = {
    *(INPUT_IDS, POSITION_IDS, "output_rows"),
    *("kv_cache", "segments", "slot_ranges", "state_cache", "state_segments"),
}


def split_lm_head(state: RewriteState) -> None:
    """Set `state.vocabulary_size`, and add two models to `state.submodels`.

    `body` maps token ids to the `hidden_states` at the indices in its input `output_rows`.
    `head` maps `hidden_states` to `logprobs`, `token_ids` and `folds`.
    """
    graph = state.graph
    clear_shapes(graph)  # the annotations assume [batch, sequence], with no token dropped
    logits, softcap = _strip_softcap(graph.outputs[0])
    head_matmul = find_head_matmul(logits)
    state.vocabulary_size = get_column_count(head_matmul)
    row_indices = ir.val("output_rows", ir.DataType.INT32, ["output_rows"])
    reduction_inputs = [
        ir.val("targets", ir.DataType.INT32, ["targets", 2]),
        ir.val("sampling_params", ir.DataType.DOUBLE, [3]),
        ir.val("uniform_samples", ir.DataType.DOUBLE, ["uniform_samples"]),
        ir.val("block_signs", ir.DataType.FLOAT, ["folds", "blocks"]),
    ]
    graph.inputs.extend([row_indices, *reduction_inputs])
    for node, index in _find_gather_edges(graph) or [(head_matmul, 0)]:
        gathered = add_node(node, "Gather", [get_input(node, index), row_indices], axis=1)
        node.replace_input_with(index, gathered)
    hidden = get_input(head_matmul)
    hidden.name, hidden.dtype, hidden.shape = "hidden_states", ir.DataType.FLOAT, None

    outputs = [
        ir.val("logprobs", ir.DataType.DOUBLE),
        ir.val("token_ids", ir.DataType.INT32),
        ir.val("folds", ir.DataType.FLOAT),
    ]
    attributes = {"isa": state.isa.index, "softcap": softcap}
    inputs = [logits, *reduction_inputs]
    graph.append(ir.node(REDUCE_LOGITS, inputs, attributes, domain=CUSTOM_DOMAIN, outputs=outputs))
    head = extract_model(state.model, [hidden, *reduction_inputs], outputs)
    body = extract_model(state.model, list(graph.inputs), [hidden])
    for submodel in (body, head):
        remove_unused_nodes(submodel)
        remove_unused_inputs(submodel.graph)
    for value in body.graph.inputs:
        if value.name not in _BODY_INPUT_NAMES:
            raise UnsupportedGraphError(
                f"the input {value.name!r} is used outside attention", value.consumers()[0]
            )
    state.submodels.update(body=body, head=head)


def _strip_softcap(logits: ir.Value) -> tuple[ir.Value, float]:
    """Match `logits` as tanh(x / softcap) * softcap. Return (x, softcap), or (`logits`, 0)."""
    for tanh_output, factor in iter_commuted_inputs(get_producer(logits, "Mul")):
        tanh = get_producer(tanh_output, "Tanh")
        div = get_producer(get_input(tanh), "Div") if tanh else None
        if div and (softcap := get_scalar(factor)) and softcap == get_scalar(get_input(div, 1)):
            return get_input(div), softcap
    return logits, 0.0


def find_head_matmul(logits: ir.Value) -> ir.Node:
    """Return the matmul that produces `logits`, skipping element-wise ops with constants."""
    while node := get_producer(logits, "Add", "Mul", "Div", "Tanh", "Identity", "Cast"):
        variables = [value for value in node.inputs if value and value.const_value is None]
        if len(variables) != 1:
            raise UnsupportedGraphError("the logits are not the output of a single matmul", node)
        [logits] = variables
    return require_producer(logits, LINEAR, "MatMul", "MatMulNBits")


def get_column_count(matmul: ir.Node) -> int:
    if column_count := get_attribute(matmul, "N"):
        return int(column_count)
    if (weights := get_input(matmul, 1).const_value) is None:
        raise UnsupportedGraphError("the weights of the LM head are not a constant", matmul)
    return weights.shape.numpy()[-1]


def _find_gather_edges(graph: ir.Graph) -> list[tuple[ir.Node, int]]:
    """Return the (node, input index) edges that enter the subgraph after the last token mixer.

    A mixer is attention or a recurrent layer. The subgraph processes each token independently, so
    these edges are the earliest at which to drop unscored tokens. Return an empty list if one is
    not an activation (a shape, for example).
    """
    if not find_nodes(graph, ATTENTION):
        raise UnsupportedGraphError(
            "the logits do not depend on attention", graph.outputs[0].producer()
        )
    mixer_output = find_nodes(graph, ATTENTION, CAUSAL_CONV, GATED_DELTA_RULE)[-1].outputs[0]
    suffix_values = find_dependent_values(graph, [mixer_output]) - {mixer_output}
    if get_producer(mixer_output, CAUSAL_CONV) and any(
        node.op_type == "Transpose" for node in mixer_output.consumers()
    ):
        return []  # an edge may have its tokens on the last axis
    edges = [
        (node, index)
        for node in graph
        if node.outputs[0] in suffix_values
        for index, value in enumerate(node.inputs)
        if value is not None and value.const_value is None and value not in suffix_values
    ]
    activations = find_activations(graph)
    return edges if all(node.inputs[index] in activations for node, index in edges) else []
