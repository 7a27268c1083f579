"""Checkpoint loading: unsupported settings and weights raise errors; inert ones are ignored."""

import json
import shutil

import pytest
import safetensors.torch
import tokenizers
import torch
from gpiqa_export.loading import load_checkpoint

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.config import read_config
from gpiqa_ort.model.tokenizer import Tokenizer
from tests.support import oracle
from tests.support.environment import edit_json
from tests.support.model_factory import export_in_process

TOKEN_IDS = torch.arange(2, 22)[None]


@pytest.fixture
def copy_checkpoint(model_factory, tmp_path):
    def copy_with_settings(name="llama", **settings):
        checkpoint = shutil.copytree(model_factory.get_checkpoint(name), tmp_path / "checkpoint")
        edit_json(checkpoint / "config.json", **settings)
        return checkpoint

    return copy_with_settings


def update_weights(checkpoint, changes):
    weights = safetensors.torch.load_file(checkpoint / "model.safetensors") | changes
    weights = {name: tensor for name, tensor in weights.items() if tensor is not None}
    safetensors.torch.save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})


def get_error_message(checkpoint):
    with pytest.raises(GpiqaError) as error:
        load_checkpoint(checkpoint)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("llama", {"residual_gain": 0.5}, "sets 'residual_gain'"),
        ("llama", {"rope_interleaved": True}, "sets 'rope_interleaved'"),
        ("llama", {"is_causal": False}, "sets 'is_causal'"),
        ("llama", {"sliding_window": 8}, "sets 'sliding_window'"),
        ("llama", {"layer_types": ["sliding_attention", "full_attention"]}, "sets 'layer_types'"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "sets 'per_layer_config'"),
        ("gemma2", {"use_bidirectional_attention": True}, "sets 'use_bidirectional_attention'"),
        ("gemma2", {"hidden_act": "relu"}, "sets 'hidden_act'"),
        ("gpt2", {"rope_parameters": {"rope_theta": 700.0}}, "sets 'rope_theta'"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "'proportional'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 9.0}}, "'alpha'"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "'full_attention'"),
        ("gemma3", {"rope_parameters": {"rope_theta": 700.0}}, "rope_theta is not a layer type"),
        (
            "llama",
            {"rope_parameters": {"rope_theta": 7}, "rope_scaling": {"type": "yarn", "factor": 2}},
            "rope_scaling and rope_parameters disagree",
        ),
        ("neox", {"use_parallel_residual": "false"}, "use_parallel_residual='false'"),
        ("llama", {"rms_norm_eps": [1]}, "is not a causal language model"),
        ("llama", {"num_hidden_layers": 1}, "has the weight model.layers.1."),
        ("llama", {"tie_word_embeddings": False}, "lacks the weight lm_head.weight"),
        *(
            ("llama", {"quantization_config": {"quant_method": method}}, "is already quantized")
            for method in ("modelopt", "fp8", "gptq", "bitsandbytes")
        ),
    ],
)
def test_unsupported_setting_raises(copy_checkpoint, name, settings, expected):
    assert expected in get_error_message(copy_checkpoint(name, **settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama",
            {
                "is_llama_config": True,
                "rope_interleaved": False,
                "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
                "unsloth_fixed": True,
                "unsloth_version": "2025.3.19",
                "sliding_window": None,
                "_name_or_path": "org/model",
                "_attn_implementation_autoset": True,
                "torch_dtype": "bfloat16",
                "use_cache": False,
            },
        ),
        ("qwen2", {"use_mrope": False, "sliding_window": 32768, "max_window_layers": 21}),
        (
            "gemma2",
            {
                "hidden_act": "gelu_pytorch_tanh",
                "sliding_window_size": 7,
                "cache_implementation": "hybrid",
            },
        ),
        ("gemma3", {"sliding_window_pattern": 2, "cache_implementation": "hybrid"}),
        (
            "phi3",
            {
                "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
                "attention_bias": False,
                "mlp_bias": False,
                "lm_head_bias": False,
                "full_attn_mod": 1,
                "interpolate_factor": 1,
            },
        ),
        (
            "gpt2",
            {
                "n_ctx": 512,
                "n_special": 0,
                "predict_special_tokens": True,
                "output_past": True,
                "_num_labels": 1,
                "summary_type": "last",
                "task_specific_params": {"text-generation": {"do_sample": True}},
            },
        ),
        (
            "bloom",
            {
                "n_embed": 64,
                "n_inner": None,
                "offset_alibi": 100,
                "attention_softmax_in_fp32": True,
                "bias_dropout_fusion": True,
                "masked_softmax_fusion": True,
                "skip_bias_add": True,
                "skip_bias_add_qkv": False,
                "unk_token_id": 0,
                "seq_length": 2048,
            },
        ),
    ],
)
def test_inert_keys_do_not_change_the_logits(model_factory, copy_checkpoint, name, settings):
    model = load_checkpoint(copy_checkpoint(name, **settings))
    expected = oracle.load_reference_model(model_factory.get_checkpoint(name))[0]
    torch.testing.assert_close(
        model(TOKEN_IDS).logits, expected(TOKEN_IDS).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "has the weight model.layers.0"),
        ({"score.weight": torch.ones(2, 64)}, "has the weight score.weight"),
        ({"model.embed_tokens.weight": None}, "lacks the weight"),
        (
            {"model.layers.0.self_attn.q_proj.weight": torch.ones(64, 64).to(torch.float8_e4m3fn)},
            "is already quantized (model.layers.0.self_attn.q_proj.weight is torch.float8_e4m3fn)",
        ),
    ],
)
def test_unused_missing_or_quantized_weight_raises(copy_checkpoint, changes, expected):
    checkpoint = copy_checkpoint()
    update_weights(checkpoint, changes)
    assert expected in get_error_message(checkpoint)


