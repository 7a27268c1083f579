"""The plain engine runs the unmodified graph. It is the reference for tests, and the fallback."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpiqa_ort.engine.folding import compute_context_keys
from gpiqa_ort.engine.interface import (
    CompletionStream,
    GenerationRequest,
    InsufficientMemoryError,
    Request,
    RequestGroup,
    SamplingParams,
    Score,
    Throughput,
    TokenIds,
    TokenScores,
    get_common_prefix_length,
)
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.scheduler import UNLIMITED_TOKENS, ScheduledBatch, Scheduler, SequenceState
from gpiqa_ort.model.decoder import Decoder, DecoderCache, OrtValue
from gpiqa_ort.model.graph_info import GraphInfo
from gpiqa_ort.model.provider import Provider

_HOST_LOGITS_BYTES = 128 << 20
_DEVICE_LOGITS_BYTES = 1 << 30
_MAX_BATCH_TOKENS = 8192
_LOGITS_COPIES = 4  # the logits, the scored rows, their log-softmax, and arena overhead
_CACHE_COPIES = 3  # past, present, and arena overhead


class PlainEngine:
    name = "plain"

    def __init__(
        self, decoder: Decoder, provider: Provider, graph_info: GraphInfo, memory_budget_bytes: int
    ) -> None:
        self._decoder, self._memory_budget_bytes = decoder, memory_budget_bytes
        self.reducer = LogitsReducer(provider)
        self.vocabulary_size = decoder.vocabulary_size
        self.processed_token_count = 0
        host_logits_bytes = min(_HOST_LOGITS_BYTES, memory_budget_bytes // _LOGITS_COPIES)
        logits_bytes = host_logits_bytes if provider.device[0] == "cpu" else _DEVICE_LOGITS_BYTES
        max_logit_rows = max(logits_bytes // (4 * decoder.vocabulary_size), 1)
        self.max_batch_tokens = min(max_logit_rows, _MAX_BATCH_TOKENS)

        # Dynamic int8 takes one activation range from a whole tensor, so a forward pass must hold
        # neither another sequence nor a token after the position that is scored.
        self._scores_stepwise = graph_info.precision == "dynamic-int8" or decoder.last_logits_only
        # Truncation copies the cache through NumPy, so it must be in host memory.
        is_on_host = provider.device[0] == "cpu"
        self._reuses_prefixes = (
            is_on_host and decoder.can_truncate_cache and not self._scores_stepwise
        )

    def score(
        self, groups: Sequence[RequestGroup], with_distributions: bool = False
    ) -> Iterator[dict[int, list[Score]]]:
        for index, group in enumerate(groups):
            yield {index: self._score_group(group, with_distributions)}

    def generate(
        self, request: GenerationRequest, throughput: Throughput | None = None
    ) -> CompletionStream:
        max_length = max(len(prompt.tokens) + prompt.max_new_tokens for prompt in request.prompts)
        required_bytes = _CACHE_COPIES * max_length * self._decoder.cache_bytes_per_token
        if required_bytes > self._memory_budget_bytes:
            raise InsufficientMemoryError(max_length, required_bytes - self._memory_budget_bytes)
        is_chunked = self._decoder.supports_chunked_prefill
        runner = _SingleSequenceRunner(
            self, request.sampling, self.max_batch_tokens if is_chunked else UNLIMITED_TOKENS
        )
        return Scheduler(runner, runner, request, throughput)

    def run_forward(
        self, tokens: Sequence[int] | TokenIds, past: DecoderCache | None
    ) -> tuple[OrtValue, DecoderCache | None]:
        """Return the logits of `tokens` after `past`, and the new cache if the graph has one."""
        logits, cache = self._decoder.forward(np.array([tokens]), past)
        self.processed_token_count += len(tokens)
        return logits, cache if self._decoder.has_cache else None

    def _score_group(self, group: RequestGroup, with_distributions: bool) -> list[Score]:
        """Score the requests in order, reusing each one's common prefix with its predecessor."""
        min_start = min(request.start for request in group)
        scores = []
        previous_tokens, cache = group[0].tokens[:0], None
        token_scores: TokenScores | None = None  # of `previous_tokens[start:]`
        for request in group:
            reused_length, start = 0, request.start
            if self._reuses_prefixes:
                # The last common token runs again, because its logits score the next token.
                prefix_length = get_common_prefix_length(previous_tokens, request.tokens)
                reused_length, start = max(prefix_length - 1, 0), min_start
            if reused_length < len(request.tokens) - 1:
                if cache and reused_length:
                    cache = self._decoder.truncate_cache(cache, reused_length)
                else:
                    cache = None
                reused_count = max((cache.length if cache else 0) + 1 - start, 0)
                parts = [token_scores[:reused_count]] if token_scores else []
                cache, new_parts = self._score_suffix(
                    Request(request.tokens, start), cache, with_distributions
                )
                token_scores = TokenScores.concatenate(parts + new_parts)
                previous_tokens = request.tokens
            assert token_scores is not None
            rows = slice(request.start - start, len(request.tokens) - start)
            scores.append(token_scores[rows].compute_total())
        return scores

    def _score_suffix(
        self, request: Request, cache: DecoderCache | None, with_distributions: bool
    ) -> tuple[DecoderCache | None, list[TokenScores]]:
        """Run the tokens after `cache`. Return the new cache and each forward pass's scores."""
        decoder, tokens = self._decoder, request.tokens
        computed_count, input_length = cache.length if cache else 0, len(tokens) - 1
        parts = []
        while computed_count < input_length:
            first_target = max(computed_count + 1, request.start)
            end = first_target if self._scores_stepwise else input_length
            if decoder.supports_chunked_prefill and not decoder.last_logits_only:
                end = min(end, computed_count + self.max_batch_tokens)
            past_length = cache.length if cache else 0
            logits, cache = self.run_forward(tokens[past_length:end], cache)
            positions = np.arange(first_target, end + 1)
            if len(positions):
                rows = positions - (end if decoder.last_logits_only else past_length + 1)
                scored = Request(tokens[: end + 1], first_target)
                keys = compute_context_keys([scored]) if with_distributions else None
                parts.append(self.reducer.score_targets(logits, rows, tokens[positions], keys))
            computed_count = end
        return cache, parts


class _SingleSequenceRunner:
    """A ModelRunner and KVCacheManager for one sequence at a time, which needs no padding."""

    max_sequence_count = 1

    def __init__(self, engine: PlainEngine, sampling: SamplingParams, max_tokens: int) -> None:
        self._engine, self._sampling = engine, sampling
        self._cache: DecoderCache | None = None
        self.max_batch_tokens = self.max_chunk_tokens = max_tokens

    def allocate(self, sequence: SequenceState) -> bool:
        sequence.computed_token_count = 0
        return True

    def append_slot(self, sequence: SequenceState) -> bool:
        return True

    def free(self, sequence: SequenceState) -> None:
        self._cache = None

    def run_step(self, batch: ScheduledBatch, uniforms: dict[int, float]) -> dict[int, int]:
        [(sequence, token_count)] = batch
        past_length = self._cache.length if self._cache else 0
        tokens = sequence.tokens[past_length : sequence.computed_token_count + token_count]
        logits, self._cache = self._engine.run_forward(tokens, self._cache)
        return {
            prompt_index: self._engine.reducer.sample_token(logits, self._sampling, uniform)
            for prompt_index, uniform in uniforms.items()
        }
