"""The completion format: predict the solution with the highest log-likelihood.

The scoring rules are those of lm-eval (docs/scoring.md).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.engine.interface import (
    Engine,
    Request,
    Score,
    get_common_prefix_length,
)
from gpiqa_ort.evaluation.records import Record, create_record
from gpiqa_ort.evaluation.sketches import (
    TEXT_SEGMENT_COUNT,
    SketchFields,
    SketchInput,
    encode_sketches,
)
from gpiqa_ort.model.config import ModelConfig
from gpiqa_ort.model.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    requests: list[Request]
    is_truncated: bool  # leading tokens were dropped to fit the context limit
    is_straddled: bool  # one token spans the boundary between context and continuation


@dataclass(frozen=True)
class ScoringRequest:
    context: str
    continuations: Sequence[str]
    name: object  # identifies the request in error messages


def encode_requests(
    scoring_requests: Sequence[ScoringRequest], tokenizer: Tokenizer, config: ModelConfig
) -> Iterator[EncodedRequest]:
    context_limit = config.context_limit
    # Trailing whitespace of the context is scored as part of the continuation.
    context_encodings = tokenizer.encode(request.context.rstrip() for request in scoring_requests)
    full_encodings = tokenizer.encode(
        request.context + suffix for request in scoring_requests for suffix in request.continuations
    )
    for request, context_ids in zip(scoring_requests, context_encodings, strict=True):
        context = np.array(context_ids, np.int32)
        engine_requests, is_truncated, is_straddled = [], False, False
        for _ in request.continuations:
            tokens = np.array(next(full_encodings), np.int32)
            start = get_common_prefix_length(context, tokens)
            is_straddled |= start < len(context)
            if start == 0:
                tokens, start = np.insert(tokens, 0, tokenizer.require_start_id()), 1
            config.require_truncatable(len(tokens) - 1, request.name)
            if not 0 < len(tokens) - start <= context_limit:
                raise GpiqaError(
                    f"{request.name}: a solution takes {len(tokens) - start:,} tokens, and "
                    f"the model takes 1 to {context_limit:,}; change it or remove the item"
                )
            overflow_count = max(len(tokens) - 1 - context_limit, 0)
            is_truncated |= overflow_count > 0
            engine_requests.append(Request(tokens[overflow_count:], start - overflow_count))
        yield EncodedRequest(engine_requests, is_truncated, is_straddled)


def normalize_scores(
    solutions: Sequence[str], logprobs: Sequence[float], metric: str
) -> list[float]:
    """Return `logprobs` divided by solution length in the unit of `metric`.

    The space before a solution is scored, but is not part of its length.
    """
    if metric == "acc":
        return list(logprobs)
    lengths = (len(text.encode() if metric == "acc_bytes" else text) for text in solutions)
    return [logprob / length for logprob, length in zip(logprobs, lengths, strict=True)]


def select_best_choice(scores: list[float]) -> int:
    """Return the index of the first maximum of `scores`."""
    return scores.index(max(scores))


def make_non_finite_error(name: object) -> GpiqaError:
    return GpiqaError(
        f"{name}: the model's output is NaN or infinite; if its activations overflow fp16, "
        "use another precision"
    )


def score_items(
    items: Sequence[Item], engine: Engine, tokenizer: Tokenizer, config: ModelConfig, metric: str
) -> Iterator[list[Record]]:
    encoded_items = list(encode_items(items, tokenizer, config))
    for item, encoded in zip(items, encoded_items, strict=True):
        for request in encoded.requests:
            tokenizer.require_in_vocabulary(request.tokens, engine.vocabulary_size, item)
    groups = [encoded.requests for encoded in encoded_items]
    for batch in engine.score(groups, with_distributions=True):
        sketch_inputs = []
        for index, scores in batch.items():
            if not all(math.isfinite(score.logprob) for score in scores):
                raise make_non_finite_error(items[index])
            distributions = [score.distributions for score in scores if score.distributions]
            segment_count = TEXT_SEGMENT_COUNT if items[index].collection == "text" else 1
            sketch_inputs.append(SketchInput(groups[index], distributions, segment_count))
        sketches = encode_sketches(sketch_inputs)
        yield [
            _create_scored_record(items[index], encoded_items[index], scores, metric, sketch)
            for (index, scores), sketch in zip(batch.items(), sketches, strict=True)
        ]


def encode_items(
    items: Sequence[Item], tokenizer: Tokenizer, config: ModelConfig
) -> Iterator[EncodedRequest]:
    scoring_requests = [
        ScoringRequest(item.prompt, [f" {text}" for text in item.solutions], item)
        for item in items
        if item.collection != "text"
    ]
    encoded_requests = encode_requests(scoring_requests, tokenizer, config)
    text_encodings = tokenizer.encode(
        item.solutions[0] for item in items if item.collection == "text"
    )
    for item in items:
        if item.collection == "text":
            yield _encode_text(next(text_encodings), tokenizer, config.context_limit, item)
        else:
            yield next(encoded_requests)


def _encode_text(
    token_ids: list[int], tokenizer: Tokenizer, context_limit: int, item: Item
) -> EncodedRequest:
    """Score every token once, in the windows of lm-eval's rolling log-likelihood."""
    if not tokenizer.prefix:
        token_ids = [tokenizer.require_start_id(), *token_ids]
    tokens, requests = np.array(token_ids, np.int32), []
    for start in range(len(tokenizer.prefix) or 1, len(tokens), context_limit):
        end = min(start + context_limit, len(tokens))
        window_start = max(end - 1 - context_limit, 0)
        requests.append(Request(tokens[window_start:end], start - window_start))
    if not requests:
        raise GpiqaError(f"{item}: the tokenizer gives no tokens for this text; remove it")
    return EncodedRequest(requests, is_truncated=False, is_straddled=False)


def _create_scored_record(
    item: Item, encoded: EncodedRequest, scores: Sequence[Score], metric: str, sketch: SketchFields
) -> Record:
    logprobs = tuple(score.logprob for score in scores)
    token_counts = tuple(len(request.tokens) - request.start for request in encoded.requests)
    if item.collection == "text":  # its requests are windows of its only solution
        logprobs, token_counts = (sum(logprobs),), (sum(token_counts),)
    return create_record(
        item,
        select_best_choice(normalize_scores(item.solutions, logprobs, metric)),
        logprobs=logprobs,
        scored_tokens=token_counts,
        cut=encoded.is_truncated,
        straddled=encoded.is_straddled,
        **sketch,
    )
