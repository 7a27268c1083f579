"""The block-quantized matrix format, and the ONNX Runtime operators that read it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpiqa_export.weights import Weight
from gpiqa_ort.graph.ir_utils import (
    MICROSOFT_DOMAIN,
    Array,
    add_constant,
    add_node,
    get_attribute,
    get_input,
    get_optional_input,
    remove_unused_nodes,
    replace_value,
)

DEFAULT_BLOCK_SIZE = 32
ACCURACY_LEVEL = 4  # int8 activations


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    block_size: int = DEFAULT_BLOCK_SIZE

    @property
    def has_zero_points(self) -> bool:
        """Without them, ONNX Runtime's 4-bit kernel on ARM uses other arithmetic than on x86."""
        return self.bits == 4

    def count_blocks(self, k: int) -> int:
        return -(-k // self.block_size)

    def needs_lookup_padding(self, k: int) -> bool:
        """GatherBlockQuantized of ONNX Runtime 1.24 misreads an odd count of zero points."""
        return self.has_zero_points and self.count_blocks(k) % 2 == 1

    def compute_size_bytes(self, n: int, k: int, is_lookup: bool = False) -> int:
        """Return the size of a matrix [n, k] whose scales are float16."""
        scale_count = block_count = self.count_blocks(k)
        if is_lookup and self.needs_lookup_padding(k):
            scale_count += block_count + 1
        zero_point_bytes = -(-block_count // 2) if self.has_zero_points else 0
        value_bytes = block_count * self.block_size * self.bits // 8
        return n * (value_bytes + 2 * scale_count + zero_point_bytes)


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight = (quantized value - zero point) * scale."""

    format: BlockFormat
    k: int
    quantized_values: Array  # uint8 [n, block count, bytes per block]
    scales: Array  # float32 or float16 [n, block count]
    zero_points: Array | None  # uint8 [n, bytes per row]; None means 2 ** (bits - 1)
    # [k, k], if the stored rows are in another basis: one is applied to the input of the matmul,
    # and the other to the output of the lookup.
    input_basis: "QuantizedMatrix | None" = None
    lookup_basis: "QuantizedMatrix | None" = None


def pack_int4(values: Array) -> Array:
    """Pack pairs of uint8 `values` along the last axis, with the first in the low nibble."""
    packed: Array = values[..., ::2].copy()
    packed[..., : values.shape[-1] // 2] |= values[..., 1::2] << 4
    return packed


def replace_weights(
    model: ir.Model, replacements: Iterable[tuple[Weight, QuantizedMatrix]]
) -> None:
    """Replace each weight's MatMul with MatMulNBits, and its Gather with GatherBlockQuantized."""
    model.graph.opset_imports[MICROSOFT_DOMAIN] = 1
    for weight, matrix in replacements:
        _replace_weight(model.graph, weight, matrix)
    remove_unused_nodes(model)


def _replace_weight(graph: ir.Graph, weight: Weight, matrix: QuantizedMatrix) -> None:
    first_node = weight.gather or weight.matmul
    assert first_node is not None
    tensors = _add_tensors(first_node, matrix)
    if (node := weight.matmul) is not None:
        source = _change_basis(node, get_input(node), matrix.input_basis)
        replace_value(node.outputs[0], _add_matmul(node, source, matrix, tensors))
    if (node := weight.gather) is not None:
        quantized_values, scales, *zero_points = tensors
        n, block_count, block_bytes = matrix.quantized_values.shape
        block_size = matrix.format.block_size
        embedding = add_node(node, "Reshape", [quantized_values, add_constant(graph, [n, -1])])
        if matrix.format.needs_lookup_padding(matrix.k):
            padding = add_constant(graph, [0, 0, 0, block_bytes])
            embedding = add_node(node, "Pad", [embedding, padding])
            scales = _add_scales(node, np.pad(matrix.scales, [(0, 0), (0, 1)]))
            block_count += 1
        output = add_node(
            node,
            "GatherBlockQuantized",
            [embedding, get_input(node, 1), scales, *zero_points],
            MICROSOFT_DOMAIN,
            bits=matrix.format.bits,
            block_size=block_size,
            gather_axis=0,
            quantize_axis=1,
        )
        if matrix.k < block_count * block_size:  # remove the padding
            starts_ends_axes = (add_constant(graph, [index]) for index in (0, matrix.k, -1))
            output = add_node(node, "Slice", [output, *starts_ends_axes])
        replace_value(node.outputs[0], _change_basis(node, output, matrix.lookup_basis))


def add_lookup_zero_points(lookup: ir.Node) -> None:
    """Give an 8-bit GatherBlockQuantized its default zero points, as a foldable constant.

    Some releases of its CUDA kernel default to 0, where the specification has 2 ** (bits - 1).
    """
    if get_optional_input(lookup, 3) is None:
        assert get_attribute(lookup, "bits") == 8
        shape = get_input(lookup, 2).shape
        assert shape is not None
        zero_points = add_node(
            lookup,
            "ConstantOfShape",
            [add_constant(lookup.graph, list(shape.numpy()))],
            value=ir.tensor(np.array([128], np.uint8)),
        )
        lookup.resize_inputs(4)
        lookup.replace_input_with(3, zero_points)


def _change_basis(before: ir.Node, source: ir.Value, basis: QuantizedMatrix | None) -> ir.Value:
    return (
        source if basis is None else _add_matmul(before, source, basis, _add_tensors(before, basis))
    )


def _add_matmul(
    before: ir.Node, source: ir.Value, matrix: QuantizedMatrix, tensors: list[ir.Value]
) -> ir.Value:
    return add_node(
        before,
        "MatMulNBits",
        [source, *tensors],
        MICROSOFT_DOMAIN,
        K=matrix.k,
        N=len(matrix.quantized_values),
        bits=matrix.format.bits,
        block_size=matrix.format.block_size,
        accuracy_level=ACCURACY_LEVEL,
    )


def _add_tensors(before: ir.Node, matrix: QuantizedMatrix) -> list[ir.Value]:
    """Return the quantized values, the scales, and the zero points if there are any."""
    tensors = [
        add_constant(before.graph, matrix.quantized_values, "codes"),
        _add_scales(before, matrix.scales),
    ]
    if matrix.zero_points is not None:
        tensors.append(add_constant(before.graph, matrix.zero_points, "zero_points"))
    return tensors


def _add_scales(before: ir.Node, scales: Array) -> ir.Value:
    """Return `scales` as float32. ONNX Runtime folds the Cast of float16 when it loads a graph."""
    value = add_constant(before.graph, scales, "scales")
    if scales.dtype == np.float32:
        return value
    return add_node(before, "Cast", [value], to=ir.DataType.FLOAT)
