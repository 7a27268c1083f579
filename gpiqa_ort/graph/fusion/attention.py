"""Fuse the attention subgraph that Optimum traces into ONNX Runtime's GroupQueryAttention."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpiqa_ort.common.errors import get_first_line
from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.masks import find_shared_mask, infer_window_size
from gpiqa_ort.graph.fusion.positions import add_position_input
from gpiqa_ort.graph.fusion.probing import SubgraphEvaluator
from gpiqa_ort.graph.fusion.rotary import (
    RotaryCache,
    RotaryInputs,
    build_rotary_cache,
    match_rotary_embedding,
)
from gpiqa_ort.graph.ir_utils import (
    GROUP_QUERY_ATTENTION,
    MICROSOFT_DOMAIN,
    SWAP_HEAD_AND_SEQUENCE_AXES,
    add_constant,
    add_node,
    find_activations,
    find_nodes,
    get_attribute,
    get_graph_input,
    get_input,
    get_producer,
    insert_node,
    iter_commuted_inputs,
    remove_unused_inputs,
    remove_unused_nodes,
    replace_value,
    require_producer,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.signature import ATTENTION_MASK

_MAX_CONTEXT_LIMIT = np.iinfo(np.int32).max  # GroupQueryAttention's sequence lengths are int32
_ScaleFactor = tuple[ir.Value, int]  # a value and its exponent: 1 for Mul, -1 for Div


@dataclass(frozen=True)
class _AttentionMatch:
    """One layer's attention subgraph."""

    query: ir.Value  # query, key and value are [batch, heads, sequence, head size], before RoPE
    key: ir.Value
    value: ir.Value
    key_concat: ir.Node  # appends the new keys to the past keys
    value_concat: ir.Node
    rotary_inputs: RotaryInputs | None
    mask: ir.Value
    padding_mask: ir.Value | None
    scale: float
    softcap: float
    head_count: int
    kv_head_count: int
    head_size: int
    output_reshape: ir.Node  # to [batch, sequence, heads * head size]


def fuse_attention(state: RewriteState) -> None:
    """Fuse the subgraph of every Softmax, unless the graph already has GroupQueryAttention."""
    graph, context_limit = state.graph, state.config.context_limit
    if find_nodes(graph, GROUP_QUERY_ATTENTION):
        return
    if context_limit > _MAX_CONTEXT_LIMIT:
        raise UnsupportedGraphError(f"the config's context length {context_limit} exceeds int32")
    evaluator = SubgraphEvaluator(state.model)
    layers = _match_layers(graph, evaluator, state.config.head_count, context_limit)

    # Evaluate all subgraphs before any edge changes. Layers share masks and rotary inputs.
    first_node, cache_type = graph[0], get_input(layers[0].key_concat).dtype or ir.DataType.FLOAT
    get_window_size = functools.cache(lambda mask: infer_window_size(evaluator, mask, state))
    get_rotary_cache = functools.cache(
        lambda inputs: (
            inputs and build_rotary_cache(evaluator, inputs, context_limit, first_node, cache_type)
        )
    )
    window_sizes = [get_window_size(layer.mask) for layer in layers]
    for mask in {layer.padding_mask for layer in layers}:
        if mask is not None and infer_window_size(evaluator, mask, state, is_causal=True):
            raise UnsupportedGraphError("attention has a second sliding window", mask.producer())
    rotary_caches = [get_rotary_cache(layer.rotary_inputs) for layer in layers]
    if not state.for_export:
        add_position_input(graph, evaluator, context_limit)
    sequence_lengths = add_sequence_lengths(graph)

    for layer, window_size, rotary_cache in zip(layers, window_sizes, rotary_caches, strict=True):
        if state.for_export:
            _check_stock_kernel_support(layer, rotary_cache)
        _replace_layer(layer, sequence_lengths, window_size, rotary_cache)
    graph.opset_imports[MICROSOFT_DOMAIN] = 1
    remove_unused_nodes(state.model)
    remove_unused_inputs(graph)
    if remaining := find_nodes(graph, "Softmax"):
        raise UnsupportedGraphError("the attention weights have another consumer", remaining[0])
    try:
        graph.sort()
    except ValueError as error:  # an input of the fused node depends on its present key or value
        raise UnsupportedGraphError(
            f"attention cannot be one node: {get_first_line(error)}",
            find_nodes(graph, GROUP_QUERY_ATTENTION)[0],
        ) from error


def _check_stock_kernel_support(layer: _AttentionMatch, rotary_cache: RotaryCache | None) -> None:
    """The stock CPU kernel restricts these sizes. The packed engine's kernel does not."""
    pair_count = rotary_cache.pair_count if rotary_cache else 0
    if layer.head_size % (16 if rotary_cache else 8) or pair_count % 8:
        raise UnsupportedGraphError(
            f"{GROUP_QUERY_ATTENTION} does not support head size {layer.head_size} with "
            f"{pair_count} rotary pairs",
            layer.key_concat,
        )


