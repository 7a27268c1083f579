"""The settings that transformers stores beside tokenizer.json, resolved and type-checked."""

from pathlib import Path
from typing import Any

import msgspec

from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.serialization import Schema, read_optional_json


class AddedToken(msgspec.Struct, frozen=True):
    """The arguments of `tokenizers.AddedToken`."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # None means `not special`
    special: bool = False


_Token = str | AddedToken


class _NamedTokens(msgspec.Struct):
    """In the order in which transformers assigns ids to tokens that the vocabulary lacks."""

    bos_token: _Token | None = None
    eos_token: _Token | None = None
    unk_token: _Token | None = None
    sep_token: _Token | None = None
    pad_token: _Token | None = None
    cls_token: _Token | None = None
    mask_token: _Token | None = None


class _SpecialTokens(_NamedTokens):
    additional_special_tokens: list[_Token] | None = None
    extra_special_tokens: list[_Token] | dict[str, _Token] | None = None


class _ModelIdentity(msgspec.Struct):
    tokenizer_class: str | None = None
    model_type: str | None = None


class _ConfigFile(_SpecialTokens):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, AddedToken] | None = None
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool | None = None


# A family is a tokenizer class of transformers, without the suffix Tokenizer or TokenizerFast.
_GENERIC_FAMILY = "PreTrained"
_MODEL_TYPES_BY_FAMILY = {
    "GPT2": ("gpt2", "gptj", "gpt_neo", "gpt_bigcode", "opt", "starcoder2"),
    "GPTNeoX": ("gpt_neox", "olmo", "olmoe", "mpt"),
    "Qwen2": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    "Llama": ("llama", "mistral", "mixtral", "phi3"),
    "Gemma": ("gemma", "gemma2", "gemma3", "gemma3_text"),
    "Cohere": ("cohere", "cohere2"),
}
_END_OF_TEXT = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_DEFAULT_TOKENS = {
    "GPT2": _END_OF_TEXT,
    "GPTNeoX": _END_OF_TEXT,
    "CodeGen": _END_OF_TEXT,
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Llama": _LLAMA_TOKENS,
    "CodeLlama": _LLAMA_TOKENS,
    "Gemma": {
        "bos_token": "<bos>",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "pad_token": "<pad>",
    },
}
_FAMILIES_IGNORING_ADD_BOS = {_GENERIC_FAMILY, "GPT2", "CodeGen", "Qwen2", "Bloom"}


class TokenizerConfig(msgspec.Struct, frozen=True):
    family: str
    named_tokens: dict[str, str]  # the text of `bos_token`, `eos_token` and the like
    default_token_names: set[str]  # keys of `named_tokens` that come from the class, not a file
    special_tokens: list[AddedToken]  # declared without an id
    added_tokens: dict[int, AddedToken]
    added_tokens_path: Path  # the file that declares `added_tokens`
    add_bos_token: bool | None  # None leaves it to the post-processor in tokenizer.json
    add_prefix_space: bool | None
    legacy: bool | None
    split_special_tokens: bool


def validate_json(value: object, schema: type[Schema], path: Path) -> Schema:
    """Convert `value`, the content of `path`, to `schema`."""
    try:
        return msgspec.convert(value, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise GpiqaError(
            f"{path} has an invalid value ({get_first_line(error)}); fix it"
        ) from error


def read_tokenizer_config(root: Path) -> TokenizerConfig:
    path = root / "tokenizer_config.json"
    values = read_optional_json(path)
    config = validate_json(values, _ConfigFile, path)
    # Both versions of transformers read the two older files only without added_tokens_decoder.
    if config.added_tokens_decoder is None:
        map_path = root / "special_tokens_map.json"
        map_values = read_optional_json(map_path)
        token_map = validate_json(map_values, _SpecialTokens, map_path)
        overrides = {
            name: getattr(token_map, name)
            for name in _SpecialTokens.__struct_fields__
            if name in map_values
        }
        overrides["additional_special_tokens"] = [
            *(config.additional_special_tokens or ()),
            *(token_map.additional_special_tokens or ()),
        ]
        config, values = msgspec.structs.replace(config, **overrides), values | map_values

    family = _get_family(root, config.tokenizer_class)
    default_tokens = {
        name: text for name, text in _DEFAULT_TOKENS.get(family, {}).items() if name not in values
    }
    named_tokens = {
        name: default_tokens.get(name) or getattr(config, name)
        for name in _NamedTokens.__struct_fields__
    }
    extra_tokens = config.extra_special_tokens or []
    tokens = [*named_tokens.values(), *(config.additional_special_tokens or ())]
    tokens += extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens
    special_tokens = [_to_special_token(token) for token in tokens if token]
    named_tokens |= extra_tokens if isinstance(extra_tokens, dict) else {}

    added_tokens = config.added_tokens_decoder
    if added_tokens is None:
        path = root / "added_tokens.json"
        special_texts = {token.content for token in special_tokens}
        added_tokens = {
            token_id: AddedToken(text, special=text in special_texts)
            for text, token_id in validate_json(
                read_optional_json(path), dict[str, int], path
            ).items()
        }
    add_bos_token = None if family in _FAMILIES_IGNORING_ADD_BOS else config.add_bos_token
    return TokenizerConfig(
        family=family,
        named_tokens=_get_custom_tokens(values)
        | {name: _to_special_token(token).content for name, token in named_tokens.items() if token},
        default_token_names=set(default_tokens),
        special_tokens=special_tokens,
        added_tokens=added_tokens,
        added_tokens_path=path,
        # Both versions discard the post-processor of a GPT-NeoX tokenizer.
        add_bos_token=bool(add_bos_token) if family == "GPTNeoX" else add_bos_token,
        add_prefix_space=config.add_prefix_space,
        legacy=config.legacy,
        split_special_tokens=bool(config.split_special_tokens),
    )


def _get_family(root: Path, tokenizer_class: str | None) -> str:
    if not tokenizer_class:
        path = root / "config.json"
        identity = validate_json(read_optional_json(path), _ModelIdentity, path)
        tokenizer_class = identity.tokenizer_class
        for family, model_types in _MODEL_TYPES_BY_FAMILY.items():
            if not tokenizer_class and identity.model_type in model_types:
                return family
    if not tokenizer_class or tokenizer_class == "TokenizersBackend":
        return _GENERIC_FAMILY
    return tokenizer_class.removesuffix("Fast").removesuffix("Tokenizer")


def _get_custom_tokens(values: dict[str, Any]) -> dict[str, str]:
    """Return the text of every `*_token` key; a chat template may read any of them."""
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in values.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}


def _to_special_token(token: _Token) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=True)
    return msgspec.structs.replace(token, special=True)
