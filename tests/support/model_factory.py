"""Tiny random-weight models for each supported architecture and exporter."""

import atexit
import functools
import json
import logging
import os
import shutil
import subprocess
import sys

import tokenizers
import transformers
from filelock import FileLock
from gpiqa_export.loading import load_checkpoint
from gpiqa_export.pipeline import export_variants
from optimum.exporters.onnx import onnx_export_from_model
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from gpiqa_ort.benchmark.prompts import format_user_message
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.common.files import atomic_directory
from tests.support.environment import ROOT, require_overlay
from tests.support.fast_exports import speed_up_exports
from tests.support.save_checkpoints import build_model

VOCABULARY = 640
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]\n{{ message.content }}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
BASE_SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "initializer_range": 0.15,
}
_GROUPED_QUERY = {"num_key_value_heads": 2}
_SLIDING_WINDOW = {
    "head_dim": 32,
    "sliding_window": 7,
    "query_pre_attn_scalar": 24,
    "layer_types": ["sliding_attention", "full_attention"],
}
LONGROPE_THRESHOLD = 384
_LONGROPE = {
    "original_max_position_embeddings": LONGROPE_THRESHOLD,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + index / 8 for index in range(8)],
        "long_factor": [2.0 + index for index in range(8)],
    },
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# name: (transformers model type, config settings, whether the tokenizer is byte-level)
ARCHITECTURES = {
    "llama": ("llama", _GROUPED_QUERY | {"tie_word_embeddings": True}, True),
    "qwen2": ("qwen2", _GROUPED_QUERY, True),
    "qwen3": ("qwen3", _GROUPED_QUERY | {"head_dim": 32}, True),
    "gemma2": (
        "gemma2",
        _GROUPED_QUERY
        | _SLIDING_WINDOW
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        False,
    ),
    "gemma3": ("gemma3_text", _SLIDING_WINDOW | {"num_key_value_heads": 1}, False),
    "phi3": ("phi3", _GROUPED_QUERY | {"sliding_window": 9}, False),
    # onnxruntime-genai's builder ignores Phi-3's sliding window.
    "phi3-unwindowed": ("phi3", _GROUPED_QUERY | {"original_max_position_embeddings": 512}, False),
    "phi3-longrope": ("phi3", _GROUPED_QUERY | _LONGROPE, False),
    "gpt2": ("gpt2", {}, True),
    "neox": ("gpt_neox", {"rotary_pct": 0.25}, True),
    "bloom": ("bloom", {}, True),
    "lfm2": (
        "lfm2",
        _GROUPED_QUERY
        | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        True,
    ),
    "qwen3.5": ("qwen3_5", _GROUPED_QUERY | _LINEAR_ATTENTION, True),
    "ragged": (
        "llama",
        {"hidden_size": 72, "num_attention_heads": 3, "intermediate_size": 100},
        True,
    ),
}


def make_tokenizer(byte_level):
    """The SentencePiece-style one adds BOS; the byte-level one adds nothing."""
    items = load_items("sample", Selection()).items
    texts, special_tokens = list(map(format_user_message, items)), ["<s>", "</s>"]
    if byte_level:
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {
            "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
            "special_tokens": special_tokens,
        }
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        options = {"limit_alphabet": 60, "special_tokens": special_tokens + byte_tokens}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options)
    tokenizer.train_from_iterator(texts, trainer)
    content = json.loads(tokenizer.to_str())
    content["added_tokens"] = content["added_tokens"][:2]  # byte tokens are ordinary tokens
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(content)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


class ModelFactory:
    """Builds each model once in `root`, which concurrent processes may share."""

    def __init__(self, root):
        self.root = root

    def get_checkpoint(self, name, seed=0, **overrides):
        model_type, settings, byte_level = ARCHITECTURES[name]

        def build(directory):
            config = BASE_SETTINGS | settings | overrides
            if model_type == "qwen3_5":  # only transformers 5 has it
                call_genai_worker("save_multimodal_checkpoint", directory, model_type, config)
            else:
                build_model(model_type, config, seed).save_pretrained(directory)
            make_tokenizer(byte_level).save_pretrained(directory)

        return self._get_or_build([name, seed, *overrides, *overrides.values()], build)

    def get_export(
        self, name, precision="fp32", rounding="nearest", activations="fp32", **overrides
    ):
        """Export with gpiqa_export, in this process to avoid importing torch again."""
        checkpoint = self.get_checkpoint(name, **overrides)
        record = {"precision": precision, "rounding": rounding}
        record |= {"activations": activations} if activations != "fp32" else {}

        def build(directory):
            with speed_up_exports(self.root):
                export_in_process(checkpoint, directory, **record)

        return self._get_or_build([checkpoint.name, *record.values()], build)

    def get_optimum_export(self, name, cache=True, **overrides):
        """Export with Optimum only, with KV cache inputs if `cache` is set."""
        checkpoint = self.get_checkpoint(name, **overrides)

        def build(directory):
            task = "text-generation-with-past" if cache else "text-generation"
            model = load_checkpoint(checkpoint)
            onnx_export_from_model(model, directory, task=task, do_validation=False)
            for path in (*checkpoint.glob("tokenizer*"), checkpoint / "chat_template.jinja"):
                shutil.copy(path, directory)

        return self._get_or_build([checkpoint.name, "optimum", cache], build)

    def get_genai_export(self, name, precision="fp32", *extra_options, provider="cpu"):
        """Export with onnxruntime-genai's builder, for the execution provider `provider`."""
        checkpoint = self.get_checkpoint(name)

        def build(directory):
            arguments = ["-i", checkpoint, "-o", directory, "-p", precision, "-e", provider]
            arguments += ["-c", f"{directory}.cache", "--extra_options", "hf_token=false"]
            call_genai_worker("run_builder", [*arguments, *extra_options])

        return self._get_or_build([name, "genai", precision, provider, *extra_options], build)

    def _get_or_build(self, key, build):
        """Return the directory for `key`. It exists only after `build` has succeeded."""
        directory = self.root / "-".join(map(str, key))
        with FileLock(f"{directory}.lock"):
            if not directory.exists():
                with atomic_directory(directory) as temporary_directory:
                    build(temporary_directory)
        return directory


@functools.cache
def _start_genai_worker():
    worker = subprocess.Popen(
        [sys.executable, "-m", "tests.support.genai_worker"],
        env=os.environ | {"PYTHONPATH": str(require_overlay("genai"))},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
    )
    atexit.register(worker.communicate)  # closes stdin, which ends the worker
    return worker


def call_genai_worker(function_name, *arguments):
    """Call a function of tests/support/genai_worker.py, in one subprocess for all calls."""
    worker = _start_genai_worker()
    print(json.dumps([function_name, *arguments], default=str), file=worker.stdin, flush=True)
    reply = json.loads(worker.stdout.readline() or '{"error": "the genai worker exited"}')
    assert "error" not in reply, reply["error"]
    return reply["result"]


def export_in_process(checkpoint, output_directory, precision="fp32", rounding="nearest", **fields):
    """Run the exporter, then re-enable the logging that it disables."""
    try:
        record = {"precision": precision, "rounding": rounding, **fields}
        export_variants(checkpoint, [(output_directory, record)])
    finally:
        logging.disable(logging.NOTSET)
