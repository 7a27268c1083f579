"""Saves a hybrid checkpoint with random weights, real layer widths and few layers.

Usage, with transformers 5: hybrid_checkpoint.py TOKENIZER_DIRECTORY OUTPUT_DIRECTORY
The name of OUTPUT_DIRECTORY is the model type.
"""

import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.genai_worker import build_model, save_multimodal_checkpoint

COMMON_SETTINGS = {"vocab_size": 49_152, "hidden_size": 1024, "max_position_embeddings": 8192}
COMMON_SETTINGS |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
LFM2_SETTINGS = {  # LFM2-350M's widths
    "intermediate_size": 4608,
    "block_auto_adjust_ff_dim": False,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 6,
    "layer_types": ["conv", "conv", "full_attention", "conv", "full_attention", "conv"],
}
QWEN3_5_SETTINGS = {  # Qwen3.5-0.8B's widths
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_hidden_layers": 4,
    "layer_types": [*["linear_attention"] * 3, "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}

tokenizer_directory, output_directory = map(Path, sys.argv[1:])
if output_directory.name == "lfm2":
    build_model("lfm2", COMMON_SETTINGS | LFM2_SETTINGS).save_pretrained(output_directory)
else:
    save_multimodal_checkpoint(output_directory, "qwen3_5", COMMON_SETTINGS | QWEN3_5_SETTINGS)
for path in tokenizer_directory.glob("*token*.json"):
    shutil.copyfile(path, output_directory / path.name)
