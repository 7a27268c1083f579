"""The model's tokenizer: tokenizer.json, with the settings of tokenizer_config.json applied.

A setting is applied where transformers 4.57 and 5 both apply it. Where they differ, tokenizer.json
takes precedence, except over an explicit `add_bos_token`. EOS is never appended (docs/scoring.md).
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, pre_tokenizers

from gpiqa_ort.common.digests import compute_bytes_digest, compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.model.config import ModelConfig
from gpiqa_ort.model.tokenizer_config import AddedToken, TokenizerConfig, read_tokenizer_config

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_ENCODE_BATCH_SIZE = 256  # bounds the memory of the library's Encoding objects
_BYTE_LEVEL_FAMILIES = {"GPT2", "GPTNeoX", "CodeGen", "Qwen2", "Cohere"}
_METASPACE = "\u2581"


class _TokenizerFile(msgspec.Struct):
    model: msgspec.Raw


class Tokenizer:
    prefix: list[int]
    """The token ids that precede every text: BOS, or none."""
    start_id: int | None
    """The token id that replaces an empty context."""
    digest: str
    """The digest of exactly the settings that determine token ids and decoded text."""

    def __init__(self, root: Path, config: ModelConfig, add_bos: bool | None = None) -> None:
        """`add_bos` overrides what the files in `root` declare."""
        settings = read_tokenizer_config(root)
        backend, model_digest = _load_backend(root / "tokenizer.json")
        self._backend = backend
        _apply_prefix_space(backend, settings)
        _add_declared_tokens(backend, settings)
        # A class default missing from the vocabulary gets a new id, which has no trained embedding.
        untrained_names = {
            name
            for name in settings.default_token_names
            if backend.token_to_id(settings.named_tokens[name]) is None
        }
        _add_special_tokens(backend, settings)
        backend.encode_special_tokens = settings.split_special_tokens

        token_ids = {
            name: backend.token_to_id(text)
            for name, text in settings.named_tokens.items()
            if name not in untrained_names
        }
        bos_id, eos_id = token_ids.get("bos_token"), token_ids.get("eos_token")
        self.stop_ids = frozenset(config.eos_ids if eos_id is None else (*config.eos_ids, eos_id))

        prefix = _get_post_processor_prefix(backend)
        candidates = (*prefix[:1], bos_id, eos_id, config.bos_id, *config.eos_ids)
        start_id = next((token_id for token_id in candidates if token_id is not None), None)
        adds_bos = settings.add_bos_token if add_bos is None else add_bos
        if add_bos and bos_id is None:
            bos_id = config.bos_id
        if adds_bos and not prefix and bos_id is not None:
            prefix, start_id = [bos_id], bos_id
        if add_bos and not prefix:
            raise GpiqaError(f"{root} declares no BOS token; remove --add-bos")
        self.prefix, self.start_id = [] if adds_bos is False else prefix, start_id

        stages = (backend.normalizer, backend.pre_tokenizer, backend.decoder)
        self.digest = compute_json_digest(
            [
                model_digest,
                [_get_state(stage) for stage in stages],
                _get_added_token_states(backend),
                settings.split_special_tokens,
                self.prefix,
                self.start_id,
            ]
        )

    def encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Yield the token ids of each text, which start with `prefix` exactly once."""
        pending_texts, prefix = iter(texts), self.prefix
        while batch := list(itertools.islice(pending_texts, _ENCODE_BATCH_SIZE)):
            for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False):
                ids = encoding.ids
                yield ids if ids[: len(prefix)] == prefix else prefix + ids

    def require_start_id(self) -> int:
        if self.start_id is None:
            raise GpiqaError("an empty prompt needs a BOS or EOS token, and the model has neither")
        return self.start_id

    @staticmethod
    def require_in_vocabulary(ids: NDArray[np.int32], vocabulary_size: int, label: object) -> None:
        """Raise unless `ids` is non-empty and below `vocabulary_size`. `label` names the input."""
        if not len(ids) or ids.max() >= vocabulary_size:
            raise GpiqaError(
                f"{label}: the tokenizer gives no tokens, or some outside the model's "
                f"{vocabulary_size:,}; check that tokenizer.json is the model's own"
            )

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skip_special))


def _load_backend(path: Path) -> tuple[tokenizers.Tokenizer, str]:
    """Return the tokenizer and the digest of its vocabulary and merges."""
    try:
        content = path.read_bytes()
        # Hashing the minified JSON is several times faster than serializing the loaded model.
        model_json = msgspec.json.decode(content, type=_TokenizerFile).model
        model_digest = compute_bytes_digest(msgspec.json.format(model_json, indent=-1))
        backend = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # tokenizers raises no narrower type
        raise GpiqaError(f"{path} is not readable ({get_first_line(error)}); replace it") from error
    backend.no_truncation()
    backend.no_padding()
    return backend, model_digest


