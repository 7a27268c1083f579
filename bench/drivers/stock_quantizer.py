"""Quantizes an fp32 export's layers with one of ONNX Runtime's own methods, with an 8-bit head."""

import logging
import shutil
import sys
from pathlib import Path

import onnx
from gpiqa_export.quantizers.blocks import replace_weights
from gpiqa_export.quantizers.rtn import quantize_rtn
from gpiqa_export.weights import find_weights
from onnxruntime.quantization import matmul_nbits_quantizer as ort_quantizers

from gpiqa_ort.graph.fusion.canonicalization import fold_weight_views
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.graph.storage import load_graph, save_graph
from gpiqa_ort.model.config import read_config

logging.disable(logging.WARNING)
fp32_directory, method, output_directory = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
shutil.copytree(fp32_directory, output_directory, ignore=shutil.ignore_patterns("model.onnx*"))
model = load_graph(fp32_directory / "model.onnx")
fold_weight_views(RewriteState(model, read_config(fp32_directory)))
head = find_weights(model.graph)[-1]
replace_weights(model, [(head, quantize_rtn(head.read_matrix(), 8))])
save_graph(model, output_directory / "model.onnx")

config = {
    "rtn": lambda: ort_quantizers.DefaultWeightOnlyQuantConfig(32, True, 4),
    "hqq": lambda: ort_quantizers.HQQWeightOnlyQuantConfig(32),
    "k-quant": ort_quantizers.KQuantWeightOnlyQuantConfig,
}[method]()
quantizer = ort_quantizers.MatMulNBitsQuantizer(
    onnx.load(output_directory / "model.onnx"), block_size=32, accuracy_level=4, algo_config=config
)
quantizer.process()
(output_directory / "model.onnx.data").unlink()
onnx.save(quantizer.model.model, output_directory / "model.onnx")
