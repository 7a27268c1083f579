"""Writes the text on which gpiqa calibrates an fp32 export, for llama.cpp's imatrix."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from gpiqa_export.calibration_text import build_sequences
from gpiqa_export.quantizers.calibrated import EFFORTS

from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.model.directory import open_graph

fp32_directory, output_path = map(Path, sys.argv[1:])
# Sampling writes the packed graphs into the model's directory.
with tempfile.TemporaryDirectory(dir=fp32_directory.parent) as directory:
    shutil.copytree(fp32_directory, directory, copy_function=os.link, dirs_exist_ok=True)
    model = open_graph(Path(directory, "model.onnx"))
    vocabulary_size = read_json(model.root / "config.json")["vocab_size"]
    sequences, _ = build_sequences(model, vocabulary_size, (), EFFORTS["normal"].token_count)
    texts = map(model.load_tokenizer().decode, sequences.tolist())
    output_path.write_text("".join(texts), "utf-8")
