"""Finds the config keys that transformers 4.57 stores and never uses.

Such a key may be one that a later version or the checkpoint's own code computes with, so it is
an error unless it is known to be inert.
"""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import transformers

from gpiqa_ort.common.serialization import Json
from gpiqa_ort.model.config import CONTEXT_KEYS

ConfigReads = set[tuple[type, str]]  # (config class, attribute name)

_INERT_PATTERNS = (
    # Provenance and settings for other tools.
    r"_.*|.*_version|unsloth_.*|transformers\.js_config|auto_map|custom_pipelines|is_llama_config",
    r"model_name|model_max_length|max_sequence_length|initial_context_length|organization",
    # Tokenizer and generation.
    r".*_token(_id|_ids|_index)?|tokenizer_.*|padding_side|n_special|predict_special_tokens",
    r"output_.*",
    # Training, and heads other than the language model's.
    r".*dropout.*|.*_pdrop|.*layerdrop|init_.*|initializer_.*|.*_loss(_.*)?|loss_type",
    r"gradient_checkpointing.*|pretraining_tp|summary_.*|classifier_.*",
    r"num_mtp_layers|num_nextn_predict_layers",
    # Kernel selection, which affects only rounding.
    r".*_implementation|(use_)?flash_att.*|.*_fusion|.*_in_fp32|skip_bias_add.*|ep_size|bf16|fp16",
    # These determine only which weights exist and their shapes, which loading checks.
    r"(attention|mlp|lm_head|qkv)_bias|intermediate_size|num_key_value_heads",
    # BLOOM's training code reserved ALiBi positions with it.
    r"offset_alibi",
    # Used only while the config is built, to derive `layer_types` and `rope_scaling`.
    r"sliding_window_pattern|max_window_layers|original_max_position_embeddings",
)
_INERT_KEY = re.compile("|".join(_INERT_PATTERNS))
# The value at which each key describes what 4.57 computes.
_INERT_VALUES = {
    "rope_interleaved": False,
    "use_mrope": False,
    "use_sliding_window": False,
    "use_bidirectional_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "is_causal": True,
    "rotary": True,
    "scale_attn_weights": True,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "rotary_scaling_factor": 1,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7,
}
# Keys that are inert if they equal the attribute that 4.57 reads in their place.
_ALIASES = {
    "hidden_act": "hidden_activation",
    "hidden_activation": "hidden_act",
    "sliding_window_size": "sliding_window",
    "experts_per_token": "num_experts_per_tok",
}


@contextlib.contextmanager
def record_config_reads() -> Iterator[ConfigReads]:
    """Record by class, not by instance, because models copy their configs."""
    reads: ConfigReads = set()
    get_attribute = transformers.PretrainedConfig.__getattribute__

    def record_read(config: Any, name: str) -> Any:
        reads.add((type(config), name))
        return get_attribute(config, name)

    with mock.patch.object(transformers.PretrainedConfig, "__getattribute__", record_read):
        yield reads


def get_constructor_defaults(config_class: type) -> Json:
    return {
        name: parameter.default
        for base in reversed(config_class.__mro__)
        if issubclass(base, transformers.PretrainedConfig)
        for name, parameter in inspect.signature(base).parameters.items()
    }


def find_unused_keys(settings: Json, config: Any, reads: ConfigReads) -> list[str]:
    """Return the keys of `settings` that are neither inert nor used by `config` or its model."""
    known_keys = {
        *get_constructor_defaults(type(config)),
        *vars(transformers.GenerationConfig()),
        *CONTEXT_KEYS,
        "model_type",
    }
    return sorted(
        key
        for key, value in settings.items()
        if key in vars(config)  # otherwise the constructor consumed or renamed it
        and key not in known_keys
        and (type(config), key) not in reads
        and not _is_inert(key, value, config)
    )


def _is_inert(key: str, value: Any, config: Any) -> bool:
    if value is None or _INERT_KEY.fullmatch(key):
        return True
    if key in _ALIASES:
        return bool(value == getattr(config, _ALIASES[key], None))
    if key == "layer_types":
        return isinstance(value, list) and all(layer == "full_attention" for layer in value)
    if key == "sliding_window":
        context_length = getattr(config, "max_position_embeddings", float("inf"))
        return isinstance(value, int) and value >= context_length
    if key == "head_dim":
        return bool(value == config.hidden_size // config.num_attention_heads)
    return bool(value == _INERT_VALUES.get(key))
