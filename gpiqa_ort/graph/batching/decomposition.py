"""Replace GroupQueryAttention with standard operators.

CUDA, for example, has no float32 kernel for it. Like that kernel, the replacement updates the KV
cache in place if one buffer is bound as both past and present.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.batching import layout
from gpiqa_ort.graph.ir_utils import (
    SWAP_HEAD_AND_SEQUENCE_AXES,
    GqaInput,
    add_constant,
    add_node,
    get_attribute,
    get_input,
    insert_node,
    replace_value,
)


class AttentionDecomposer:
    """Adds the nodes that all layers share once. The caller removes them if they stay unused."""

    def __init__(self, anchor: ir.Node, dtype: str, kv_head_count: int, head_size: int) -> None:
        """New nodes are inserted ahead of `anchor`; the caller sorts the graph."""
        assert anchor.graph is not None
        self._anchor, self._dtype = anchor, np.dtype(dtype)
        self._kv_head_count, self._head_size = kv_head_count, head_size
        self._positions = ir.val(layout.QUERY_POSITIONS, ir.DataType.INT64, ["sequences", "width"])
        self._key_positions = ir.val(layout.KEY_POSITIONS, ir.DataType.INT64, ["total_length"])
        anchor.graph.inputs.extend([self._positions, self._key_positions])
        self._total_length = self._add("Shape", self._key_positions)
        self._scatter_indices = self._add(
            "Expand",
            self._add("Reshape", self._positions, [0, 1, -1, 1]),
            [1, kv_head_count, 1, head_size],
        )
        self._get_rotary_factors = functools.cache(self._add_rotary_factors)
        self._get_mask = functools.cache(self._add_mask)

    def replace_node(self, node: ir.Node, rotary_pair_count: int) -> None:
        """Redirect the outputs of `node`, whose first input has the query, key and value."""
        kv_head_count, head_size = self._kv_head_count, self._head_size
        head_count = get_attribute(node, "num_heads")
        group_size = head_count // kv_head_count
        heads = self._add("Reshape", get_input(node), [0, 0, -1, head_size])
        query_and_key, value = self._split(heads, [head_count + kv_head_count, kv_head_count])
        if rotary_pair_count:
            query_and_key = self._rotate(node, query_and_key, rotary_pair_count)
        query, key = self._split(query_and_key, [head_count, kv_head_count])
        keys = self._update_cache(node, GqaInput.PAST_KEY, key)
        values = self._update_cache(node, GqaInput.PAST_KEY + 1, value)

        # The query heads that share a KV head become rows of one matrix, so no key is repeated.
        scale = get_attribute(node, "scale") or head_size**-0.5
        query = self._move_heads_forward(self._add("Mul", query, self._dtype.type(scale)))
        query = self._add("Reshape", query, [0, 0, -1, head_size])
        scores = self._add("MatMul", query, self._add("Transpose", keys, perm=(0, 1, 3, 2)))
        if softcap := self._dtype.type(get_attribute(node, "softcap", 0.0)):
            scores = self._add("Mul", self._add("Tanh", self._add("Div", scores, softcap)), softcap)
        mask = self._get_mask(group_size, max(0, get_attribute(node, "local_window_size", -1)))
        scores = self._add("Where", mask, scores, np.finfo(self._dtype).min)
        output = self._add("MatMul", self._add("Softmax", scores, axis=3), values)
        output = self._add("Reshape", output, [0, 0, -1, group_size * head_size])
        output = self._add("Transpose", output, perm=SWAP_HEAD_AND_SEQUENCE_AXES)
        replace_value(node.outputs[0], self._add("Reshape", output, [0, 0, -1]))

    def _add(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        inputs = [
            operand if isinstance(operand, ir.Value) else add_constant(self._anchor.graph, operand)
            for operand in operands
        ]
        return add_node(self._anchor, op_type, inputs, **attributes)

    def _split(self, heads: ir.Value, head_counts: list[int]) -> Sequence[ir.Value]:
        inputs = [heads, add_constant(self._anchor.graph, head_counts)]
        return insert_node(self._anchor, "Split", inputs, "", len(head_counts), axis=2).outputs

    def _move_heads_forward(self, value: ir.Value) -> ir.Value:
        """Convert [sequences, width, heads, size] to [sequences, KV heads, width, -1]."""
        groups = self._add("Reshape", value, [0, 0, self._kv_head_count, -1])
        return self._add("Transpose", groups, perm=SWAP_HEAD_AND_SEQUENCE_AXES)

    def _rotate(self, node: ir.Node, heads: ir.Value, pair_count: int) -> ir.Value:
        cos, sin, partners = self._get_rotary_factors(
            get_input(node, GqaInput.COS_CACHE),
            get_input(node, GqaInput.SIN_CACHE),
            pair_count,
            get_attribute(node, "rotary_interleaved", 0),
        )
        swapped = self._add("Gather", heads, partners, axis=3)
        return self._add("Add", self._add("Mul", heads, cos), self._add("Mul", swapped, sin))

    def _add_rotary_factors(
        self, cos_table: ir.Value, sin_table: ir.Value, pair_count: int, is_interleaved: int
    ) -> tuple[ir.Value, ir.Value, list[int]]:
        """Return the factors of each channel and of its partner, and the partners' indices.

        A channel beyond the rotary pairs has the factors 1 and 0.
        """
        pairs = np.arange(pair_count)
        first, second = (
            (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + pair_count)
        )
        partners, columns = np.arange(self._head_size), np.zeros(self._head_size, np.int64)
        signs = np.zeros(self._head_size, self._dtype)
        partners[first], columns[first], signs[first] = second, pairs, -1
        partners[second], columns[second], signs[second] = first, pairs, 1
        positions = self._add("Reshape", self._positions, [0, -1, 1])
        cos, sin = (
            self._add("Gather", self._add("Gather", table, positions), columns, axis=3)
            for table in (cos_table, sin_table)
        )
        cos = self._add("Where", signs != 0, cos, self._dtype.type(1))
        return cos, self._add("Mul", sin, signs), partners.tolist()

    def _update_cache(self, node: ir.Node, past_index: int, update: ir.Value) -> ir.Value:
        """Write `update` at the query positions, and return the cache up to the total length."""
        inputs = (
            get_input(node, past_index),
            self._scatter_indices,
            self._move_heads_forward(update),
        )
        present = self._add("ScatterElements", *inputs, axis=2)
        replace_value(node.outputs[past_index - GqaInput.PAST_KEY + 1], present)
        return self._add("Slice", present, [0], self._total_length, [2])

    def _add_mask(self, group_size: int, window_size: int) -> ir.Value:
        """Return [sequences, 1, width * `group_size`, total length], true for a visible key."""
        positions = self._add("Reshape", self._positions, [0, -1, 1])
        positions = self._add("Expand", positions, [1, 1, group_size])
        positions = self._add("Reshape", positions, [0, 1, -1, 1])
        is_visible = self._add("GreaterOrEqual", positions, self._key_positions)
        if not window_size:
            return is_visible
        window_ends = self._add("Add", self._key_positions, window_size)
        return self._add("And", is_visible, self._add("Less", positions, window_ends))
