"""Reject the graphs that the packed engine cannot run, before any rewriting."""

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import find_nodes, get_signature
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.graph_info import GraphInfo
from gpiqa_ort.model.signature import INPUT_IDS, LOGITS


def check_precision(graph_info: GraphInfo) -> None:
    precision = graph_info.precision
    if precision == "dynamic-int8":
        raise UnsupportedGraphError(f"the packed engine does not support {precision} graphs")
    if precision == "qdq" and graph_info.has_integer_matmuls:
        raise UnsupportedGraphError("the packed engine does not support quantized activations")


def check_decoder(state: RewriteState) -> None:
    """Require a decoder with a KV cache and no control flow."""
    graph = state.graph
    if control_flow_nodes := find_nodes(graph, "If", "Loop", "Scan"):
        raise UnsupportedGraphError("the graph has branches or loops", control_flow_nodes[0])
    signature = get_signature(graph)
    if not signature.is_causal_lm:
        raise UnsupportedGraphError(f"the graph lacks the input {INPUT_IDS} or the output {LOGITS}")
    cache_dtypes = {info.dtype for info in signature.state_inputs.values() if info.is_kv_cache}
    if not cache_dtypes:
        raise UnsupportedGraphError("the graph has no KV cache inputs")
    if cache_dtypes not in ({"float"}, {"float16"}):
        raise UnsupportedGraphError("the KV cache is not all float32 or all float16")
