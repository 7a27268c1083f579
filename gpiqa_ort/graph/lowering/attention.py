"""Lower GroupQueryAttention to gpiqa.Attention, which uses the engine's paged KV cache."""

import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.norms import add_head_norm
from gpiqa_ort.graph.fusion.positions import require_independent_positions
from gpiqa_ort.graph.ir_utils import (
    GROUP_QUERY_ATTENTION,
    GqaInput,
    add_constant,
    add_node,
    find_nodes,
    get_attribute,
    get_input,
    get_optional_input,
    get_producer,
    insert_node,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.lowering.custom_ops import ATTENTION, CUSTOM_DOMAIN
from gpiqa_ort.graph.lowering.float16 import mark_roundings
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.kernels import get_kv_cache_alignment
from gpiqa_ort.model.graph_info import WINDOWED_CACHE_ATTRIBUTE
from gpiqa_ort.model.signature import LOGITS, POSITION_IDS

_SUPPORTED_INPUTS = {*range(GqaInput.POSITIONS + 1), GqaInput.QUERY_NORM, GqaInput.KEY_NORM}
_SUPPORTED_ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size"),
    *("do_rotary", "rotary_interleaved", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
}
# Other attributes are accepted only with a value that does not change the output.
_NO_OP_ATTRIBUTE_VALUES = {
    "smooth_softmax": (0, -1),
    "causal": (1,),
    "qk_output": (0,),
    "k_quant_type": ("NONE",),
    "v_quant_type": ("NONE",),
    "kv_cache_bit_width": (0,),
    WINDOWED_CACHE_ATTRIBUTE: (0, 1),
}


def lower_attention(state: RewriteState) -> None:
    """Replace every GroupQueryAttention node, and remove all graph outputs except `logits`.

    Sets `state.window_sizes` and `state.floats_per_slot`.
    """
    graph = state.graph
    for present_output in [output for output in graph.outputs if output.name != LOGITS]:
        graph.outputs.remove(present_output)
    cache_inputs = [
        ir.val("kv_cache", ir.DataType.FLOAT),
        ir.val("segments", ir.DataType.INT32, ["segments", 2]),
        ir.val("slot_ranges", ir.DataType.INT32, ["slot_ranges", 2]),
    ]
    graph.inputs.extend(cache_inputs)
    graph.opset_imports[CUSTOM_DOMAIN] = 1
    for node in find_nodes(graph, GROUP_QUERY_ATTENTION):
        check_attention_support(node)
        head_count = get_attribute(node, "num_heads")
        kv_head_count = get_attribute(node, "kv_num_heads")
        head_size = get_head_size(node, state.config.head_size)
        window_size = max(0, int(get_attribute(node, "local_window_size", -1)))
        inputs = [concatenate_qkv(node, head_count, kv_head_count, head_size), *cache_inputs]
        if get_attribute(node, "do_rotary"):
            inputs += [get_input(node, GqaInput.COS_CACHE), get_input(node, GqaInput.SIN_CACHE)]
        attention = insert_node(
            node,
            ATTENTION,
            inputs,
            CUSTOM_DOMAIN,
            isa=state.isa.index,
            num_heads=head_count,
            kv_num_heads=kv_head_count,
            head_size=head_size,
            kv_cache_offset=state.floats_per_slot,
            sliding_window=window_size,
            rotary_interleaved=get_attribute(node, "rotary_interleaved", 0),
            scale=get_attribute(node, "scale") or head_size**-0.5,
            softcap=get_attribute(node, "softcap", 0.0),
        )
        if state.cache_dtype == "float16":
            attention.attributes.add(ir.AttrInt64("fp16_cache", 1))
            mark_roundings(attention, [0], [0])
        replace_value(node.outputs[0], attention.outputs[0])
        padded_value_size = head_size + -head_size % get_kv_cache_alignment()
        state.floats_per_slot += kv_head_count * (head_size + padded_value_size)
        state.window_sizes.append(window_size)
    remove_unused_nodes(state.model)
    require_independent_positions(graph)


def check_attention_support(node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None and index not in _SUPPORTED_INPUTS:
            raise UnsupportedGraphError(
                f"attention has the unsupported input {value.name!r} at index {index}", node
            )
    # The engine's cache replaces these inputs, which would drop a node that truncates them.
    for past in (get_input(node, GqaInput.PAST_KEY + offset) for offset in (0, 1)):
        source = get_input(cast) if (cast := get_producer(past, "Cast")) else past
        if not source.is_graph_input():
            raise UnsupportedGraphError(
                f"attention's past {past.name!r} is not a KV cache input", node
            )
    positions = get_optional_input(node, GqaInput.POSITIONS)
    if positions is not None and positions.name != POSITION_IDS:
        raise UnsupportedGraphError("attention's positions are not the input 'position_ids'", node)
    for name in sorted(node.attributes.keys() - _SUPPORTED_ATTRIBUTES):
        if (attribute := get_attribute(node, name)) not in _NO_OP_ATTRIBUTE_VALUES.get(name, ()):
            raise UnsupportedGraphError(
                f"attention has the unsupported attribute {name!r} = {attribute!r}", node
            )


def get_head_size(node: ir.Node, config_head_size: int | None) -> int:
    last_dimension = (get_input(node, GqaInput.PAST_KEY).shape or [None])[-1]
    head_size = last_dimension if isinstance(last_dimension, int) else config_head_size
    if head_size is None or head_size <= 0:
        raise UnsupportedGraphError("neither the graph nor the config has the head size", node)
    return head_size


def concatenate_qkv(node: ir.Node, head_count: int, kv_head_count: int, head_size: int) -> ir.Value:
    """Return the query, key and value of `node` as one tensor, with its QK norm applied."""
    qkv = [value for value in node.inputs[:3] if value is not None]
    if get_optional_input(node, GqaInput.QUERY_NORM) is not None:
        if len(qkv) == 1:
            sizes = [count * head_size for count in (head_count, kv_head_count, kv_head_count)]
            split_inputs = [qkv[0], add_constant(node.graph, sizes)]
            qkv = list(insert_node(node, "Split", split_inputs, output_count=3, axis=-1).outputs)
        qkv[0] = _normalize_heads(node, qkv[0], head_size, GqaInput.QUERY_NORM, "q_norm_epsilon")
        qkv[1] = _normalize_heads(node, qkv[1], head_size, GqaInput.KEY_NORM, "k_norm_epsilon")
    if len(qkv) == 1:
        return qkv[0]
    if (split := get_producer(qkv[0], "Split")) and list(split.outputs) == qkv:
        return get_input(split)
    return add_node(node, "Concat", qkv, axis=-1)


def _normalize_heads(
    node: ir.Node, value: ir.Value, head_size: int, weight_index: int, epsilon_attribute: str
) -> ir.Value:
    """Apply the RMS norm whose weight is input `weight_index` of `node` to each head of `value`."""
    epsilon = get_attribute(node, epsilon_attribute, get_attribute(node, "qk_norm_epsilon", 1e-6))
    return add_head_norm(node, value, get_input(node, weight_index), head_size, epsilon)
