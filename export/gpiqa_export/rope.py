"""Rotary embedding parameters: resolved by the rules of transformers 5, applied to 4.57.

transformers 5 stores them in `rope_parameters`, which 4.57 ignores.
"""

import copy
import math
from typing import Any

from gpiqa_ort.common.serialization import Json

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# The parameters that each rope type reads, in addition to `_COMMON_PARAMETERS`.
_SCALING_PARAMETERS = {
    "default": set(),
    "linear": set(),
    "dynamic": set(),
    "yarn": {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "longrope": {"attention_factor", "short_factor", "long_factor"},
}
_COMMON_PARAMETERS = {"rope_type", "factor", _ORIGINAL_LENGTH}
_UNSCALED_PARAMETERS = ("rope_theta", "partial_rotary_factor")
_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_LOCAL_SCALING = "rope_local_scaling"  # for Gemma 3's sliding layers; 4.57 has no such key


def translate_rope_keys(settings: Json, model_type: str) -> Json:
    """Return `settings` with 4.57's keys in place of `rope_parameters`.

    Raise ValueError for a parameter that has no equivalent.
    """
    settings = dict(settings)
    parameters = dict(settings.pop("rope_parameters", None) or {})
    legacy_scaling = settings.get("rope_scaling") or {}
    if model_type == "gemma3_text":
        local_parameters = dict(parameters.pop("sliding_attention", None) or {})
        if "rope_theta" in local_parameters:
            settings["rope_local_base_freq"] = local_parameters.pop("rope_theta")
        settings[_LOCAL_SCALING] = _parse_scaling(local_parameters, model_type)
        global_parameters = parameters.pop("full_attention", None) or {}
        if parameters:
            raise ValueError(f"rope_parameters.{min(parameters)} is not a layer type")
        parameters = global_parameters | legacy_scaling
        legacy_scaling = {}
    candidates = [
        _resolve_keys(settings, source, model_type)
        for source in (parameters, legacy_scaling)
        if source
    ] or [settings]
    if candidates[0] != candidates[-1]:
        # transformers 5 would discard `rope_parameters`, and with it the trained `rope_theta`.
        raise ValueError("rope_scaling and rope_parameters disagree; keep only one")
    return candidates[0]


def _resolve_keys(settings: Json, parameters: Json, model_type: str) -> Json:
    settings, parameters = dict(settings), dict(parameters)
    for name in _UNSCALED_PARAMETERS:
        if (value := parameters.pop(name, None)) is not None:
            settings[_NEOX_KEYS[name] if model_type == "gpt_neox" else name] = value
    return settings | {"rope_scaling": _parse_scaling(parameters, model_type)}


def _parse_scaling(parameters: Json, model_type: str) -> Json | None:
    scaling = {name: value for name, value in parameters.items() if value is not None}
    scaling.pop("finetuned", None)  # metadata in the YaRN authors' checkpoints
    rope_type = scaling.setdefault("rope_type", scaling.pop("type", "default"))
    if model_type == "phi3" and rope_type in {"su", "yarn"}:
        rope_type = scaling["rope_type"] = "longrope"
    if rope_type not in _SCALING_PARAMETERS:
        raise ValueError(f"rope_type {rope_type!r} is not one of {', '.join(_SCALING_PARAMETERS)}")
    if unknown := scaling.keys() - _COMMON_PARAMETERS - _SCALING_PARAMETERS[rope_type]:
        raise ValueError(f"rope_type {rope_type!r} has no parameter {min(unknown)!r}")
    return None if rope_type == "default" else scaling


def set_rope_scaling(config: Any, scaling: Json) -> None:
    """Set `config.rope_scaling`, with each default that differs in 4.57 made explicit."""
    scaling = dict(scaling)
    if scaling["rope_type"] in {"yarn", "llama3", "longrope"}:
        original_length: Any = (
            getattr(config, _ORIGINAL_LENGTH, None)
            or scaling.get(_ORIGINAL_LENGTH)
            or config.max_position_embeddings
        )
        scaling[_ORIGINAL_LENGTH] = original_length
        scaling.setdefault("factor", config.max_position_embeddings / original_length)
        if scaling["rope_type"] == "longrope":
            # 4.57 reads the length only from the top level, and then ignores `factor`.
            setattr(config, _ORIGINAL_LENGTH, original_length)
            variance = 1 + math.log(max(scaling["factor"], 1), original_length)
            scaling.setdefault("attention_factor", math.sqrt(variance))
    config.rope_scaling = scaling


def apply_local_scaling(model: Any) -> None:
    """Rebuild the rotary embedding of Gemma 3's sliding layers, which 4.57 never scales."""
    for module in list(model.modules()):
        embedding = getattr(module, "rotary_emb_local", None)
        if embedding is not None and (scaling := getattr(embedding.config, _LOCAL_SCALING)):
            config = copy.deepcopy(embedding.config)
            set_rope_scaling(config, scaling)
            module.rotary_emb_local = type(embedding)(config)
