"""Expand the fused operators of a gated delta network into those that the packed engine runs."""

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.norms import add_head_norm
from gpiqa_ort.graph.ir_utils import (
    MICROSOFT_DOMAIN,
    add_constant,
    add_node,
    find_nodes,
    get_attribute,
    get_constant,
    get_input,
    get_optional_input,
    insert_node,
)
from gpiqa_ort.graph.lowering.float16 import get_rounded_input, replace_rounded_output

# Input indices of GatedDeltaNet.
_KEY, _CUMULATIVE_LENGTHS, _DECAY, _BETA, _LOG_DECAY_RATE, _DECAY_BIAS = 1, 3, 4, 5, 7, 8
_L2_NORM_EPSILON = 1e-12  # of the CPU kernel
_LAST_INDEX = np.iinfo(np.int64).max


def expand_delta_net_inputs(node: ir.Node, key_size: int, value_width: int) -> list[ir.Value]:
    """Return the query, key, value, decay and beta of a GatedDeltaNet, after its activations.

    Each is [batch, tokens, columns]. The value has `value_width` columns.
    """
    if get_optional_input(node, _CUMULATIVE_LENGTHS) is not None:
        raise UnsupportedGraphError("a recurrent layer has ragged inputs", node)
    query, key, value = _split_qkv(node, value_width)
    if get_attribute(node, "qk_l2_norm"):
        # x / sqrt(sum(x ** 2) + epsilon) is an RMS norm, with the mean's divisor in its parameters.
        weight = add_constant(node.graph, np.full(key_size, key_size**-0.5, np.float32))
        query, key = (
            add_head_norm(node, heads, weight, key_size, _L2_NORM_EPSILON / key_size)
            for heads in (query, key)
        )
    decay, beta = (get_rounded_input(node, index) for index in (_DECAY, _BETA))
    if get_attribute(node, "gate_activation", "none") != "none":
        rate = add_node(node, "Neg", [add_node(node, "Exp", [get_input(node, _LOG_DECAY_RATE)])])
        gate_inputs = [decay, get_input(node, _DECAY_BIAS), rate]
        decay = add_node(node, "LinearAttentionGate", gate_inputs, MICROSOFT_DOMAIN)
    if get_attribute(node, "beta_activation", "none") != "none":
        beta = add_node(node, "Sigmoid", [beta])
    return [query, key, value, decay, beta]


def _split_qkv(node: ir.Node, value_width: int) -> list[ir.Value]:
    if get_optional_input(node, _KEY) is not None:  # each is [batch, tokens, heads, head size]
        shape = add_constant(node.graph, [0, 0, -1])
        inputs = (get_rounded_input(node, index) for index in range(3))
        return [add_node(node, "Reshape", [heads, shape]) for heads in inputs]
    qkv = get_rounded_input(node, 0)
    query_and_key, value = (
        add_node(node, "Slice", [qkv, *(add_constant(node.graph, [index]) for index in bounds)])
        for bounds in ((0, -value_width, -1), (-value_width, _LAST_INDEX, -1))
    )
    split = insert_node(node, "Split", [query_and_key], output_count=2, axis=-1, num_outputs=2)
    return [*split.outputs, value]


def expand_gated_norms(graph: ir.Graph) -> None:
    """Replace GatedRMSNorm, whose CPU kernel is scalar, with vectorized operators."""
    for node in find_nodes(graph, "GatedRMSNorm"):
        weight = get_constant(get_input(node, 1))
        if weight is None or len(get_input(node, 2).shape or ()) != 3:
            continue
        source, gate = (get_rounded_input(node, index) for index in (0, 2))
        epsilon = get_attribute(node, "epsilon", 1e-5)
        normalized = add_head_norm(node, source, get_input(node, 1), weight.size, epsilon)
        factor = add_node(node, "Sigmoid", [gate])
        if get_attribute(node, "activation", "silu") != "sigmoid":
            factor = add_node(node, "Mul", [gate, factor])
        replace_rounded_output(node, add_node(node, "Mul", [normalized, factor]))
