"""Lower the causal convolutions and linear attention of hybrid models to the engine's state cache.

The custom ops take [batch, tokens, channels], whereas a stock convolution has the tokens last.
`lower_recurrent_layers` wraps each in Transpose nodes, and `cancel_transposes` removes them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import (
    Array,
    add_constant,
    add_node,
    get_attribute,
    get_constant,
    get_input,
    get_optional_input,
    get_scalar,
    get_signature,
    insert_node,
    is_widening_cast,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.lowering.custom_ops import CAUSAL_CONV, CUSTOM_DOMAIN, GATED_DELTA_RULE
from gpiqa_ort.graph.lowering.delta_net import expand_delta_net_inputs, expand_gated_norms
from gpiqa_ort.graph.lowering.float16 import (
    get_rounded_input,
    has_roundings,
    mark_roundings,
    replace_rounded_output,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.kernels import get_state_alignment

_SWAP_LAST_AXES = (0, 2, 1)
_SLICE_END = 2**31 - 1  # the least of the values that exporters write for "to the end"
_ELEMENTWISE_OPS = ("Mul", "Sigmoid", "Cast")
# The supported values of each attribute. None accepts any value.
_AttributeValues = Mapping[str, Sequence[Any] | None]
_CONV_ATTRIBUTES: _AttributeValues = {
    **dict.fromkeys(("group", "kernel_shape")),
    **dict.fromkeys(("dilations", "strides"), ((1,),)),
    "pads": ((0, 0),),
    "auto_pad": ("NOTSET", "VALID"),
}
_FUSED_CONV_ATTRIBUTES: _AttributeValues = {
    **dict.fromkeys(("ndim", "dilation"), (1,)),
    **dict.fromkeys(("state_window", "state_length", "state_update_capacity"), (0,)),
    **dict.fromkeys(("channels_last", "input_channels", "input_channel_offset"), (0,)),
    "state_channels_last": (-1, 0),
    "activation": ("none", "silu", "swish"),
}
_LINEAR_ATTENTION_ATTRIBUTES: _AttributeValues = {
    **dict.fromkeys(("q_num_heads", "kv_num_heads", "scale", "chunk_size")),
    "update_rule": ("gated_delta",),
    "state_window": (0,),
}
_GATED_DELTA_NET_ATTRIBUTES: _AttributeValues = {
    **dict.fromkeys(("scale", "chunk_size", "qk_l2_norm", "gate_lower_bound")),
    "update_rule": ("gated_delta",),
    "gate_activation": ("none", "softplus", "qwen"),
    "beta_activation": ("none", "sigmoid"),
    "state_update_capacity": (0,),
}


def lower_recurrent_layers(state: RewriteState) -> None:
    """Replace every node that reads a recurrent state input, and set `state.floats_per_state`.

    It runs after `lower_attention`, which removes the state outputs.
    """
    graph, signature = state.graph, get_signature(state.graph)
    if not signature.has_recurrent_state:
        return
    names = {name for name, info in signature.state_inputs.items() if not info.is_kv_cache}
    past_states = [value for value in graph.inputs if value.name in names]
    lowering = _RecurrentLowering(state)
    for past_state in past_states:
        lowering.lower_layer(past_state)
    expand_gated_norms(graph)
    remove_unused_nodes(state.model)
    for past_state in past_states:
        if past_state.uses():
            raise UnsupportedGraphError(
                f"the state {past_state.name!r} is not that of a causal convolution or of "
                "the gated delta rule",
                past_state.consumers()[0],
            )


class _RecurrentLowering:
    def __init__(self, state: RewriteState) -> None:
        self._state = state
        self._cache_inputs = [
            ir.val("state_cache", ir.DataType.FLOAT),
            ir.val("state_segments", ir.DataType.INT32, ["segments", 3]),
        ]
        state.graph.inputs.extend(self._cache_inputs)

    def lower_layer(self, past_state: ir.Value) -> None:
        for node, index in list(past_state.uses()):
            if (node.op_type, index) == ("LinearAttention", 3):
                self._lower_linear_attention(node)
            elif (node.op_type, index) == ("GatedDeltaNet", 6):
                self._lower_gated_delta_net(node)
            elif (node.op_type, index) == ("CausalConvWithState", 3):
                _check_attributes(node, _FUSED_CONV_ATTRIBUTES)
                is_silu = get_attribute(node, "activation", "none") != "none"
                self._replace_conv(node, get_input(node), node, is_silu)
            elif (node.op_type, index, len(node.inputs)) == ("Concat", 0, 2):
                for conv in node.outputs[0].consumers():
                    if conv.op_type == "Conv" and get_attribute(node, "axis") in {2, -1}:
                        self._lower_unfused_conv(node, conv)

    def _lower_linear_attention(self, node: ir.Node) -> None:
        _check_attributes(node, _LINEAR_ATTENTION_ATTRIBUTES)
        head_count, key_size, value_size = _get_state_shape(get_input(node, 3), 3, node)
        if get_attribute(node, "q_num_heads") > head_count:
            raise UnsupportedGraphError("several query heads share a recurrent state", node)
        inputs = [get_rounded_input(node, index) for index in (0, 1, 2, 4, 5)]
        output = self._add_delta_rule(node, inputs, head_count, key_size, value_size)
        replace_value(node.outputs[0], output)

    def _lower_gated_delta_net(self, node: ir.Node) -> None:
        _check_attributes(node, _GATED_DELTA_NET_ATTRIBUTES)
        head_count, value_size, key_size = _get_state_shape(get_input(node, 6), 3, node)
        inputs = expand_delta_net_inputs(node, key_size, head_count * value_size)
        output = self._add_delta_rule(node, inputs, head_count, key_size, value_size)
        shape = add_constant(node.graph, [0, 0, head_count, value_size])
        replace_rounded_output(node, add_node(node, "Reshape", [output, shape]))

    def _add_delta_rule(
        self, node: ir.Node, inputs: list[ir.Value], head_count: int, key_size: int, value_size: int
    ) -> ir.Value:
        query, key, value, decay, beta = inputs
        return self._insert_op(
            node,
            GATED_DELTA_RULE,
            [value, query, key, decay, beta],
            head_count * key_size * (value_size + -value_size % get_state_alignment()),
            key_head_size=key_size,
            value_head_size=value_size,
            scale=get_attribute(node, "scale") or key_size**-0.5,
        ).outputs[0]

    def _lower_unfused_conv(self, concat: ir.Node, conv: ir.Node) -> None:
        """Lower conv(concat(past, x)). A longer past than needed requires a Slice of the output."""
        _check_attributes(conv, _CONV_ATTRIBUTES)
        channel_count, past_length = _get_state_shape(get_input(concat), 2, conv)
        extra_length = past_length - (_get_conv_weights(conv).shape[0] - 1)
        if get_attribute(conv, "group", 1) != channel_count or extra_length < 0:
            raise UnsupportedGraphError("the convolution is not depthwise and causal", conv)
        last_node = _match_suffix_slice(conv) if extra_length else conv
        lowered = self._replace_conv(conv, get_input(concat, 1), last_node, is_silu=False)
        mark_roundings(lowered, [0] * has_roundings(concat), [0] * has_roundings(last_node))

    def _replace_conv(
        self, conv: ir.Node, source: ir.Value, last_node: ir.Node, is_silu: bool
    ) -> ir.Node:
        """Replace the output of `last_node` with the causal convolution `conv` of `source`."""
        weights = _get_conv_weights(conv)
        inputs = [
            add_node(conv, "Transpose", [source], perm=_SWAP_LAST_AXES),
            add_constant(conv.graph, weights, "conv_weights"),
            get_optional_input(conv, 2),
        ]
        lowered = self._insert_op(conv, CAUSAL_CONV, inputs, weights[1:].size, silu=int(is_silu))
        output = add_node(conv, "Transpose", lowered.outputs, perm=_SWAP_LAST_AXES)
        replace_value(last_node.outputs[0], output)
        return lowered

    def _insert_op(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        state_size: int,
        **attributes: Any,
    ) -> ir.Node:
        """Insert a custom op, and reserve `state_size` floats of each state for it."""
        state = self._state
        attributes |= {"isa": state.isa.index, "state_offset": state.floats_per_state}
        state.floats_per_state += state_size
        all_inputs = [inputs[0], *self._cache_inputs, *inputs[1:]]
        return insert_node(before, op_type, all_inputs, CUSTOM_DOMAIN, **attributes)


def _check_attributes(node: ir.Node, supported_values: _AttributeValues) -> None:
    for name in sorted(node.attributes):
        value, choices = get_attribute(node, name), supported_values.get(name, ())
        if choices is not None and value not in choices:
            raise UnsupportedGraphError(
                f"a recurrent layer has the unsupported attribute {name!r} = {value!r}", node
            )


def _get_state_shape(past_state: ir.Value, rank: int, node: ir.Node) -> list[int]:
    """Return the `rank` dimensions of `past_state` after the batch."""
    shape = list(past_state.shape or ())[1:]
    sizes = [size for size in shape if isinstance(size, int) and size > 0]
    if not len(sizes) == len(shape) == rank:
        raise UnsupportedGraphError(
            f"the state {past_state.name!r} lacks {rank} static dimensions after the batch", node
        )
    return sizes


def _get_conv_weights(conv: ir.Node) -> Array:
    """Return the weights of a depthwise convolution as [kernel size, channels]."""
    value = get_input(conv, 1)
    if (cast := value.producer()) and is_widening_cast(cast):
        value = get_input(cast)
    weights = get_constant(value)
    if weights is None or weights.ndim != 3 or weights.shape[1] != 1 or weights.shape[2] < 2:
        raise UnsupportedGraphError(
            "the convolution's weights are not a constant of [channels, 1, 2 or more]", conv
        )
    return np.ascontiguousarray(weights[:, 0].T, np.float32)


def _match_suffix_slice(conv: ir.Node) -> ir.Node:
    """Return the Slice that keeps the last positions of the output of `conv`.

    Its start is not matched: the graph is valid only if one position remains for each token.
    """
    for node in conv.outputs[0].consumers():
        if node.op_type == "Slice":
            end, axis, step = (get_optional_input(node, index) for index in (2, 3, 4))
            if (
                (get_scalar(end) or 0) >= _SLICE_END
                and get_scalar(axis) in {2, -1}
                and (step is None or get_scalar(step) == 1)
            ):
                return node
    raise UnsupportedGraphError(
        "the convolution's output is not sliced to its last positions", conv
    )


def cancel_transposes(state: RewriteState) -> None:
    """Compute transpose(f(transpose(x), ...)) as f(x, ...), for element-wise ops and Split.

    It runs after `insert_roundings`, whose Cast nodes it keeps.
    """
    if not state.floats_per_state:
        return
    transposed: dict[ir.Value, ir.Value] = {}  # maps a value to its transpose
    for node in list(state.graph):
        if node.op_type == "Transpose" and get_attribute(node, "perm") == _SWAP_LAST_AXES:
            if (source := get_input(node)) in transposed:
                replace_value(node.outputs[0], transposed[source])
            else:
                transposed[node.outputs[0]] = source
        elif node.op_type in _ELEMENTWISE_OPS or node.op_type == "Split":
            transposed |= _copy_transposed(node, transposed)
    remove_unused_nodes(state.model)


def _copy_transposed(
    node: ir.Node, transposed: dict[ir.Value, ir.Value]
) -> dict[ir.Value, ir.Value]:
    """Insert a copy of `node` that reads transposed inputs, if they exist. Map its outputs."""
    attributes = {name: get_attribute(node, name) for name in node.attributes}
    data_count = len(node.inputs)
    if node.op_type == "Split":
        if attributes.get("axis") not in {1, -2}:
            return {}
        attributes["axis"], data_count = -1, 1
    inputs = [transposed.get(get_input(node, index)) for index in range(data_count)]
    if None in inputs:
        return {}
    inputs += node.inputs[data_count:]
    copy = insert_node(node, node.op_type, inputs, output_count=len(node.outputs), **attributes)
    return dict(zip(node.outputs, copy.outputs, strict=True))
