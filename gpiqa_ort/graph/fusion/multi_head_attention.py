"""Convert MultiHeadAttention, with its `repeat_kv` and mask subgraphs, to GroupQueryAttention."""

import functools

import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.attention import add_sequence_lengths, find_cache_concat, merge_heads
from gpiqa_ort.graph.fusion.masks import find_shared_mask, infer_window_size
from gpiqa_ort.graph.fusion.probing import SubgraphEvaluator
from gpiqa_ort.graph.ir_utils import (
    GROUP_QUERY_ATTENTION,
    MICROSOFT_DOMAIN,
    MULTI_HEAD_ATTENTION,
    find_nodes,
    get_attribute,
    get_input,
    get_optional_input,
    insert_node,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.state import RewriteState

# Input indices of MultiHeadAttention.
_KEY, _VALUE, _PADDING_MASK, _ATTENTION_BIAS, _PAST_KEY, _PAST_VALUE = 1, 2, 4, 5, 6, 7
_SUPPORTED_INPUTS = {0, _KEY, _VALUE, _PADDING_MASK, _ATTENTION_BIAS, _PAST_KEY, _PAST_VALUE}


def convert_multi_head_attention(state: RewriteState) -> None:
    if not (nodes := find_nodes(state.graph, MULTI_HEAD_ATTENTION)):
        return
    evaluator = SubgraphEvaluator(state.model, state.config.head_size)
    state.has_single_token_masks = True  # as onnxruntime-genai's builder writes them

    @functools.cache
    def get_window_size(bias: ir.Value, is_causal: bool) -> int:
        return infer_window_size(evaluator, bias, state, is_causal)

    @functools.cache
    def hides_padding_only(mask: ir.Value) -> bool:
        values = evaluator.evaluate(mask, 2, 3)
        return values.shape == (1, 5) and bool(values.all())

    # Evaluate all subgraphs before any edge changes.
    window_sizes = []
    for node in nodes:
        for index, value in enumerate(node.inputs):
            is_mask = value is not None and index == _PADDING_MASK
            if value is not None and (
                index not in _SUPPORTED_INPUTS or (is_mask and not hides_padding_only(value))
            ):
                raise UnsupportedGraphError(
                    f"attention has the unsupported input {value.name!r} at index {index}", node
                )
        bias = get_optional_input(node, _ATTENTION_BIAS)
        is_causal = bool(get_attribute(node, "unidirectional"))
        if bias is None and not is_causal:
            raise UnsupportedGraphError("attention is not causal", node)
        window_sizes.append(get_window_size(find_shared_mask(bias), is_causal) if bias else 0)

    sequence_lengths = add_sequence_lengths(state.graph)
    for node, window_size in zip(nodes, window_sizes, strict=True):
        _replace_node(node, evaluator, sequence_lengths, window_size)
    remove_unused_nodes(state.model)
    state.graph.sort()  # the consumers of a replaced present output may precede the new node


def _replace_node(
    node: ir.Node,
    evaluator: SubgraphEvaluator,
    sequence_lengths: tuple[ir.Value, ir.Value],
    window_size: int,
) -> None:
    inputs = [get_input(node, index) for index in (_KEY, _VALUE)]
    if get_optional_input(node, _PAST_KEY) is not None:
        past_values = [get_input(node, index) for index in (_PAST_KEY, _PAST_VALUE)]
        present_values = list(node.outputs[1:3])
    else:  # the graph appends to the cache itself, and then repeats the KV heads
        concats = [find_cache_concat(value, ("Transpose",)) for value in inputs]
        inputs = [merge_heads(get_input(concat, 1), node) for concat in concats]
        past_values = [get_input(concat) for concat in concats]
        present_values = [concat.outputs[0] for concat in concats]
    if (past_shape := evaluator.get_past_shape(past_values[0], 0)) is None:
        raise UnsupportedGraphError("the past keys have no static head count or size", node)
    new_node = insert_node(
        node,
        GROUP_QUERY_ATTENTION,
        [get_input(node), *inputs, *past_values, *sequence_lengths],
        MICROSOFT_DOMAIN,
        output_count=3,
        num_heads=get_attribute(node, "num_heads"),
        kv_num_heads=past_shape[1],
        scale=get_attribute(node, "scale") or past_shape[3] ** -0.5,
        local_window_size=window_size or -1,
    )
    old_values = [node.outputs[0], *present_values]
    for old_value, new_value in zip(old_values, new_node.outputs, strict=False):
        replace_value(old_value, new_value)