@pytest.mark.parametrize(
    ("name", "buffer"),
    [
        ("gpt2", "transformer.h.0.attn.bias"),
        ("neox", "gpt_neox.layers.0.attention.masked_bias"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_legacy_buffers_are_ignored(model_factory, copy_checkpoint, name, buffer):
    checkpoint = copy_checkpoint(name)
    update_weights(checkpoint, {buffer: torch.ones(8)})
    expected = load_checkpoint(model_factory.get_checkpoint(name))(TOKEN_IDS).logits
    assert torch.equal(load_checkpoint(checkpoint)(TOKEN_IDS).logits, expected)


def test_modelopt_config_file_raises(copy_checkpoint):
    checkpoint = copy_checkpoint()
    (checkpoint / "hf_quant_config.json").write_bytes(b"{}")
    assert "is already quantized" in get_error_message(checkpoint)


def remove_tokenizer(checkpoint):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        (checkpoint / name).unlink()


@pytest.mark.usefixtures("fast_exports")
def test_export_converts_vocab_and_merges(copy_checkpoint, tmp_path):
    checkpoint, output_directory = copy_checkpoint("gpt2"), tmp_path / "export"
    original = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    remove_tokenizer(checkpoint)
    original.model.save(str(checkpoint))
    edit_json(
        checkpoint / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", unk_token=None
    )
    checkpoint_files = set(checkpoint.iterdir())
    output_directory.mkdir()
    export_in_process(checkpoint, output_directory)

    text = "Boil the egg.</s> Завтра будет дождь."
    tokenizer = Tokenizer(output_directory, read_config(output_directory))
    assert list(tokenizer.encode([text])) == [original.encode(text).ids]
    assert json.loads((output_directory / "gpiqa_export.json").read_bytes())["precision"] == "fp32"
    assert set(checkpoint.iterdir()) == checkpoint_files
    assert all(path.is_file() for path in output_directory.iterdir())


def test_unconvertible_tokenizer_raises(copy_checkpoint, tmp_path):
    checkpoint, output_directory = copy_checkpoint(), tmp_path / "export"
    remove_tokenizer(checkpoint)
    (checkpoint / "tokenizer.model").write_bytes(b"not a SentencePiece model")
    output_directory.mkdir()
    with pytest.raises(GpiqaError, match=r"has no tokenizer\.json.*pip install sentencepiece"):
        export_in_process(checkpoint, output_directory)
