"""Compares an export's logits with those of its source: a torch model or an fp32 graph."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.machine import get_default_thread_count
from gpiqa_ort.model.config import ModelConfig
from gpiqa_ort.model.decoder import Decoder
from gpiqa_ort.model.directory import ModelDirectory, open_graph
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import create_session_options, open_model_session
from gpiqa_ort.model.tokenizer import Tokenizer

_VALIDATION_TEXT = (
    "The river rose overnight, and by morning the ferry had stopped running. "
    "Der Zug fuhr pünktlich ab. La bibliothèque ferme à six heures. "
    "El mercado abre los domingos. Завтра будет дождь. 明天会下雨。"
)
_MAX_TOKEN_COUNT = 96


@dataclass(frozen=True)
class Reference:
    token_ids: torch.Tensor  # [tokens]
    logits: torch.Tensor  # [tokens, vocabulary]


def compute_reference(
    model: Any, tokenizer: Tokenizer, config: ModelConfig, checkpoint: Path
) -> Reference:
    vocabulary_size = model.get_input_embeddings().num_embeddings
    token_ids = _encode_validation_text(tokenizer, config, vocabulary_size, checkpoint)
    with torch.no_grad():
        return Reference(token_ids, model(token_ids[None], use_cache=False).logits[0])


def compute_graph_reference(source: ModelDirectory) -> Reference:
    decoder = open_decoder(source)
    token_ids = _encode_validation_text(
        source.load_tokenizer(), source.config, decoder.vocabulary_size, source.tokenizer_directory
    )
    logits = compute_logits(decoder, token_ids)
    if not logits.isfinite().all():
        raise GpiqaError(f"{source.graph} gives NaN or infinite logits; export it again")
    return Reference(token_ids, logits)


def _encode_validation_text(
    tokenizer: Tokenizer, config: ModelConfig, vocabulary_size: int, tokenizer_directory: Path
) -> torch.Tensor:
    [all_token_ids] = tokenizer.encode([_VALIDATION_TEXT])
    token_ids = torch.tensor(all_token_ids[: min(_MAX_TOKEN_COUNT, config.context_limit)])
    if token_ids.max() >= vocabulary_size:
        raise GpiqaError(
            f"the tokenizer in {tokenizer_directory} has token ids outside the model's "
            "vocabulary; replace it with the model's own tokenizer"
        )
    return token_ids


def open_decoder(model: ModelDirectory) -> Decoder:
    options = create_session_options(get_default_thread_count())
    return Decoder(open_model_session(model, options, Provider()), model.config, Provider())


def compute_logits(decoder: Decoder, token_ids: torch.Tensor) -> torch.Tensor:
    """Return [tokens, vocabulary] from two or more forward passes, which exercises the KV cache."""
    is_stepwise = decoder.last_logits_only or (
        decoder.has_cache and not decoder.supports_chunked_prefill
    )
    kv_cache, logit_chunks, end = None, [], 0
    for chunk in np.array_split(token_ids.numpy(), len(token_ids) if is_stepwise else 2):
        end += len(chunk)
        if decoder.has_cache:
            output, kv_cache = decoder.forward(chunk[None], kv_cache)
        else:
            output, _ = decoder.forward(token_ids.numpy()[None, :end])
        logits = output.numpy().reshape(-1, decoder.vocabulary_size)
        logit_chunks.append(logits[-len(chunk) :].astype(np.float32))
    return torch.from_numpy(np.concatenate(logit_chunks))


def validate_export(
    model_directory: Path,
    reference: Reference,
    precision: str,
    tolerance: float,
    has_float16_activations: bool = False,
) -> float:
    """Return the mean absolute difference of token log-probs, in nats, on stock ONNX Runtime.

    Raise GpiqaError if the relative logit error exceeds `tolerance`.
    """
    decoder = open_decoder(open_graph(model_directory / "model.onnx"))
    logits = compute_logits(decoder, reference.token_ids)
    relative_error = float(
        (logits - reference.logits).std(-1).mean() / reference.logits.std(-1).mean()
    )
    if not relative_error <= tolerance:
        cause = (
            f"differ from the source's by {relative_error:.1%}"
            if relative_error < np.inf
            else "overflow"
        )
        remedy = (
            "Some models exceed the range of fp16; use --activations fp32"
            if has_float16_activations
            else "Try another precision, or onnxruntime-genai's builder (docs/models.md)"
        )
        raise GpiqaError(
            f"the {precision} export failed validation: its logits {cause}; nothing was written. "
            f"{remedy}"
        )
    differences = (logits.log_softmax(-1) - reference.logits.log_softmax(-1))[:-1]
    return float(differences.gather(1, reference.token_ids[1:, None]).abs().mean())
