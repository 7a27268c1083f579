"""Checkpoints saved by transformers 5 and by 4.57, against log-probs from transformers 5."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from gpiqa_export.loading import load_checkpoint

from tests.support.environment import read_logprobs
from tests.support.model_factory import (
    ARCHITECTURES,
    BASE_SETTINGS,
    VOCABULARY,
    call_genai_worker,
    export_in_process,
    make_tokenizer,
)
from tests.support.oracle import assert_same_scores, encode_choices
from tests.support.save_checkpoints import build_model, compute_token_logprobs

pytestmark = pytest.mark.xdist_group("transformers 5")

ORIGINAL_LENGTH = "original_max_position_embeddings"
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
LINEAR = {"rope_type": "linear", "factor": 3.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH: 128}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    ORIGINAL_LENGTH: 64,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}


def make_longrope(pair_count):
    return {
        "type": "longrope",
        "short_factor": np.linspace(1, 2, pair_count).tolist(),
        "long_factor": np.linspace(2, 9, pair_count).tolist(),
    }


def make_rope(scaling, **parameters):
    return {"rope_parameters": scaling | {"rope_theta": 700.0} | parameters}


# In the keys of 4.57, which transformers 5 also accepts and saves in its own format.
MATRIX = {
    "llama": {"rope_theta": 700.0, "rope_scaling": LLAMA3} | TIED,
    "qwen2": {"rope_theta": 700.0, "rope_scaling": YARN} | QWEN_WINDOW | TIED,
    "qwen3": {"rope_theta": 700.0, "rope_scaling": DYNAMIC} | QWEN_WINDOW | TIED,
    "gemma2": {"rope_theta": 700.0, "rope_scaling": LINEAR} | UNTIED,
    "gemma3": {"rope_theta": 700.0, "rope_local_base_freq": 90.0, "rope_scaling": LINEAR} | TIED,
    "phi3": {
        "rope_theta": 700.0,
        "rope_scaling": make_longrope(6),
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": 2048,
        ORIGINAL_LENGTH: 512,
    }
    | TIED,
    "gpt2": UNTIED,
    "neox": {"rotary_emb_base": 700, "rotary_pct": 0.5, "rope_scaling": LINEAR} | TIED,
    "bloom": {"apply_residual_connection_post_layernorm": True} | UNTIED,
    "lfm2": {"rope_theta": 700.0} | TIED,
}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": LINEAR,
    "dynamic": DYNAMIC,
    "yarn": YARN,
    "yarn-tuned": YARN | {"beta_fast": 8, "beta_slow": 2, "mscale": 2, "mscale_all_dim": 0.5},
    "yarn-implicit-factor": YARN | {"factor": None, "truncate": False},
    "llama3": LLAMA3,
    "longrope": make_longrope(8) | {ORIGINAL_LENGTH: 32},
    "longrope-factor": make_longrope(8) | {ORIGINAL_LENGTH: 32, "factor": 3.0},
    "longrope-attention": make_longrope(8) | {ORIGINAL_LENGTH: 32, "attention_factor": 1.5},
}
SHORT_CONTEXT = {"max_position_embeddings": 48}
# (architecture or model type, settings), saved only by transformers 5.
VARIANTS = {
    **{f"llama-{name}": ("llama", make_rope(scaling)) for name, scaling in SCALINGS.items()},
    **{
        f"neox-{name}": ("neox", make_rope(SCALINGS[name], partial_rotary_factor=0.75))
        for name in ("default", "dynamic", "yarn", "llama3")
    },
    **{
        f"gemma3-local-{name}": (
            "gemma3",
            {
                "rope_parameters": {
                    "full_attention": YARN | {"rope_theta": 700.0},
                    "sliding_attention": SCALINGS[name] | {"rope_theta": 90.0},
                }
            },
        )
        for name in ("default", "linear", "llama3")
    },
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "gemma3-soft-caps": ("gemma3", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "llama-dynamic-past-threshold": ("llama", make_rope(DYNAMIC) | SHORT_CONTEXT),
    "llama-top-level-length": ("llama", make_rope(YARN) | {ORIGINAL_LENGTH: 16}),
    "phi3-default": ("phi3", make_rope({}, partial_rotary_factor=0.5)),
    "phi3-factor": ("phi3", make_rope(make_longrope(8), factor=3.0) | {ORIGINAL_LENGTH: 32}),
    # Optimum exports these too.
    **{
        model_type: (model_type, make_rope({}) | {"num_key_value_heads": 2, "head_dim": 16})
        for model_type in (
            *("mistral", "gemma", "phi", "olmo", "olmo2", "granite", "smollm3", "stablelm"),
            *("cohere", "glm", "helium", "nemotron", "arcee"),
        )
    },
    "opt": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 7}),
    "falcon": ("falcon", make_rope({})),
}
# Lengths on both sides of the thresholds of dynamic and longrope scaling.
RANDOM_SEQUENCES = [
    np.random.default_rng(0).integers(2, VOCABULARY, length).tolist() for length in (24, 80)
]


def get_model_arguments(name, changes):
    model_type, settings, _ = ARCHITECTURES.get(name, (name, {}, True))
    return model_type, copy.deepcopy(BASE_SETTINGS | settings | changes)


@pytest.fixture(scope="module")
def tokenizers():
    return {byte_level: make_tokenizer(byte_level) for byte_level in (False, True)}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, tokenizers):
    """The directory of all checkpoints. Each has its reference.npz."""
    root = tmp_path_factory.mktemp("checkpoints")
    jobs = []

    def add_job(name, model_type=None, settings=None, sequences=RANDOM_SEQUENCES):
        job = {"model_type": model_type, "settings": settings, "sequences": sequences}
        jobs.append(job | {"directory": root / name})

    for name, changes in MATRIX.items():
        tokenizer = tokenizers[ARCHITECTURES[name][2]]
        choices = [token_ids for item in encode_choices(tokenizer) for token_ids, _ in item]
        tokenizer.save_pretrained(root / f"{name}-5")
        add_job(f"{name}-5", *get_model_arguments(name, changes), RANDOM_SEQUENCES + choices)
        build_model(*get_model_arguments(name, changes)).save_pretrained(root / f"{name}-4.57")
        add_job(f"{name}-4.57")
    for name, (architecture, changes) in VARIANTS.items():
        add_job(name, *get_model_arguments(architecture, changes))

    vision_settings = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    multimodal_settings = {
        "text_config": get_model_arguments("gemma3", MATRIX["gemma3"])[1],
        "vision_config": vision_settings | {"num_attention_heads": 1, "image_size": 32},
        "mm_tokens_per_image": 4,
    }
    add_job("multimodal-tied", "gemma3", multimodal_settings)
    add_job("multimodal-untied", "gemma3", multimodal_settings | UNTIED)

    for name in ("different-head", "head-only"):
        build_model(*get_model_arguments("llama", TIED)).save_pretrained(root / name)
        weights = safetensors.torch.load_file(root / name / "model.safetensors")
        weights["lm_head.weight"] = 0.1 * torch.randn_like(weights["model.embed_tokens.weight"])
        if name == "head-only":
            del weights["model.embed_tokens.weight"]
        safetensors.torch.save_file(weights, root / name / "model.safetensors", {"format": "pt"})
        add_job(name)

    call_genai_worker("run_jobs", jobs)
    return root


def read_reference(checkpoint):
    with np.load(checkpoint / "reference.npz") as arrays:
        return list(arrays.values())


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}-{version}" for name in MATRIX for version in ("5", "4.57")),
        *VARIANTS,
        *("multimodal-tied", "multimodal-untied", "different-head", "head-only"),
    ],
)
def test_loaded_model_matches_transformers_5(checkpoints, name):
    model = load_checkpoint(checkpoints / name)
    reference = read_reference(checkpoints / name)
    for token_ids, expected in zip(RANDOM_SEQUENCES, reference[:2], strict=True):
        np.testing.assert_allclose(compute_token_logprobs(model, token_ids), expected, atol=1e-4)


def test_fixtures_have_the_keys_of_each_version(checkpoints):
    for version, expected in (("5", {"rope_parameters"}), ("4.57", {"rope_theta", "rope_scaling"})):
        settings = json.loads((checkpoints / f"llama-{version}/config.json").read_bytes())
        assert {key for key in settings if key.startswith("rope")} == expected


@pytest.mark.parametrize("name", [name for name in MATRIX if name != "lfm2"])  # not in Optimum
def test_export_matches_transformers_5(checkpoints, tokenizers, evaluate_model, tmp_path, name):
    checkpoint, output_directory = checkpoints / f"{name}-5", tmp_path / "export"
    output_directory.mkdir()
    export_in_process(checkpoint, output_directory)
    reference = iter(read_reference(checkpoint)[len(RANDOM_SEQUENCES) :])
    expected = [
        [next(reference)[start - 1 :].sum() for _, start in choices]
        for choices in encode_choices(tokenizers[ARCHITECTURES[name][2]])
    ]
    result = evaluate_model(output_directory)
    assert result["engine"] == ("plain" if name == "bloom" else "packed"), result["warnings"]
    assert_same_scores(read_logprobs(result), expected)
