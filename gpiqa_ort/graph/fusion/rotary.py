"""Match the rotary position embedding (RoPE) that transformers traces, and rebuild its tables."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.fusion.probing import SubgraphEvaluator
from gpiqa_ort.graph.ir_utils import (
    Array,
    add_constant,
    add_node,
    get_input,
    get_producer,
    is_widening_cast,
    iter_commuted_inputs,
    require_producer,
)

_PROBE_POSITION_COUNT = 16


@dataclass(frozen=True)
class RotaryInputs:
    """The traced cosines and sines for the positions of the current tokens."""

    cos: ir.Value
    sin: ir.Value


@dataclass(frozen=True)
class RotaryCache:
    """The `cos_cache` and `sin_cache` of GroupQueryAttention: [context limit, pair_count]."""

    cos: ir.Value
    sin: ir.Value
    pair_count: int


def match_rotary_embedding(value: ir.Value) -> tuple[ir.Value, RotaryInputs | None]:
    """Match `value` as x * cos + rotate_half(x) * sin, on a whole head or on a prefix of it.

    Return x and the rotary inputs, or `value` and None if it is not rotated.
    """
    if (concat := get_producer(value, "Concat")) and len(concat.inputs) == 2:
        prefix, rotary_inputs = match_rotary_embedding(get_input(concat))
        source = _get_slice_source(prefix)
        if rotary_inputs is None or _get_slice_source(get_input(concat, 1)) is not source:
            raise UnsupportedGraphError("the partial rotary embedding has an unknown form", concat)
        return source, rotary_inputs
    for cos_term, sin_term in iter_commuted_inputs(get_producer(value, "Add")):
        for rotated_half, sin in iter_commuted_inputs(get_producer(sin_term, "Mul")):
            concat = get_producer(rotated_half, "Concat")
            if concat is None or not get_producer(get_input(concat), "Neg"):
                continue
            source = _get_slice_source(get_input(concat, 1))
            for factor, cos in iter_commuted_inputs(get_producer(cos_term, "Mul")):
                if factor is source:
                    return source, RotaryInputs(_skip_unsqueeze(cos), _skip_unsqueeze(sin))
    return value, None


def _get_slice_source(value: ir.Value) -> ir.Value:
    """ONNX Runtime's optimizer merges adjacent Slice nodes into a Split."""
    return get_input(require_producer(value, "Slice", "Split"))


def _skip_unsqueeze(value: ir.Value) -> ir.Value:
    """Skip the per-layer Unsqueeze that adds the head axis, so that layers share one cache."""
    if (cast := value.producer()) and is_widening_cast(cast):
        value = get_input(cast)
    unsqueeze = get_producer(value, "Unsqueeze")
    return get_input(unsqueeze) if unsqueeze else value


def build_rotary_cache(
    evaluator: SubgraphEvaluator,
    rotary_inputs: RotaryInputs,
    context_limit: int,
    before: ir.Node,
    dtype: ir.DataType,
) -> RotaryCache:
    """Insert nodes that compute the cosines and sines of all `context_limit` positions.

    ONNX Runtime constant-folds them at load time. As initializers, they could be larger than
    several layers.
    """
    first_cosines = evaluator.evaluate(rotary_inputs.cos, 0, 1)
    # No formula applies to a stored table, or to float16, whose angles may be rounded too.
    if first_cosines.dtype == np.float16 or get_producer(
        rotary_inputs.cos, "Gather", "GatherElements"
    ):
        cos_table, sin_table = (
            _evaluate_table(evaluator, value, context_limit).astype(dtype.numpy())
            for value in (rotary_inputs.cos, rotary_inputs.sin)
        )
        cos, sin = (add_constant(before.graph, table) for table in (cos_table, sin_table))
        return RotaryCache(cos, sin, cos_table.shape[1])
    frequencies = _find_frequencies(rotary_inputs.cos)
    magnitude = np.float32(first_cosines.flat[0] if first_cosines.size else np.nan)
    _validate_angles(evaluator, rotary_inputs, frequencies, magnitude, context_limit)

    def add_op(op_type: str, *operands: object) -> ir.Value:
        inputs = [
            operand if isinstance(operand, ir.Value) else add_constant(before.graph, operand)
            for operand in operands
        ]
        return add_node(before, op_type, inputs)

    positions = add_op("Range", *np.array([0, context_limit, 1], np.float32))
    angles = add_op("Mul", add_op("Unsqueeze", positions, [1]), frequencies)
    cos, sin = (add_op("Mul", add_op(op_type, angles), magnitude) for op_type in ("Cos", "Sin"))
    return RotaryCache(cos, sin, len(frequencies))


def _evaluate_table(evaluator: SubgraphEvaluator, value: ir.Value, limit: int) -> Array:
    """Return one of the two equal halves of `value`, for each of `limit` positions."""
    values = evaluator.evaluate(value, 0, limit)
    table = values.reshape(-1, values.shape[-1])[:, : values.shape[-1] // 2]
    # Positions past the largest float16 give NaN.
    if len(table) != limit or not np.array_equal(np.tile(table, 2).ravel(), values.ravel(), True):
        raise UnsupportedGraphError("the rotary table has an unknown form", value.producer())
    return table


def _validate_angles(
    evaluator: SubgraphEvaluator,
    rotary_inputs: RotaryInputs,
    frequencies: Array,
    magnitude: np.float32,
    limit: int,
) -> None:
    """Compare cos and sin with their formula at each end of `limit` positions."""
    position_count = min(_PROBE_POSITION_COUNT, limit)
    for start in (0, limit - position_count):
        positions = np.arange(start, start + position_count, dtype=np.float32)
        angles = positions[:, None] * np.tile(frequencies, 2)
        for value, function in ((rotary_inputs.cos, np.cos), (rotary_inputs.sin, np.sin)):
            actual = evaluator.evaluate(value, start, position_count)
            if actual.size != angles.size or not np.allclose(
                actual.reshape(angles.shape), magnitude * function(angles), atol=1e-5
            ):
                raise UnsupportedGraphError(
                    "the rotary angles are not position times frequency", value.producer()
                )


def _find_frequencies(cos: ir.Value) -> Array:
    """Return the first non-scalar float32 constant that `cos` depends on (`inv_freq`)."""
    stack, visited = [cos], set()
    while stack:
        value = stack.pop()
        tensor, node = value.const_value, value.producer()
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) > 0:
            return np.array(tensor.numpy()).reshape(-1)
        if node is not None and node.op_type != "Shape" and node not in visited:
            visited.add(node)
            stack += [node_input for node_input in node.inputs if node_input is not None]
    raise UnsupportedGraphError("the rotary frequencies are not a constant", cos.producer())
