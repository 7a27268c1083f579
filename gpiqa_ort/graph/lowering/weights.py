"""Pack weight matrices into the panel layout that the C GEMM reads (see kernels.h)."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.ir_utils import Array, make_lazy_tensor

_FLOAT_BITS = 32
_FLOAT_BLOCK_SIZE = 16
_WORD_BITS = 32
_MAX_FP16_SCALE_BLOCKS = 256  # as in kernels.h
_BFLOAT16_MASK = np.uint32(0xFFFF0000)


class ActivationFormat(enum.IntEnum):
    """The values of the attribute `int8_activations`, which kernels.h defines."""

    FLOAT = 0
    PER_BLOCK = 1
    PER_ROW = 2


@dataclass(frozen=True)
class WeightFormat:
    """The parameters that matrices must share to be merged into one GEMM."""

    k: int
    bits: int = _FLOAT_BITS
    block_size: int = _FLOAT_BLOCK_SIZE
    int8_activations: ActivationFormat = ActivationFormat.FLOAT

    @property
    def is_quantized(self) -> bool:
        return self.bits != _FLOAT_BITS

    @property
    def block_count(self) -> int:
        return -(-self.k // self.block_size)

    @property
    def word_count(self) -> int:
        """The number of 32-bit words per column, with `k` padded to whole blocks."""
        return self.block_count * self.block_size * self.bits // _WORD_BITS

    def with_int8_activations(self, target: str | None, has_zero_points: bool) -> "WeightFormat":
        """Return the format that MatMulNBits computes at accuracy level 4 on the CPU `target`.

        With dotprod, ONNX Runtime calls KleidiAI for the weights that its kernel accepts. Without
        dotprod, it has no int8 kernel. Versions 1.25.1 and 1.28.0 also quantize per row for 4-bit
        weights with zero points, which is not reproduced.
        """
        has_whole_blocks = self.block_size >= 32 and self.k % self.block_size == 0
        if target == "arm-neon":
            activations = ActivationFormat.FLOAT
        elif (
            target == "arm-dotprod" and self.bits == 4 and has_whole_blocks and not has_zero_points
        ):
            activations = ActivationFormat.PER_ROW
        else:
            activations = ActivationFormat.PER_BLOCK
        return replace(self, int8_activations=activations)


@dataclass(frozen=True)
class WeightMatrix:
    """Float weights [k, n], or the tensors of a MatMulNBits node.

    Each `read_` method returns an array with `n` rows, one per column of the matrix. The matrix is
    part `part_index` of the `part_count` equal ranges of the tensors' columns.
    """

    format: WeightFormat
    n: int
    weights: ir.TensorProtocol
    scales: ir.TensorProtocol | None = None
    zero_points: ir.TensorProtocol | None = None
    bias: ir.TensorProtocol | None = None
    part_index: int = 0
    part_count: int = 1

    def split_in_half(self) -> list["WeightMatrix"]:
        half = replace(self, n=self.n // 2, part_count=2 * self.part_count)
        return [replace(half, part_index=2 * self.part_index + index) for index in range(2)]

    def _select_part(self, array: Array) -> Array:
        part: Array = array.reshape(self.part_count, self.n, -1)[self.part_index]
        return part

    def read_words(self) -> Array:
        weights = self.weights.numpy()
        return self._select_part(weights if self.format.is_quantized else weights.T).view(np.uint32)

    def read_scales(self) -> Array:
        assert self.scales is not None
        return self._select_part(self.scales.numpy())

    def has_fp16_scales(self) -> bool:
        """Return whether the GEMM can read the scales as float16 without changing any."""
        if self.format.block_count > _MAX_FP16_SCALE_BLOCKS:
            return False
        scales = self.read_scales()
        with np.errstate(over="ignore"):
            return np.array_equal(scales.astype(np.float16), scales)

    def read_zero_points(self) -> Array:
        if self.zero_points is None:
            return np.full((self.n, self.format.block_count), 1 << (self.format.bits - 1), np.uint8)
        zero_points = self._select_part(self.zero_points.numpy())
        if self.format.bits == 4:
            zero_points = np.stack([zero_points & 15, zero_points >> 4], -1).reshape(self.n, -1)
        return zero_points[:, : self.format.block_count]

    def read_column_sums(self) -> Array:
        """Sum each column of symmetric 4-bit weights, with the scales truncated to bfloat16."""
        block_size = self.format.block_size
        pairs = self.read_words().view(np.uint8).reshape(self.n, -1, block_size // 2)
        block_sums = ((pairs & 15) + (pairs >> 4)).sum(-1, dtype=np.int32) - 8 * block_size
        scales = self.read_scales().astype(np.float32).view(np.uint32) & _BFLOAT16_MASK
        column_sums: Array = (block_sums * scales.view(np.float32)).sum(-1, keepdims=True)
        return column_sums

    def read_bias(self) -> Array:
        if self.bias is None:
            return np.zeros((self.n, 1), np.float32)
        return self._select_part(self.bias.numpy())


def pack_weights(
    matrices: Sequence[WeightMatrix], gated: bool, nr: int
) -> list[ir.LazyTensor | None]:
    """Return the weights, scales, zero points, bias and column sums of `matrices`, joined along n.

    Each tensor is [panels, length, `nr`], or None if absent. If `gated`, `matrices` is
    (gate, up), and each fills one half of every panel. Scales that are exact in float16 are stored
    two per float, in [panels, length, `nr` / 2], because decoding is bound by memory bandwidth.
    """
    weight_format = matrices[0].format
    stride = nr // 2 if gated else nr  # columns of one matrix per panel
    n = matrices[0].n if gated else sum(matrix.n for matrix in matrices)
    panel_count = -(-n // stride)

    def pack_tensor(
        read_rows: Callable[[WeightMatrix], Array],
        length: int,
        dtype: ir.DataType,
        is_fp16: bool = False,
    ) -> ir.LazyTensor:
        shape = (panel_count, length, nr)

        def compute_panels() -> Array:
            panels = np.zeros(shape, np.float16 if is_fp16 else dtype.numpy())
            sources = [read_rows(matrix) for matrix in matrices]
            if not gated and len(sources) > 1:
                sources = [np.concatenate(sources)]
            for source_index, rows in enumerate(sources):
                offset = source_index * stride
                columns = panels[:, : rows.shape[1], offset : offset + stride].transpose(0, 2, 1)
                full_count, remainder = divmod(len(rows), stride)
                full_rows, last_rows = np.split(rows, [full_count * stride])
                columns[:full_count] = full_rows.reshape(full_count, stride, rows.shape[1])
                columns[full_count:, :remainder] = last_rows
            return panels.view(dtype.numpy())

        return make_lazy_tensor(compute_panels, dtype, (*shape[:2], nr // 2 if is_fp16 else nr))

    block_count = weight_format.block_count
    words = pack_tensor(WeightMatrix.read_words, weight_format.word_count, ir.DataType.UINT32)
    scales = zero_points = bias = column_sums = None
    if weight_format.is_quantized:
        is_fp16 = all(matrix.has_fp16_scales() for matrix in matrices)
        scales = pack_tensor(WeightMatrix.read_scales, block_count, ir.DataType.FLOAT, is_fp16)
    if any(matrix.zero_points is not None for matrix in matrices):
        zero_points = pack_tensor(WeightMatrix.read_zero_points, block_count, ir.DataType.UINT8)
    if any(matrix.bias is not None for matrix in matrices):
        bias = pack_tensor(WeightMatrix.read_bias, 1, ir.DataType.FLOAT)
    if weight_format.int8_activations == ActivationFormat.PER_ROW:
        column_sums = pack_tensor(WeightMatrix.read_column_sums, 1, ir.DataType.FLOAT)
    return [words, scales, zero_points, bias, column_sums]
