"""Round-to-nearest (RTN) quantization, which needs no calibration data."""

import onnx_ir as ir
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    DefaultWeightOnlyQuantizer,
)

from gpiqa_export.progress import track_stage
from gpiqa_export.quantizers.blocks import BlockFormat, QuantizedMatrix, replace_weights
from gpiqa_export.weights import BitWidths, find_weights
from gpiqa_ort.graph.ir_utils import Array


def apply_rtn(model: ir.Model, bit_widths: BitWidths) -> None:
    weights = find_weights(model.graph)
    replacements = (
        (weight, quantize_rtn(weight.read_matrix(), bit_widths.get_bits(weight)))
        for weight in track_stage("quantizing", weights, len(weights))
    )
    replace_weights(model, replacements)


def quantize_rtn(matrix: Array, bits: int) -> QuantizedMatrix:
    """Quantize `matrix`, which is float32 [n, k], in blocks along k."""
    n, k = matrix.shape
    block_format = BlockFormat(bits)
    config = DefaultWeightOnlyQuantConfig(
        block_size=block_format.block_size, is_symmetric=not block_format.has_zero_points, bits=bits
    )
    quantizer = DefaultWeightOnlyQuantizer(config)
    quantized_values, scales, zero_points = quantizer.qbits_block_quant(matrix.T.copy())
    zero_points = zero_points.reshape(n, -1) if block_format.has_zero_points else None
    return QuantizedMatrix(block_format, k, quantized_values, scales.reshape(n, -1), zero_points)
