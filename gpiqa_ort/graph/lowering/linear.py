"""Lower matmuls to gpiqa.Linear, and fold the adjacent element-wise operators into it.

`lower_matmuls` replaces each matmul with a placeholder node, whose inputs are (input, norm weight,
residual) and whose `meta` holds a `_LinearSpec`. The folding passes edit the placeholders.
`pack_linear_weights` runs last, because the layout depends on which matrices were merged.
"""

import dataclasses
import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import (
    RMS_NORM,
    add_constant,
    add_node,
    bypass_node,
    find_activations,
    find_nodes,
    get_attribute,
    get_constant,
    get_input,
    get_optional_input,
    get_producer,
    insert_node,
    is_intermediate,
    iter_commuted_inputs,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.lowering.custom_ops import CUSTOM_DOMAIN, LINEAR
from gpiqa_ort.graph.lowering.weights import WeightFormat, WeightMatrix, pack_weights
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.kernels import get_host_target

_PLACEHOLDER = "LinearPlaceholder"
_NORM_WEIGHT, _RESIDUAL = 1, 2  # input indices of a placeholder


class _Rounding(enum.IntFlag):
    """The tensors that Linear rounds to float16: the bits of its attribute `roundings`."""

    NONE = 0
    INPUT = 1  # after the norm
    PRODUCT = 2  # after the bias, and before the gate and the residual
    RESIDUAL = 4


@dataclass
class _LinearSpec:
    matrices: list[WeightMatrix]  # concatenated along n; (gate, up) if `gated`
    gated: bool = False
    epsilon: float = 0.0
    roundings: _Rounding = _Rounding.NONE

    @property
    def output_size(self) -> int:
        return sum(matrix.n for matrix in self.matrices) // (2 if self.gated else 1)


def split_skip_norms(state: RewriteState) -> None:
    """Split SkipSimplifiedLayerNormalization into Add and RMS norm, to fold each separately."""
    for node in find_nodes(state.graph, "SkipSimplifiedLayerNormalization"):
        skip_sum = add_node(node, "Add", [get_input(node), get_input(node, 1)])
        if (bias := get_optional_input(node, 3)) is not None:
            skip_sum = add_node(node, "Add", [skip_sum, bias])
        epsilon = get_attribute(node, "epsilon", 1e-12)
        norm_inputs = [skip_sum, get_input(node, 2)]
        normalized = add_node(node, RMS_NORM, norm_inputs, epsilon=epsilon, axis=-1)
        replace_value(node.outputs[0], normalized)
        if len(node.outputs) > 3:
            replace_value(node.outputs[3], skip_sum)
    remove_unused_nodes(state.model)


def lower_matmuls(state: RewriteState) -> None:
    """Replace each MatMul or MatMulNBits whose weights the GEMM supports with a placeholder."""
    state.graph.opset_imports[CUSTOM_DOMAIN] = 1
    for node in find_nodes(state.graph, "MatMul", "MatMulNBits"):
        is_float = node.op_type == "MatMul"
        matrix = _match_matmul(node) if is_float else _match_matmul_nbits(node, state.isa.target)
        if matrix is not None:
            _replace_with_placeholder(node, get_input(node), _LinearSpec([matrix]))
        elif _has_int8_activations(node) and state.isa.target not in {None, get_host_target()}:
            raise UnsupportedGraphError(
                "only ONNX Runtime supports these weights, with the host's arithmetic", node
            )
    remove_unused_nodes(state.model)


def fold_biases(state: RewriteState) -> None:
    """Fold linear(x) + bias, for a constant bias vector."""
    for add in find_nodes(state.graph, "Add"):
        for linear_output, bias in iter_commuted_inputs(add):
            if (node := _match_placeholder(linear_output)) and bias.const_value is not None:
                spec = _get_spec(node)
                [matrix] = spec.matrices
                if matrix.bias is None and bias.const_value.shape.numpy() == (matrix.n,):
                    spec.matrices = [dataclasses.replace(matrix, bias=bias.const_value)]
                    bypass_node(add, linear_output)
                    break
    remove_unused_nodes(state.model)


def merge_qkv_projections(state: RewriteState) -> None:
    """Merge the adjacent matmuls of one format in concat(linear(x), linear(x), ...).

    The Concat must be along the last axis. It remains only if the formats differ.
    """
    for concat in find_nodes(state.graph, "Concat"):
        nodes = [node for node in map(_match_placeholder, concat.inputs) if node]
        if len(nodes) < len(concat.inputs) or get_attribute(concat, "axis") != -1:
            continue
        outputs = []
        for _, group in itertools.groupby(nodes, lambda node: _get_spec(node).matrices[0].format):
            if len(group_nodes := list(group)) > 1 and (merged := _merge_placeholders(group_nodes)):
                outputs.append(_add_placeholder(concat, *merged))
            else:
                outputs += (node.outputs[0] for node in group_nodes)
        if len(outputs) == 1:
            replace_value(concat.outputs[0], outputs[0])
        elif len(outputs) < len(nodes):
            replace_value(concat.outputs[0], add_node(concat, "Concat", outputs, axis=-1))
    remove_unused_nodes(state.model)


def fold_roundings(state: RewriteState) -> None:
    """Fold round(linear(round(x))), where a rounding is a Cast to float16 and back."""
    for node in find_nodes(state.graph, _PLACEHOLDER):
        if source := _match_rounding(get_input(node)):
            node.replace_input_with(0, source)
            _get_spec(node).roundings |= _Rounding.INPUT
    for cast in find_nodes(state.graph, "Cast"):
        producer = _match_placeholder(_match_rounding(cast.outputs[0]))
        if producer and is_intermediate(get_input(cast)):
            bypass_node(cast, producer.outputs[0])
            _get_spec(producer).roundings |= _Rounding.PRODUCT
    remove_unused_nodes(state.model)


def fold_silu_gates(state: RewriteState) -> None:
    """Fold (gate * sigmoid(gate)) * up, where gate and up are projections of the same input."""
    for gate_mul in find_nodes(state.graph, "Mul"):
        for silu_output, up in iter_commuted_inputs(gate_mul):
            gate = _match_silu(silu_output)
            if not (gate and is_intermediate(gate, use_count=2) and is_intermediate(up)):
                continue
            projections = [get_producer(value, _PLACEHOLDER) for value in (gate, up)]
            if merged := _merge_placeholders(projections) or _match_halves(gate, up):
                source, spec = merged
                if len(spec.matrices) == 2 and spec.matrices[0].n == spec.matrices[1].n:
                    spec.gated = True
                    _replace_with_placeholder(gate_mul, source, spec)
    remove_unused_nodes(state.model)


def fold_rms_norms(state: RewriteState) -> None:
    """Fold linear(rms_norm(x)), for a norm over the last axis."""
    for node in find_nodes(state.graph, _PLACEHOLDER):
        norm = get_producer(get_input(node), RMS_NORM)
        if norm is not None and get_attribute(norm, "axis", -1) == -1:
            node.replace_input_with(0, get_input(norm))
            _set_optional_input(node, _NORM_WEIGHT, get_input(norm, 1))
            _get_spec(node).epsilon = get_attribute(norm, "epsilon", 1e-5)
    remove_unused_nodes(state.model)


def fold_residuals(state: RewriteState) -> None:
    """Fold linear(x) + residual, where the residual is an activation."""
    activations = find_activations(state.graph)
    for add in find_nodes(state.graph, "Add"):
        for linear_output, residual in iter_commuted_inputs(add):
            node = _match_placeholder(linear_output)
            if node and residual in activations and get_optional_input(node, _RESIDUAL) is None:
                if unrounded := _match_rounding(residual):
                    _get_spec(node).roundings |= _Rounding.RESIDUAL
                _set_optional_input(node, _RESIDUAL, unrounded or residual)
                bypass_node(add, linear_output)
                break
    state.graph.sort()  # a residual may be computed after the placeholder that reads it
    remove_unused_nodes(state.model)


def pack_linear_weights(state: RewriteState) -> None:
    """Replace each placeholder with a Linear node whose weights are in the GEMM's panel layout."""
    for node in find_nodes(state.graph, _PLACEHOLDER):
        spec = _get_spec(node)
        weight_format = spec.matrices[0].format
        *weight_inputs, column_sums = [
            None if tensor is None else add_constant(state.graph, tensor, "packed")
            for tensor in pack_weights(spec.matrices, spec.gated, state.isa.nr)
        ]
        folded_inputs = [get_optional_input(node, index) for index in (_NORM_WEIGHT, _RESIDUAL)]
        output = add_node(
            node,
            LINEAR,
            [get_input(node), *weight_inputs, *folded_inputs, column_sums],
            CUSTOM_DOMAIN,
            isa=state.isa.index,
            K=weight_format.k,
            N=spec.output_size,
            bits=weight_format.bits,
            block_size=weight_format.block_size,
            int8_activations=int(weight_format.int8_activations),
            gated=int(spec.gated),
            epsilon=spec.epsilon,
            roundings=int(spec.roundings),
        )
        replace_value(node.outputs[0], output)
    remove_unused_nodes(state.model)


def _add_placeholder(before: ir.Node, source: ir.Value, spec: _LinearSpec) -> ir.Value:
    placeholder = insert_node(before, _PLACEHOLDER, [source], CUSTOM_DOMAIN)
    placeholder.meta["spec"] = spec
    return placeholder.outputs[0]


def _replace_with_placeholder(node: ir.Node, source: ir.Value, spec: _LinearSpec) -> None:
    replace_value(node.outputs[0], _add_placeholder(node, source, spec))


def _get_spec(placeholder: ir.Node) -> _LinearSpec:
    spec: _LinearSpec = placeholder.meta["spec"]
    return spec


def _set_optional_input(placeholder: ir.Node, index: int, value: ir.Value) -> None:
    placeholder.resize_inputs(_RESIDUAL + 1)
    placeholder.replace_input_with(index, value)


def _match_placeholder(value: ir.Value | None) -> ir.Node | None:
    """Return the placeholder that produces `value`, if `value` has a single use."""
    node = get_producer(value, _PLACEHOLDER)
    return node if node and is_intermediate(node.outputs[0]) else None


def _merge_placeholders(
    candidates: Sequence[ir.Node | None],
) -> tuple[ir.Value, _LinearSpec] | None:
    """Return the input and joint spec of ungated `candidates` that differ only in their weights."""
    nodes = [node for node in candidates if node is not None and not _get_spec(node).gated]
    matrices = [matrix for node in nodes for matrix in _get_spec(node).matrices]
    sources = {get_input(node) for node in nodes}
    formats = {matrix.format for matrix in matrices}
    roundings = {_get_spec(node).roundings for node in nodes}
    if len(nodes) == len(candidates) and len(sources) == len(formats) == len(roundings) == 1:
        return sources.pop(), _LinearSpec(matrices, roundings=roundings.pop())
    return None


def _match_halves(*values: ir.Value) -> tuple[ir.Value, _LinearSpec] | None:
    """Return the input and spec of two `values` that a Split takes from one projection."""
    split = get_producer(values[0], "Split")
    if not split or set(split.outputs) != set(values) or get_attribute(split, "axis") != -1:
        return None
    merged = _merge_placeholders([_match_placeholder(get_input(split))])
    if not merged or len(merged[1].matrices) != 1 or merged[1].output_size % 2:
        return None
    source, spec = merged
    [matrix] = spec.matrices
    if sizes_input := get_optional_input(split, 1):
        sizes = get_constant(sizes_input)
    else:
        sizes = get_attribute(split, "split", [matrix.n // 2])
    if sizes is None or sizes[0] != matrix.n // 2:
        return None
    halves = dict(zip(split.outputs, matrix.split_in_half(), strict=True))
    return source, dataclasses.replace(spec, matrices=[halves[value] for value in values])


def _match_rounding(value: ir.Value) -> ir.Value | None:
    """Return x if `value` is x after a Cast to float16 and back, else None."""
    for dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        cast = get_producer(value, "Cast")
        if not cast or get_attribute(cast, "to") != dtype:
            return None
        value = get_input(cast)
    return value


def _match_silu(value: ir.Value) -> ir.Value | None:
    """Return x if `value` is x * sigmoid(x) and has a single use, else None."""
    for source, sigmoid_output in iter_commuted_inputs(get_producer(value, "Mul")):
        sigmoid = get_producer(sigmoid_output, "Sigmoid")
        if sigmoid and get_input(sigmoid) is source and is_intermediate(value):
            return source
    return None


def _match_matmul(node: ir.Node) -> WeightMatrix | None:
    weights = get_input(node, 1).const_value
    if weights is None or len(weights.shape) != 2 or weights.dtype != ir.DataType.FLOAT:
        return None
    k, n = weights.shape.numpy()
    return WeightMatrix(WeightFormat(k), n, weights)


def _has_int8_activations(node: ir.Node) -> bool:
    return bool(get_attribute(node, "accuracy_level", 0) == 4)


def _match_matmul_nbits(node: ir.Node, target: str | None) -> WeightMatrix | None:
    """Return None for a variant that the GEMM does not support, which keeps the stock operator."""
    inputs = [get_optional_input(node, index) for index in range(1, 6)]
    if any(value is not None and value.const_value is None for value in inputs):
        return None
    weights, scales, zero_points, group_indices, bias = (
        value.const_value if value else None for value in inputs
    )
    weight_format = WeightFormat(
        k=get_attribute(node, "K"),
        bits=get_attribute(node, "bits", 4),
        block_size=get_attribute(node, "block_size"),
    )
    if (
        weights is None
        or group_indices is not None
        or get_attribute(node, "weight_prepacked", 0)
        or weight_format.bits not in {4, 8}
        or not 16 <= weight_format.block_size <= 256
        or (zero_points is not None and zero_points.dtype != ir.DataType.UINT8)
    ):
        return None
    if _has_int8_activations(node):
        weight_format = weight_format.with_int8_activations(target, zero_points is not None)
    return WeightMatrix(weight_format, get_attribute(node, "N"), weights, scales, zero_points, bias)
