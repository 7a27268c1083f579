"""Classify an attention mask as causal or sliding-window by evaluating it."""

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.probing import SubgraphEvaluator
from gpiqa_ort.graph.ir_utils import get_input, get_scalar, is_widening_cast
from gpiqa_ort.graph.state import RewriteState

_MASKED_THRESHOLD = -1e4  # exporters mask a position with any bias from this value to -inf
_PROBE_TOKEN_COUNT = 8


def find_shared_mask(mask: ir.Value) -> ir.Value:
    """Skip the per-layer nodes that slice `mask` to the key length or convert it to a bias."""
    while (node := mask.producer()) and (
        _is_bias_conversion(node) or _is_key_slice(node) or is_widening_cast(node)
    ):
        mask = get_input(node)
    return mask


def _is_bias_conversion(node: ir.Node) -> bool:
    return (
        node.op_type == "Where"
        and get_scalar(get_input(node, 1)) == 0
        and (get_scalar(get_input(node, 2)) or 0) <= _MASKED_THRESHOLD
    )


def _is_key_slice(node: ir.Node) -> bool:
    """Return whether `node` is a Slice that starts at index 0 of the key axis."""
    return (
        node.op_type == "Slice"
        and len(node.inputs) > 3
        and get_scalar(node.inputs[1]) == 0
        and get_scalar(node.inputs[3]) in {3, -1}
    )


def infer_window_size(
    evaluator: SubgraphEvaluator, mask: ir.Value, state: RewriteState, is_causal: bool = False
) -> int:
    """Return the sliding window size of `mask`, or 0 for full causal attention.

    The mask is evaluated at both ends of the context, which detects a window of any size.
    `is_causal` means that the operator hides future tokens itself.
    """
    context_limit = state.config.context_limit
    probe_length = min(_PROBE_TOKEN_COUNT, context_limit)
    probes = [(context_limit - probe_length, probe_length), (0, probe_length)]
    if state.has_single_token_masks:
        probes = [(context_limit - 1, 1), (context_limit - 2, 1), (0, 1)]
    window_size = 0
    for past_length, query_length in probes:
        key_length = past_length + query_length
        values = np.atleast_2d(evaluator.evaluate(mask, past_length, query_length))
        values = values[..., :key_length]
        if is_causal and values.shape[-2] == 1:
            values = np.repeat(values, query_length, -2)
        if values.shape[-2:] != (query_length, key_length) or not values.size:
            raise UnsupportedGraphError(
                f"the attention mask has shape {values.shape} for {query_length} queries and "
                f"{key_length} keys, so it is a padding mask or a position bias such as ALiBi",
                mask.producer(),
            )
        is_visible = values if values.dtype == np.bool_ else values == 0
        if values.dtype != np.bool_ and not np.all(is_visible | (values <= _MASKED_THRESHOLD)):
            raise UnsupportedGraphError(
                "attention has a position bias, such as ALiBi", mask.producer()
            )
        distances = np.arange(past_length, key_length)[:, None] - np.arange(key_length)
        if is_causal:
            is_visible = is_visible & (distances >= 0)
        window_size = window_size or int(is_visible.reshape(-1, key_length)[-1].sum())
        if not np.all(is_visible == ((distances >= 0) & (distances < window_size))):
            raise UnsupportedGraphError(
                "the attention mask is neither causal nor a sliding window", mask.producer()
            )
    return window_size if window_size < context_limit else 0
