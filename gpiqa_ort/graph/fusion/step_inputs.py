"""Passes for what transformers.js graphs compute around GroupQueryAttention and the LM head."""

import functools

import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.masks import find_shared_mask, infer_window_size
from gpiqa_ort.graph.fusion.positions import (
    are_token_positions,
    find_position_values,
    flatten_position_input,
)
from gpiqa_ort.graph.fusion.probing import SubgraphEvaluator
from gpiqa_ort.graph.ir_utils import (
    GROUP_QUERY_ATTENTION,
    MICROSOFT_DOMAIN,
    GqaInput,
    bypass_node,
    find_dependent_values,
    find_nodes,
    get_attribute,
    get_input,
    get_optional_input,
    get_producer,
    get_scalar,
    remove_unused_nodes,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.signature import NUM_LOGITS_TO_KEEP, POSITION_IDS

# The three axes of multimodal RoPE have equal positions for text, which makes it plain RoPE.
_ROTARY_OPS = ("RotaryEmbedding", "MRotaryEmbedding")
_STOCK_PAIR_MULTIPLE = 8  # of the rotary tables of the stock GroupQueryAttention kernel


def remove_logits_slice(state: RewriteState) -> None:
    """Remove hidden_states[:, -num_logits_to_keep:], which keeps every position for 0."""
    graph = state.graph
    if not (counts := [value for value in graph.inputs if value.name == NUM_LOGITS_TO_KEEP]):
        return
    evaluator = SubgraphEvaluator(state.model)
    dependents = find_dependent_values(graph, counts)
    for node in find_nodes(graph, "Slice"):
        starts, steps = get_optional_input(node, 1), get_optional_input(node, 4)
        if (
            starts is not None
            and starts in dependents
            and not evaluator.evaluate(starts, 0, 2).any()
            and (evaluator.evaluate(get_input(node, 2), 0, 2) >= state.config.context_limit).all()
            and (steps is None or get_scalar(steps) == 1)
        ):
            bypass_node(node, get_input(node))
    remove_unused_nodes(state.model)
    if not counts[0].uses():
        graph.inputs.remove(counts[0])


def fold_attention_biases(state: RewriteState) -> None:
    """Remove an `attention_bias` that only hides padding, future tokens or those past a window."""
    nodes = find_nodes(state.graph, GROUP_QUERY_ATTENTION)
    if not (nodes := [node for node in nodes if get_optional_input(node, GqaInput.BIAS)]):
        return
    evaluator = SubgraphEvaluator(state.model, state.config.head_size)
    get_window_size = functools.cache(lambda bias: infer_window_size(evaluator, bias, state, True))
    for node in nodes:
        bias_window = get_window_size(find_shared_mask(get_input(node, GqaInput.BIAS)))
        windows = (bias_window, get_attribute(node, "local_window_size", -1))
        window_size = min((size for size in windows if size > 0), default=-1)
        node.attributes.add(ir.AttrInt64("local_window_size", window_size))
        node.replace_input_with(GqaInput.BIAS, None)
    remove_unused_nodes(state.model)


def fold_rotary_embeddings(state: RewriteState) -> None:
    """Let GroupQueryAttention rotate its queries and keys, at positions that it counts."""
    get_evaluator = functools.cache(lambda: SubgraphEvaluator(state.model, state.config.head_size))

    @functools.cache
    def require_token_positions(positions: ir.Value) -> None:
        if positions.name != POSITION_IDS and not are_token_positions(
            get_evaluator(), positions, state.config.context_limit
        ):
            raise UnsupportedGraphError(
                f"the rotary positions {positions.name!r} are not the tokens' indices",
                positions.producer(),
            )

    # Some graphs compute a table row for each token, and index it by row. Those nodes remain.
    position_values = find_position_values(state.graph)
    for rotary_node in find_nodes(state.graph, *_ROTARY_OPS):
        if (
            rotary_node.domain == MICROSOFT_DOMAIN
            and get_input(rotary_node, 2) not in position_values
        ):
            require_token_positions(get_input(rotary_node, 1))
    is_changed = False
    for node in find_nodes(state.graph, GROUP_QUERY_ATTENTION):
        if (positions := get_optional_input(node, GqaInput.POSITIONS)) is not None:
            if get_attribute(node, "do_rotary"):
                require_token_positions(positions)
            node.replace_input_with(GqaInput.POSITIONS, None)
            is_changed = True
        is_changed |= _fold_rotary_nodes(node, state.for_export)
    if is_changed:
        remove_unused_nodes(state.model)
    flatten_position_input(state.graph)


def _fold_rotary_nodes(node: ir.Node, for_stock_kernel: bool) -> bool:
    query, key = (get_producer(value, *_ROTARY_OPS) for value in node.inputs[:2])
    if query is None or key is None or query.inputs[2:] != key.inputs[2:]:
        return False
    cos_table = get_input(query, 2).const_value
    if (
        cos_table is None
        or get_attribute(node, "do_rotary")
        or get_optional_input(node, GqaInput.QUERY_NORM)  # would now precede the rotation
    ):
        return False
    pair_count = cos_table.shape.numpy()[-1]
    is_interleaved = get_attribute(query, "interleaved", 0)
    if (for_stock_kernel and pair_count % _STOCK_PAIR_MULTIPLE) or any(
        rotary_node.domain != node.domain
        or get_attribute(rotary_node, "interleaved", 0) != is_interleaved
        or get_attribute(rotary_node, "rotary_embedding_dim", 0) not in {0, 2 * pair_count}
        or get_attribute(rotary_node, "scale", 1.0) != 1
        for rotary_node in (query, key)
    ):
        return False
    node.resize_inputs(max(len(node.inputs), GqaInput.SIN_CACHE + 1))
    node.replace_input_with(0, get_input(query))
    node.replace_input_with(1, get_input(key))
    node.replace_input_with(GqaInput.COS_CACHE, get_input(query, 2))
    node.replace_input_with(GqaInput.SIN_CACHE, get_input(query, 3))
    node.attributes.add(ir.AttrInt64("do_rotary", 1))
    node.attributes.add(ir.AttrInt64("rotary_interleaved", is_interleaved))
    return True
