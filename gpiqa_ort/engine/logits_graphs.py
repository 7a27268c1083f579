"""Graphs of standard ops that reduce logits, in ONNX's textual syntax.

Every graph has the input `logits`, optionally `rows` to select from it, and the outputs `logit_sum`
and `max_logit`, which reveal a row that is not finite. ArgMax may ignore a NaN, but
ReduceSum propagates it.
"""

from dataclasses import dataclass

from gpiqa_ort.engine.folding import BUCKET_COUNT
from gpiqa_ort.engine.interface import SamplingParams

_CDF_BLOCK_SIZE = 256
_CONSTANTS = """
    last_axis = Constant <value_ints = [-1]> ()
    axis_one = Constant <value_int = 1> ()
    zero = Constant <value_float = 0.0> ()
"""
# On CUDA, ReduceMax would load cuDNN.
_ARGMAX_NODES = """
    top_token_id = ArgMax <axis = 1> (row_logits)
    max_logit = GatherElements <axis = 1> (row_logits, top_token_id)
"""
_SCORE_NODES = """
    logprobs = LogSoftmax (row_logits)
    all_logits = Reshape (row_logits, last_axis)
    all_logprobs = Reshape (logprobs, last_axis)
    target_logit = Gather (all_logits, target_indices)
    target_logprob = Gather (all_logprobs, target_indices)
"""


@dataclass(frozen=True)
class LogitsFormat:
    element_type: str
    rank: int
    vocabulary_size: int
    selects_rows: bool


def create_greedy_graph(logits: LogitsFormat) -> str:
    nodes = f"{_ARGMAX_NODES} token_id = Identity (top_token_id)"
    return _create_graph(logits, [], ["int64[N, 1] token_id"], nodes)