def _replace_layer(
    layer: _AttentionMatch,
    sequence_lengths: tuple[ir.Value, ir.Value],
    window_size: int,
    rotary_cache: RotaryCache | None,
) -> None:
    before, concats = layer.output_reshape, (layer.key_concat, layer.value_concat)
    inputs = [merge_heads(value, before) for value in (layer.query, layer.key, layer.value)]
    inputs += [*map(get_input, concats), *sequence_lengths]
    if rotary_cache:
        inputs += [rotary_cache.cos, rotary_cache.sin]
    fused_node = insert_node(
        before,
        GROUP_QUERY_ATTENTION,
        inputs,
        MICROSOFT_DOMAIN,
        output_count=3,
        num_heads=layer.head_count,
        kv_num_heads=layer.kv_head_count,
        scale=layer.scale,
        softcap=layer.softcap,
        local_window_size=window_size or -1,
        do_rotary=int(rotary_cache is not None),
    )
    for old_node, new_value in zip((before, *concats), fused_node.outputs, strict=True):
        replace_value(old_node.outputs[0], new_value)


def _match_layers(
    graph: ir.Graph, evaluator: SubgraphEvaluator, head_count: int | None, context_limit: int
) -> list[_AttentionMatch]:
    if head_count is None:
        raise UnsupportedGraphError("the config does not specify the number of attention heads")
    if not (softmaxes := find_nodes(graph, "Softmax")):
        raise UnsupportedGraphError(f"the graph has no Softmax or {GROUP_QUERY_ATTENTION} node")
    activations = find_activations(graph)
    return [
        _match_layer(softmax, evaluator, activations, head_count, context_limit)
        for softmax in softmaxes
    ]


def _match_layer(
    softmax: ir.Node,
    evaluator: SubgraphEvaluator,
    activations: set[ir.Value],
    head_count: int,
    context_limit: int,
) -> _AttentionMatch:
    """Match softmax(softcap(scale * query @ key.T) + mask) @ value."""
    mask_add = get_producer(get_input(softmax), "Add")
    if mask_add is None or not (operands := _split_operands(mask_add, activations)):
        raise UnsupportedGraphError("the Softmax input is not scores plus a mask", softmax)
    scores, mask = operands
    padding_mask = None
    # Older releases of transformers select with the causal mask, and then add the padding mask.
    if (where := get_producer(scores, "Where")) and get_input(where) not in activations:
        scores, mask, padding_mask = get_input(where, 1), get_input(where), mask
    batched_scores = _match_baddbmm(scores, activations)
    scores, scale_factors = _strip_scale_factors(batched_scores or scores, activations)
    softcap_factors = None
    if tanh := get_producer(scores, "Tanh"):
        softcap_factors = list(scale_factors)
        scores, inner_factors = _strip_scale_factors(get_input(tanh), activations)
        scale_factors += inner_factors
    if (score_matmul := get_producer(scores, "MatMul", "FusedMatMul")) is None:
        raise UnsupportedGraphError(
            "the attention scores have a bias, such as ALiBi", scores.producer()
        )
    rotated_query, query_factors = _strip_scale_factors(get_input(score_matmul), activations)
    if batched_scores:
        rotated_query = get_input(require_producer(rotated_query, "Reshape"))
    keys, key_factors = _strip_scale_factors(get_input(score_matmul, 1), activations)
    # ONNX Runtime's optimizer moves the Transpose and the scale into attributes of FusedMatMul.
    if not get_attribute(score_matmul, "transB"):
        keys = get_input(require_producer(keys, "Transpose"))
    key_concat = find_cache_concat(keys)

    value_matmul = _find_consumer(softmax, "MatMul", skipped_op_types=("Where", "Cast"))
    value_concat = find_cache_concat(get_input(value_matmul, 1))
    output_reshape = _find_consumer(value_matmul, "Reshape", skipped_op_types=("Transpose",))
    if (past_shape := evaluator.get_past_shape(get_input(key_concat), 0)) is None:
        raise UnsupportedGraphError("the past keys have no static head count or size", key_concat)
    _, kv_head_count, _, head_size = past_shape

    query, rotary_inputs = match_rotary_embedding(rotated_query)
    key, key_rotary_inputs = match_rotary_embedding(get_input(key_concat, 1))
    if rotary_inputs != key_rotary_inputs:
        raise UnsupportedGraphError("queries and keys use different rotary embeddings", softmax)

    for heads in (query, rotated_query):
        evaluator.declare_heads(heads, head_count, head_size)
    for heads in (key, get_input(key_concat, 1), get_input(value_concat, 1)):
        evaluator.declare_heads(heads, kv_head_count, head_size)
    for concat in (key_concat, value_concat):
        evaluator.declare_heads(concat.outputs[0], kv_head_count, head_size, includes_past=True)

    def multiply_factors(factors: list[_ScaleFactor]) -> float:
        terms = []
        for value, exponent in factors:
            # Validation covers the start of the context. Two tokens reveal a factor per position.
            array = evaluator.evaluate(value, context_limit - 2, 2)
            if array.size != 1 or array.item() == 0:
                raise UnsupportedGraphError(
                    f"the attention scale {value.name!r} is not a nonzero scalar", softmax
                )
            terms.append(array.item() ** exponent)
        return float(np.prod(terms))

    return _AttentionMatch(
        query=query,
        key=key,
        value=get_input(value_concat, 1),
        key_concat=key_concat,
        value_concat=value_concat,
        rotary_inputs=rotary_inputs,
        mask=find_shared_mask(mask),
        padding_mask=padding_mask,
        scale=get_attribute(score_matmul, "alpha", 1.0)
        * multiply_factors(scale_factors + query_factors + key_factors),
        softcap=0.0 if softcap_factors is None else multiply_factors(softcap_factors),
        head_count=head_count,
        kv_head_count=kv_head_count,
        head_size=head_size,
        output_reshape=output_reshape,
    )