def _get_state(stage: Any) -> Json:
    """Return the JSON form of a normalizer, pre-tokenizer or decoder; empty for None."""
    return {} if stage is None else dict(json.loads(stage.__getstate__()))


def _get_added_token_states(backend: tokenizers.Tokenizer) -> dict[int, Json]:
    tokens = backend.get_added_tokens_decoder()
    return {token_id: token.__getstate__() for token_id, token in tokens.items()}


def _get_post_processor_prefix(backend: tokenizers.Tokenizer) -> list[int]:
    encoding = backend.encode("a", add_special_tokens=True)
    mask = encoding.special_tokens_mask
    return list(encoding.ids[: mask.index(0) if 0 in mask else 0])


def _to_backend_token(token: AddedToken) -> tokenizers.AddedToken:
    normalized = not token.special if token.normalized is None else token.normalized
    return tokenizers.AddedToken(**msgspec.structs.asdict(token) | {"normalized": normalized})


def _add_declared_tokens(backend: tokenizers.Tokenizer, settings: TokenizerConfig) -> None:
    """Add the tokens that are declared with an id, and verify that each gets that id."""
    states = _get_added_token_states(backend)
    special_texts = {token.content for token in settings.special_tokens}
    # Unlike tokenizer_config.json, added_tokens.json doesn't override an entry of tokenizer.json.
    overrides = settings.added_tokens_path.name == "tokenizer_config.json"
    new_tokens = {}
    for token_id, declared in sorted(settings.added_tokens.items()):
        token = _to_backend_token(declared)
        if token_id not in states or (overrides and states[token_id] != token.__getstate__()):
            token.special = declared.special or declared.content in special_texts
            new_tokens[token_id] = token
    if new_tokens:
        backend.add_tokens(list(new_tokens.values()))
    for token_id, token in new_tokens.items():
        if token.content and (actual_id := backend.token_to_id(token.content)) != token_id:
            raise GpiqaError(
                f"{settings.added_tokens_path} gives {token.content!r} the id {token_id}, but with "
                f"tokenizer.json its id is {actual_id}; make the two files agree"
            )


def _add_special_tokens(backend: tokenizers.Tokenizer, settings: TokenizerConfig) -> None:
    """Add the tokens that are declared without an id. An existing entry keeps its flags."""
    added_texts = {token.content for token in backend.get_added_tokens_decoder().values()}
    new_tokens: dict[str, tokenizers.AddedToken] = {}
    for token in settings.special_tokens:
        if token.content not in added_texts:
            new_tokens.setdefault(token.content, _to_backend_token(token))
    if new_tokens:
        backend.add_tokens(list(new_tokens.values()))


def _apply_prefix_space(backend: tokenizers.Tokenizer, settings: TokenizerConfig) -> None:
    pre_tokenizer = backend.pre_tokenizer
    if isinstance(pre_tokenizer, pre_tokenizers.ByteLevel):
        if settings.family in _BYTE_LEVEL_FAMILIES:
            pre_tokenizer.add_prefix_space = bool(settings.add_prefix_space)
    elif isinstance(pre_tokenizer, pre_tokenizers.Sequence):
        if settings.family == "Cohere" and settings.add_prefix_space:
            for step in pre_tokenizer:
                if isinstance(step, pre_tokenizers.ByteLevel):
                    step.add_prefix_space = True
    elif settings.family == "Llama" and settings.add_prefix_space is not None:
        _apply_prepend_scheme(backend, settings.add_prefix_space, settings.legacy)


def _apply_prepend_scheme(
    backend: tokenizers.Tokenizer, add_prefix_space: bool, legacy: bool | None
) -> None:
    """Rebuild a SentencePiece pipeline whose prefix space contradicts the arguments."""
    normalizer, pre_tokenizer = _get_state(backend.normalizer), _get_state(backend.pre_tokenizer)
    normalizer_types = [step.get("type") for step in normalizer.get("normalizers", [normalizer])]
    if pre_tokenizer.get("type") == "Metaspace":
        current_scheme = pre_tokenizer["prepend_scheme"]
    elif not pre_tokenizer and normalizer_types in (["Prepend", "Replace"], ["Replace"]):
        current_scheme = "always" if "Prepend" in normalizer_types else "never"
    else:
        return
    if not add_prefix_space:
        scheme = "never"
    elif legacy is None and current_scheme != "never":
        return  # the two versions have different defaults for `legacy`
    else:
        scheme = "always" if legacy else "first"
    if scheme == current_scheme:
        return
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_METASPACE, scheme, split=False)
    steps = [decoders.Replace(_METASPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip_steps = [decoders.Strip(" ", left=1)] if add_prefix_space else []
    backend.decoder = decoders.Sequence(steps + strip_steps)