def create_scoring_graph(logits: LogitsFormat, with_folds: bool) -> str:
    """`target_indices` index the selected rows, flattened. folding.py defines the folds."""
    inputs, nodes = ["int64[T] target_indices"], _ARGMAX_NODES + _SCORE_NODES
    outputs = ["float[T] target_logit", "float[T] target_logprob"]
    if with_folds:
        block_count = -(-logits.vocabulary_size // BUCKET_COUNT)
        inputs += ["float[?] sign_table", "int64[N, 1, 1] sign_offsets"]
        outputs += ["int64[N, 1] top_token_id", "float[N, 1, ?] fold"]
        nodes += f"""
            half = Constant <value_float = 0.5> ()
            log_roots = Mul (logprobs, half)
            roots = Exp (log_roots)
            {_split_into_blocks("roots", logits.vocabulary_size, BUCKET_COUNT)}
            block_indices = Constant <value_ints = {list(range(block_count))}> ()
            sign_indices = Add (sign_offsets, block_indices)
            block_signs = Gather (sign_table, sign_indices)
            fold = MatMul (block_signs, roots_blocks)
        """
    return _create_graph(logits, inputs, outputs, nodes)


def create_sampling_graph(logits: LogitsFormat, sampling: SamplingParams, sorted_count: int) -> str:
    """Invert the CDF in token ID order after top-k and top-p, as the C sampler does.

    Only the `sorted_count` largest weights are sorted, which must be top-k if that filter applies.
    `is_incomplete` marks a row whose nucleus is larger; its token is not valid.
    """
    vocabulary_size = logits.vocabulary_size
    has_top_k = 0 < sampling.top_k < vocabulary_size
    outputs = ["int64[N, 1] token_id"]
    nodes = f"""
        {_ARGMAX_NODES}
        temperature = Constant <value_float = {max(sampling.temperature, 1e-30):.9e}> ()
        shifted_logits = Sub (row_logits, max_logit)
        scaled_logits = Div (shifted_logits, temperature)
        weights = Exp (scaled_logits)
        below_one = Constant <value = double {{0.999999999999}}> ()
    """
    weights = "weights"
    if has_top_k or sampling.top_p < 1:
        nodes += f"""
            k = Constant <value_ints = [{sorted_count}]> ()
            sorted, sorted_ids = TopK (weights, k)
        """
    if has_top_k:  # both filters keep every token that ties at their threshold
        nodes += f"""
            top_k_threshold = Gather <axis = 1> (sorted, last_axis)
            {_apply_threshold("top_k")}
        """
        weights = "top_k_weights"
    if sampling.top_p < 1:
        nodes += f"""
            mass = ReduceSum ({weights}, last_axis)
            mass_f64 = Cast <to = 11> (mass)
            top_p = Constant <value = double {{{sampling.top_p:.17e}}}> ()
            top_p_mass = Mul (mass_f64, top_p)
            {_accumulate_blocks("sorted", sorted_count)}
            {_search_cdf("sorted", "top_p_mass", "Less", "top_p_index")}
            top_p_threshold = GatherElements <axis = 1> (sorted, top_p_index)
            {_apply_threshold("top_p")}
        """
        weights = "top_p_weights"
        if not has_top_k and sorted_count < vocabulary_size:
            nodes += "is_incomplete = Less (sorted_total, top_p_mass)"
            outputs.append("bool[N, 1] is_incomplete")
    nodes += f"""
        {_accumulate_blocks(weights, vocabulary_size)}
        sampled_mass = Mul ({weights}_total, uniforms)
        {_search_cdf(weights, "sampled_mass", "LessOrEqual", "token_id")}
    """
    return _create_graph(logits, ["double[N, 1] uniforms"], outputs, nodes)


def _create_graph(logits: LogitsFormat, inputs: list[str], outputs: list[str], nodes: str) -> str:
    inputs = [f"{logits.element_type}[{', '.join('?' * logits.rank)}] logits", *inputs]
    outputs = ["float[N, 1] logit_sum", "float[N, 1] max_logit", *outputs]
    selection = "Identity (flat_logits)"
    if logits.selects_rows:
        inputs.append("int64[N] rows")
        selection = "Gather (flat_logits, rows)"
    return f"""reduce_logits ({", ".join(inputs)}) => ({", ".join(outputs)}) {{
        {_CONSTANTS}
        flat_logits = Flatten <axis = -1> (logits)
        selected_logits = {selection}
        row_logits = Cast <to = 1> (selected_logits)
        logit_sum = ReduceSum (row_logits, last_axis)
        {nodes}
    }}"""


def _apply_threshold(name: str) -> str:
    return f"""
        is_in_{name} = GreaterOrEqual (weights, {name}_threshold)
        {name}_weights = Where (is_in_{name}, weights, zero)
    """


def _split_into_blocks(name: str, length: int, block_size: int) -> str:
    """Define `name`_blocks. ONNX Runtime removes the Pad if `length` is whole blocks."""
    return f"""
        {name}_pads = Constant <value_ints = [0, 0, 0, {-length % block_size}]> ()
        {name}_padded = Pad ({name}, {name}_pads)
        {name}_shape = Constant <value_ints = [0, -1, {block_size}]> ()
        {name}_blocks = Reshape ({name}_padded, {name}_shape)
    """


def _accumulate_blocks(name: str, length: int) -> str:
    """Define the CDF of the weights `name` at the end of each block, and `name`_total.

    The CDF has two levels, because the time of CumSum on CUDA is quadratic in the length.
    """
    return f"""
        {_split_into_blocks(name, length, _CDF_BLOCK_SIZE)}
        {name}_masses = ReduceSum <keepdims = 0> ({name}_blocks, last_axis)
        {_accumulate(name, f"{name}_masses")}
    """


def _accumulate(name: str, weights: str) -> str:
    return f"""
        {name}_f64 = Cast <to = 11> ({weights})
        {name}_cdf = CumSum ({name}_f64, axis_one)
        {name}_total = Gather <axis = 1> ({name}_cdf, last_axis)
    """


def _search_cdf(name: str, mass: str, comparison: str, index: str) -> str:
    """Define `index` as the count of CDF values of `name` whose `comparison` to `mass` holds."""
    return f"""
        {_count_preceding(name, mass, comparison)}
        {name}_block_end = GatherElements <axis = 1> ({name}_cdf, {name}_count)
        {name}_block_mass = GatherElements <axis = 1> ({name}_f64, {name}_count)
        {name}_block_start = Sub ({name}_block_end, {name}_block_mass)
        {name}_difference = Sub ({name}_clamped, {name}_block_start)
        {name}_remainder = Abs ({name}_difference)
        {name}_block_index = Unsqueeze ({name}_count, last_axis)
        {name}_block_shape = Constant <value_ints = [1, 1, {_CDF_BLOCK_SIZE}]> ()
        {name}_block_indices = Expand ({name}_block_index, {name}_block_shape)
        {name}_block = GatherElements <axis = 1> ({name}_blocks, {name}_block_indices)
        {name}_flat_block = Flatten ({name}_block)
        {_accumulate(f"{name}_inner", f"{name}_flat_block")}
        {_count_preceding(f"{name}_inner", f"{name}_remainder", comparison)}
        {name}_block_size = Constant <value_int = {_CDF_BLOCK_SIZE}> ()
        {name}_offset = Mul ({name}_count, {name}_block_size)
        {index} = Add ({name}_offset, {name}_inner_count)
    """


def _count_preceding(name: str, mass: str, comparison: str) -> str:
    """`mass` is clamped below the total, so that rounding cannot select a weight of zero.

    A value that equals the total is never counted, which keeps the index of a NaN row in range.
    """
    return f"""
        {name}_limit = Mul ({name}_total, below_one)
        {name}_clamped = Min ({mass}, {name}_limit)
        {name}_is_before = {comparison} ({name}_cdf, {name}_clamped)
        {name}_is_partial = Less ({name}_cdf, {name}_total)
        {name}_precedes = And ({name}_is_before, {name}_is_partial)
        {name}_indicators = Cast <to = 1> ({name}_precedes)
        {name}_float_count = ReduceSum ({name}_indicators, last_axis)
        {name}_count = Cast <to = 7> ({name}_float_count)
    """
