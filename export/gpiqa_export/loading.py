"""Loads a checkpoint with transformers 4.57 as transformers 5 would, or raises an error."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from gpiqa_export.config_audit import (
    find_unused_keys,
    get_constructor_defaults,
    record_config_reads,
)
from gpiqa_export.rope import apply_local_scaling, set_rope_scaling, translate_rope_keys
from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.serialization import Json, read_json

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_OVERRIDDEN_KEYS = ("dtype", "torch_dtype", "return_dict", "torchscript", "attn_implementation")
# Causal masks and rotary frequencies, which old versions of transformers saved with the weights.
_LEGACY_BUFFER = re.compile(r".*\.((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq)")


def load_checkpoint(checkpoint: Path) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return _load_model(checkpoint)
    except (GpiqaError, MemoryError):
        raise
    except Exception as error:  # transformers propagates whatever its readers raise
        raise GpiqaError(
            f"{checkpoint} is not a causal language model that transformers loads without custom "
            f"code ({get_first_line(error)[:160]}); docs/models.md lists other exporters"
        ) from error


def _load_model(checkpoint: Path) -> Any:
    config_path = checkpoint / "config.json"
    settings = read_json(config_path)
    _reject_unsupported_formats(checkpoint, settings)
    sections: list[tuple[Json, Any]] = []
    config = _build_config(settings, _get_config_class(settings), config_path, sections)
    text_config = config.get_text_config(decoder=True)
    # transformers 5 reads this key from the top level of a multimodal config, 4.57 from inside.
    is_tied = settings.get("tie_word_embeddings", text_config.tie_word_embeddings)
    # If tied, 4.57 discards a saved head that differs from the embedding.
    config.tie_word_embeddings = text_config.tie_word_embeddings = False

    with record_config_reads() as reads, torch.no_grad():
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager" if _needs_eager_attention(text_config) else None,
            key_mapping=_get_key_mapping(config),
            output_loading_info=True,
            trust_remote_code=False,
            local_files_only=True,
        )
        missing_names = set(report["missing_keys"])
        if is_tied:
            missing_names -= _tie_embeddings(model, missing_names)
        _validate_weights(checkpoint, model, missing_names, report["unexpected_keys"])
        apply_local_scaling(model)
        model.eval()(torch.zeros((1, 2), dtype=torch.long), use_cache=False)

    for section, section_config in sections:
        if unused_keys := find_unused_keys(section, section_config, reads):
            raise GpiqaError(
                f"{config_path} sets {', '.join(map(repr, unused_keys))}, which the exporter's "
                f"{section_config.model_type} model does not implement; delete each key that does "
                "not affect the logits, or use another exporter (docs/models.md)"
            )
    return model


def _reject_unsupported_formats(checkpoint: Path, settings: Json) -> None:
    for key in _QUANTIZATION_KEYS:
        if settings.get(key):
            raise _make_quantization_error(checkpoint, f"config.json has {key}")
    if (checkpoint / "hf_quant_config.json").exists():  # NVIDIA ModelOpt
        raise _make_quantization_error(checkpoint, "it has hf_quant_config.json")


def _make_quantization_error(checkpoint: Path, evidence: str) -> GpiqaError:
    return GpiqaError(
        f"{checkpoint} is already quantized ({evidence}); export the unquantized checkpoint, "
        "with --precision to quantize it"
    )


def _get_config_class(settings: Json) -> Any:
    model_type = settings.get("model_type")
    if model_type == "mistral" and settings.get("layer_types"):  # as AutoConfig does
        model_type = "ministral"
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"unknown model_type {model_type!r}")
    return transformers.CONFIG_MAPPING[model_type]


def _build_config(
    settings: Json, config_class: Any, config_path: Path, sections: list[tuple[Json, Any]]
) -> Any:
    """Append (translated settings, config) to `sections` for this level and its `text_config`."""
    defaults = get_constructor_defaults(config_class)
    settings = {key: value for key, value in settings.items() if key not in _OVERRIDDEN_KEYS}
    for key, value in settings.items():
        # 4.57 checks no types, so the string "false" would enable an option.
        if isinstance(defaults.get(key), int | float) and isinstance(value, str | dict):
            raise GpiqaError(f"{config_path} has {key}={value!r}; set it to a number or a boolean")
    try:
        settings = translate_rope_keys(settings, config_class.model_type)
    except (ValueError, TypeError) as error:
        raise GpiqaError(
            f"{config_path} has rotary parameters that the exporter cannot apply ({error}); "
            "correct them, or use another exporter (docs/models.md)"
        ) from error

    arguments = dict(settings)
    if scaling := settings.get("rope_scaling"):
        arguments["rope_scaling"] = None  # Phi-3's constructor rejects the keys of transformers 5
    if (text_settings := settings.get("text_config")) and "text_config" in config_class.sub_configs:
        text_class = config_class.sub_configs["text_config"]
        if text_class is transformers.AutoConfig:
            text_class = _get_config_class(text_settings)
        arguments["text_config"] = _build_config(text_settings, text_class, config_path, sections)
    config = config_class(**arguments)
    if scaling:
        set_rope_scaling(config, scaling)
    sections.append((settings, config))
    return config


def _needs_eager_attention(config: Any) -> bool:
    """The SDPA path of 4.57 ignores Gemma's soft cap and GPT-2's scaling options."""
    return bool(
        getattr(config, "attn_logit_softcapping", None)
        or getattr(config, "scale_attn_by_inverse_layer_idx", False)
        or not getattr(config, "scale_attn_weights", True)
    )


def _get_key_mapping(config: Any) -> dict[str, str] | None:
    """Restore the `vision_model` prefix, which transformers 5 omits from Gemma 3's weight names."""
    if config.model_type != "gemma3":
        return None
    return {
        r"^vision_tower\.(?!vision_model\.)": "model.vision_tower.vision_model.",
        **transformers.Gemma3ForConditionalGeneration._checkpoint_conversion_mapping,
    }


def _tie_embeddings(model: Any, missing_names: set[str]) -> set[str]:
    """Tie the head and the embedding unless both were saved and differ, as transformers 5 does.

    Return the names of the weights that share the loaded tensor.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {parameter: name for name, parameter in model.named_parameters()}
    tied_names = {names[embedding.weight], names[head.weight]}
    if tied_names <= missing_names:
        return set()
    if names[embedding.weight] in missing_names:
        embedding.weight = head.weight
    elif names[head.weight] in missing_names or torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight
    else:
        return set()
    model.config.tie_word_embeddings = True
    model.config.get_text_config(decoder=True).tie_word_embeddings = True
    return tied_names


def _validate_weights(
    checkpoint: Path, model: Any, missing_names: set[str], unexpected_names: list[str]
) -> None:
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float32:  # transformers does not convert 8-bit types
            raise _make_quantization_error(checkpoint, f"{name} is {parameter.dtype}")
    if missing_names:  # transformers initializes them at random
        raise GpiqaError(f"{checkpoint} lacks the weight {min(missing_names)}; download it again")
    if unused_names := [name for name in unexpected_names if not _LEGACY_BUFFER.fullmatch(name)]:
        raise GpiqaError(
            f"{checkpoint} has the weight {min(unused_names)}, which the "
            f"{model.config.model_type} model in its config.json does not use; correct the "
            "config, or load the checkpoint with transformers and save it again to drop the weight"
        )
