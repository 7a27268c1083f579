"""Copies a Hub checkpoint.

An output directory named random-* gets its tokenizer, and random weights of Qwen3-0.6B's shape.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers

from gpiqa_ort.model.sources import open_repository

checkpoint = open_repository(sys.argv[1]).open_checkpoint().directory
output_directory = Path(sys.argv[2])
shutil.copytree(checkpoint, output_directory)
if output_directory.name.startswith("random-"):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=151_936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        eos_token_id=2,
    )
    transformers.Qwen3ForCausalLM(config).save_pretrained(output_directory)
