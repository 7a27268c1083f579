"""The transform, bit widths and validation tolerance of each precision and rounding."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from gpiqa_export.quantizers.float16 import convert_to_float16
from gpiqa_export.quantizers.rtn import apply_rtn
from gpiqa_export.weights import BitWidths, deduplicate_tied_embedding

# Modifies the fused fp32 model in place.
Transform = Callable[[ir.Model, BitWidths], None]


@dataclass(frozen=True)
class Recipe:
    transform: Transform | None  # None if `CalibratedQuantizer` writes the graph
    bit_widths: BitWidths
    # Maximum logit error, relative to the logits' standard deviation. A wrong graph gives about 1.
    tolerance: float


def _apply_fp32(model: ir.Model, _bit_widths: BitWidths) -> None:
    deduplicate_tied_embedding(model)


def _apply_fp16(model: ir.Model, _bit_widths: BitWidths) -> None:
    convert_to_float16(model)
    deduplicate_tied_embedding(model)


# Keyed by the export record's (precision, rounding).
RECIPES = {
    ("fp32", "nearest"): Recipe(_apply_fp32, BitWidths(layers=32, embedding=32, head=32), 2e-3),
    ("fp16", "nearest"): Recipe(_apply_fp16, BitWidths(layers=16, embedding=16, head=16), 0.1),
    ("int8", "nearest"): Recipe(apply_rtn, BitWidths(layers=8, embedding=8, head=8), 0.25),
    ("int4", "nearest"): Recipe(apply_rtn, BitWidths(layers=4, embedding=4, head=4), 0.8),
    # These widths set the size and the time within which each matrix's own width is chosen.
    ("int4", "calibrated"): Recipe(None, BitWidths(layers=4, embedding=8, head=8), 0.8),
}
FP32_RECIPE = RECIPES["fp32", "nearest"]
