"""The model settings that scoring needs, read from transformers or onnxruntime-genai configs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.serialization import Json, read_optional_json

CONTEXT_KEYS = (
    "context_length",
    "n_positions",
    "max_position_embeddings",
    "n_ctx",
    "max_seq_len",
    "seq_length",
)
DEFAULT_CONTEXT_LIMIT = 2048  # as in lm-eval
GENERATED_LOG_ID = "gpiqa"  # marks a genai_config.json that the exporter generated
_UNLIMITED_LENGTH = 10**9  # tokenizers without a limit state a larger `model_max_length`


@dataclass(frozen=True)
class ModelConfig:
    context_limit: int
    context_is_assumed: bool
    head_count: int | None
    head_size: int | None
    bos_id: int | None
    eos_ids: tuple[int, ...]
    overflow_reason: str | None = None
    """Why an input longer than `context_limit` is an error. If None, it is truncated."""

    def require_truncatable(self, token_count: int, description: object) -> None:
        """Raise if `token_count` exceeds a `context_limit` that is not the model's own limit."""
        if self.overflow_reason and token_count > self.context_limit:
            raise GpiqaError(
                f"{description} needs {token_count:,} tokens, but {self.overflow_reason}"
            )


@dataclass(frozen=True)
class _ConfigSection:
    """A JSON object in a config file, with type-checked access."""

    path: Path
    values: Json
    prefix: str = ""

    def get_value(self, key: str, value_type: Any) -> Any:
        try:
            # Not strict, so that 2048.0 is an integer.
            return msgspec.convert(self.values.get(key), value_type | None, strict=False)
        except msgspec.ValidationError as error:
            raise GpiqaError(
                f"{self.path} has an invalid {self.prefix}{key} ({error}); correct it"
            ) from error

    def get_section(self, key: str) -> "_ConfigSection":
        return _ConfigSection(self.path, self.get_value(key, dict) or {}, f"{self.prefix}{key}.")


def read_config(root: Path, rope_switch_length: int | None = None) -> ModelConfig:
    """`rope_switch_length` is the graph's LongRoPE threshold, which genai_config.json omits."""
    config = _read_section(root / "config.json")
    genai_path = root / "genai_config.json"
    genai = _read_section(genai_path).get_section("model")
    if is_genai_config_generated(genai_path):
        genai = _ConfigSection(genai_path, {})  # derived values must not shadow their source
    transformers_sections = [config.get_section("text_config"), config]
    sections = [genai, genai.get_section("decoder"), *transformers_sections]

    declared_limit = _find_integer(sections, *CONTEXT_KEYS) or _read_tokenizer_limit(root)
    context_limit, overflow_reason = declared_limit or DEFAULT_CONTEXT_LIMIT, None
    if not declared_limit:
        overflow_reason = (
            f"the config states no context limit and the default is {context_limit:,}; "
            "set max_position_embeddings in config.json"
        )
    graph_thresholds = [("longrope", rope_switch_length)] if rope_switch_length else []
    for rope_type, threshold in [*_iter_rope_thresholds(transformers_sections), *graph_thresholds]:
        if threshold <= context_limit:
            context_limit = threshold
            overflow_reason = (
                f"{rope_type} rotary scaling changes the frequencies past {threshold:,}, which "
                "gpiqa does not implement; shorten the input"
            )
    if context_limit == 1:
        raise GpiqaError(f"{root} declares a context limit of 1 token; fix its config")

    head_count = _find_integer(sections, "num_attention_heads", "n_head", "num_heads")
    hidden_size = _find_integer(sections, "hidden_size", "n_embd")
    default_head_size = hidden_size // head_count if hidden_size and head_count else None
    eos_ids: set[int] = set()
    for section in [*sections, _read_section(root / "generation_config.json")]:
        token_ids = section.get_value("eos_token_id", int | list[int | None])
        token_ids = token_ids if isinstance(token_ids, list) else [token_ids]
        eos_ids.update(token_id for token_id in token_ids if token_id is not None)
    return ModelConfig(
        context_limit=context_limit,
        context_is_assumed=not declared_limit,
        head_count=head_count,
        head_size=_find_integer(sections, "head_size", "head_dim") or default_head_size,
        bos_id=_find_integer(sections, "bos_token_id"),
        eos_ids=tuple(sorted(eos_ids)),
        overflow_reason=overflow_reason,
    )


def is_genai_config_generated(path: Path) -> bool:
    decoder = _read_section(path).get_section("model").get_section("decoder")
    return decoder.get_section("session_options").values.get("log_id") == GENERATED_LOG_ID


def _read_section(path: Path) -> _ConfigSection:
    return _ConfigSection(path, read_optional_json(path))


def _find_integer(sections: Sequence[_ConfigSection], *keys: str) -> int | None:
    """Return the first value of any of `keys`. A negative value means unset."""
    values = (section.get_value(key, int) for section in sections for key in keys)
    return next((value for value in values if value is not None and value >= 0), None)


def _read_tokenizer_limit(root: Path) -> int | None:
    length = _read_section(root / "tokenizer_config.json").get_value("model_max_length", float)
    return int(length) if length and 0 < length < _UNLIMITED_LENGTH else None


def _iter_rope_thresholds(sections: Sequence[_ConfigSection]) -> Iterator[tuple[str, int]]:
    """Yield (rope type, length) where the frequencies depend on the length of a longer input.

    A traced graph has only the frequencies for short inputs, and a KV cache is valid for one set.
    """
    for section in sections:
        for key in ("rope_scaling", "rope_parameters"):
            rope = section.get_section(key)
            layer_types = [name for name, value in rope.values.items() if isinstance(value, dict)]
            for parameters in [rope, *map(rope.get_section, layer_types)]:
                threshold = _find_integer([section], "max_position_embeddings")
                if parameters.values.get("long_factor"):
                    original_length = _find_integer(
                        [section, parameters], "original_max_position_embeddings"
                    )
                    if threshold := original_length or threshold:
                        yield "longrope", threshold
                elif threshold and _get_rope_type(parameters) == "dynamic":
                    yield "dynamic", threshold


def _get_rope_type(parameters: _ConfigSection) -> Any:
    return parameters.get_value("rope_type", str) or parameters.get_value("type", str)
