"""Rewire attention to run on a padded grid of tokens, over a preallocated KV cache."""

import functools
from collections.abc import Collection

import onnx_ir as ir

from gpiqa_ort.graph.batching import layout
from gpiqa_ort.graph.batching.decomposition import AttentionDecomposer
from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.probing import SubgraphEvaluator
from gpiqa_ort.graph.ir_utils import (
    GROUP_QUERY_ATTENTION,
    GqaInput,
    add_node,
    find_nodes,
    get_attribute,
    get_input,
    get_optional_input,
    get_signature,
)
from gpiqa_ort.graph.lowering.attention import (
    check_attention_support,
    concatenate_qkv,
    get_head_size,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.graph_info import WINDOWED_CACHE_ATTRIBUTE

_PAST_INPUTS = (GqaInput.PAST_KEY, GqaInput.PAST_KEY + 1)
_LAST_POSITIONS, _TOTAL_LENGTH = 5, 6  # inputs of GroupQueryAttention


def batch_attention(
    state: RewriteState, fused_dtypes: Collection[str], vocabulary_size: int
) -> layout.BatchedLayout:
    """Rewrite every GroupQueryAttention node, and add the inputs that layout.py lists.

    The nodes are decomposed unless the provider's kernel accepts their sizes, and `fused_dtypes`
    has their element type.
    """
    graph = state.graph
    nodes = find_nodes(graph, GROUP_QUERY_ATTENTION)
    cache_names = _get_cache_names(graph, nodes)
    sizes = {
        (get_attribute(node, "kv_num_heads"), get_head_size(node, state.config.head_size))
        for node in nodes
    }
    if len(sizes) > 1:
        raise UnsupportedGraphError("the layers have KV caches of different shapes")
    [(kv_head_count, head_size)] = sizes
    dtype = get_signature(graph).state_inputs[next(iter(cache_names))].numpy_dtype.__name__
    pair_counts = _count_rotary_pairs(state.model, nodes)
    is_decomposed = dtype not in fused_dtypes or any(
        head_size % (16 if pair_count else 8) or pair_count % 8 for pair_count in pair_counts
    )

    token_indices = ir.val(layout.TOKEN_INDICES, ir.DataType.INT64, ["sequences", "width"])
    cell_indices = ir.val(layout.CELL_INDICES, ir.DataType.INT64, [1, "tokens"])
    length_inputs = {
        _LAST_POSITIONS: ir.val(layout.LAST_POSITIONS, ir.DataType.INT32, ["sequences"]),
        _TOTAL_LENGTH: ir.val(layout.TOTAL_LENGTH, ir.DataType.INT32, []),
    }
    graph.inputs.extend([token_indices, cell_indices, *length_inputs.values()])
    decomposer = AttentionDecomposer(nodes[0], dtype, kv_head_count, head_size)
    head_count = max(get_attribute(node, "num_heads") for node in nodes)
    for node, pair_count in zip(nodes, pair_counts, strict=True):
        check_attention_support(node)
        for index in _PAST_INPUTS:
            get_input(node, index).shape = ir.Shape(
                ["sequences", kv_head_count, "capacity", head_size]
            )
        _gather_output(node, cell_indices)
        # The CPU kernel has no QK norm, so `concatenate_qkv` applies it.
        has_qk_norm = get_optional_input(node, GqaInput.QUERY_NORM) is not None
        qkv = list(node.inputs[: GqaInput.PAST_KEY])
        if is_decomposed or has_qk_norm:
            layer_head_count = get_attribute(node, "num_heads")
            qkv = [concatenate_qkv(node, layer_head_count, kv_head_count, head_size), None, None]
        for index, value in enumerate(qkv):
            node.replace_input_with(index, value and gather_tokens(node, value, token_indices))
        if is_decomposed:
            decomposer.replace_node(node, pair_count)
        else:
            _replace_lengths(node, length_inputs)
    graph.sort()
    return layout.BatchedLayout(
        cache_names, dtype, head_count, kv_head_count, head_size, vocabulary_size, is_decomposed
    )


def _get_cache_names(graph: ir.Graph, nodes: list[ir.Node]) -> dict[str, str]:
    """Require that each state of `graph` is updated by exactly one of `nodes`, and by no other."""
    state_inputs = get_signature(graph).state_inputs
    updates = [
        (get_input(node, index).name, present.name)
        for node in nodes
        for index, present in zip(_PAST_INPUTS, node.outputs[1:], strict=False)
        if not present.uses()
    ]
    cache_names = {name: str(state.output_name) for name, state in state_inputs.items()}
    if len(updates) != 2 * len(nodes) or dict(updates) != cache_names or not nodes:
        raise UnsupportedGraphError(
            f"the KV cache is not updated by one {GROUP_QUERY_ATTENTION} node in each layer"
        )
    return cache_names


def _count_rotary_pairs(model: ir.Model, nodes: list[ir.Node]) -> list[int]:
    """Return the width of each node's cosine table, or 0 if it applies no rotary embedding."""

    @functools.cache
    def get_width(table: ir.Value) -> int:
        if table.const_value is not None:
            return table.const_value.shape.numpy()[-1]
        return int(SubgraphEvaluator(model).evaluate(table, 0, 1).shape[-1])

    return [
        get_width(get_input(node, GqaInput.COS_CACHE)) if get_attribute(node, "do_rotary") else 0
        for node in nodes
    ]


def gather_tokens(before: ir.Node, value: ir.Value, indices: ir.Value) -> ir.Value:
    """Index the first two axes of `value`, flattened, with the 2-D `indices`."""
    return add_node(before, "Gather", [add_node(before, "Flatten", [value], axis=2), indices])


def _gather_output(node: ir.Node, cell_indices: ir.Value) -> None:
    uses = list(node.outputs[0].uses())
    tokens = gather_tokens(node, node.outputs[0], cell_indices)  # the caller sorts the graph
    for consumer, index in uses:
        consumer.replace_input_with(index, tokens)


def _replace_lengths(node: ir.Node, length_inputs: dict[int, ir.Value]) -> None:
    """Also drop the positions, which the lengths imply, and the weights of the QK norm."""
    node.resize_inputs(min(len(node.inputs), GqaInput.POSITIONS))
    for index, value in length_inputs.items():
        node.replace_input_with(index, value)
    node.attributes.pop(WINDOWED_CACHE_ATTRIBUTE, None)