def _match_baddbmm(scores: ir.Value, activations: set[ir.Value]) -> ir.Value | None:
    """Return x if `scores` is reshape(x + zeros), as older releases of transformers trace GPT-NeoX.

    The batch and head axes of x are merged.
    """
    reshape = get_producer(scores, "Reshape")
    add = get_producer(get_input(reshape), "Add") if reshape else None
    if add is None or not (operands := _split_operands(add, activations)):
        return None
    product, bias = operands
    if beta_mul := get_producer(bias, "Mul"):
        bias = get_input(beta_mul)
    if (fill := get_producer(bias, "ConstantOfShape")) is None:
        return None
    fill_value = get_attribute(fill, "value")
    return product if fill_value is None or not fill_value.numpy().any() else None


def _split_operands(node: ir.Node, activations: set[ir.Value]) -> tuple[ir.Value, ir.Value] | None:
    """Return the inputs of an Add, Mul or Div, ordered so that the second is not an activation."""
    for left, right in iter_commuted_inputs(node):
        if right not in activations:
            return left, right
        if node.op_type == "Div":  # not commutative
            break
    return None


def _strip_scale_factors(
    value: ir.Value, activations: set[ir.Value]
) -> tuple[ir.Value, list[_ScaleFactor]]:
    """Skip the Mul and Div nodes that scale `value`. Return their input and their factors."""
    factors = []
    while (node := get_producer(value, "Mul", "Div")) and (
        operands := _split_operands(node, activations)
    ):
        value, factor = operands
        factors.append((factor, 1 if node.op_type == "Mul" else -1))
    return value, factors


def _find_consumer(node: ir.Node, op_type: str, skipped_op_types: tuple[str, ...]) -> ir.Node:
    for consumer in node.outputs[0].consumers():
        if consumer.op_type == op_type:
            return consumer
        if consumer.op_type in skipped_op_types:
            return _find_consumer(consumer, op_type, skipped_op_types)
    raise UnsupportedGraphError(f"{node.op_type} in attention has no {op_type} consumer", node)


def find_cache_concat(value: ir.Value, skipped_op_types: tuple[str, ...] = ()) -> ir.Node:
    """Return the Concat of past and new keys or values, skipping the nodes of `repeat_kv`."""
    while node := get_producer(value, "Reshape", "Expand", "Unsqueeze", *skipped_op_types):
        value = get_input(node)
    concat = get_producer(value, "Concat")
    if concat is None or len(concat.inputs) != 2 or not get_input(concat).is_graph_input():
        raise UnsupportedGraphError("attention does not read a KV cache input", value.producer())
    return concat


def merge_heads(value: ir.Value, before: ir.Node) -> ir.Value:
    """Convert [batch, heads, sequence, head size] to [batch, sequence, heads * head size].

    If `value` comes from the inverse Reshape and Transpose, return their input.
    """
    transpose = get_producer(value, "Transpose")
    if transpose and tuple(get_attribute(transpose, "perm", ())) == SWAP_HEAD_AND_SEQUENCE_AXES:
        value = get_input(transpose)
        if reshape := get_producer(value, "Reshape"):
            return get_input(reshape)
    else:
        value = add_node(before, "Transpose", [value], perm=SWAP_HEAD_AND_SEQUENCE_AXES)
    return add_node(before, "Reshape", [value, add_constant(before.graph, [0, 0, -1])])


def add_sequence_lengths(graph: ir.Graph) -> tuple[ir.Value, ir.Value]:
    """Compute the inputs `seqlens_k` and `total_sequence_length` from `attention_mask`."""
    mask, first_node = get_graph_input(graph, ATTENTION_MASK), graph[0]
    one = add_constant(graph, [1])
    token_counts = add_node(first_node, "ReduceSum", [mask, one], keepdims=0)
    last_positions = add_node(first_node, "Sub", [token_counts, one])
    mask_shape = add_node(first_node, "Shape", [mask])
    total_length = add_node(first_node, "Gather", [mask_shape, add_constant(graph, 1)])
    return (
        add_node(first_node, "Cast", [last_positions], to=ir.DataType.INT32),
        add_node(first_node, "Cast", [total_length], to=ir.DataType.INT32),
    )
