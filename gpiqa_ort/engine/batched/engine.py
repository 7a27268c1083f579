"""The batched engine: length-sorted batches for scoring, and continuous batching for generation."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.engine.batched.limits import (
    MAX_TENSOR_ELEMENTS,
    BatchLimits,
    fit_limits,
    get_cache_bytes_per_token,
    round_up_token_count,
    round_up_width,
)
from gpiqa_ort.engine.batched.model import BatchedModel, pad_to_length
from gpiqa_ort.engine.batched.runner import BatchedModelRunner
from gpiqa_ort.engine.batched.sizing import BatchSizer
from gpiqa_ort.engine.folding import compute_context_keys
from gpiqa_ort.engine.interface import (
    CompletionStream,
    GenerationRequest,
    InsufficientMemoryError,
    Request,
    RequestGroup,
    Score,
    Throughput,
    TokenScores,
    sum_token_scores,
)
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.scheduler import Scheduler


class BatchedEngine:
    name = "batched"

    def __init__(
        self,
        model: BatchedModel,
        reducer: LogitsReducer,
        max_limits: BatchLimits,
        memory_budget_bytes: int,
    ) -> None:
        """`memory_budget_bytes` covers the KV cache, the logits and the activations."""
        self.model, self._reducer = model, reducer
        self.vocabulary_size = model.layout.vocabulary_size
        limits, self._cache_bytes = fit_limits(max_limits, model.layout, memory_budget_bytes)
        self.sizer = BatchSizer(model, reducer, limits)

    @property
    def processed_token_count(self) -> int:
        return self.model.processed_token_count

    def score(
        self, groups: Sequence[RequestGroup], with_distributions: bool = False
    ) -> Iterator[dict[int, list[Score]]]:
        # The longest go first, so that a lack of memory shows at once.
        max_lengths = [max(len(request.tokens) for request in group) - 1 for group in groups]
        order = sorted(range(len(groups)), key=lambda index: -max_lengths[index])
        group_indices = [index for index in order for _ in groups[index]]
        requests = [request for index in order for request in groups[index]]

        def score_next_batch(start: int) -> tuple[slice, TokenScores]:
            while True:
                max_length = max_lengths[group_indices[start]]
                batch = slice(start, start + self.sizer.get_batch_size(max_length))
                with self.sizer.shrink_on_allocation_failure():
                    return batch, self._score_batch(
                        requests[batch], group_indices[batch], with_distributions
                    )

        # The device computes the next batch while the caller handles this one.
        scores: dict[int, list[Score]] = {}
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(score_next_batch, 0) if requests else None
            while future:
                batch, token_scores = future.result()
                has_next = batch.stop < len(requests)
                future = executor.submit(score_next_batch, batch.stop) if has_next else None
                batch_scores = sum_token_scores(requests[batch], token_scores)
                for index, score in zip(group_indices[batch], batch_scores, strict=True):
                    scores.setdefault(index, []).append(score)
                finished = [index for index in scores if len(scores[index]) == len(groups[index])]
                if finished:
                    yield {index: scores.pop(index) for index in finished}

    def generate(
        self, request: GenerationRequest, throughput: Throughput | None = None
    ) -> CompletionStream:
        layout = self.model.layout
        max_length = max(len(prompt.tokens) + prompt.max_new_tokens for prompt in request.prompts)
        capacity = round_up_width(max_length, self.model.context_limit)
        slot_bytes = capacity * get_cache_bytes_per_token(layout)
        if slot_bytes > self._cache_bytes:
            if self.model.provider.device[0] == "cuda":
                raise GpiqaError(
                    f"the GPU's free memory can't hold one sequence of {max_length:,} tokens; free "
                    "some, lower --max-new-tokens, or use a smaller export"
                )
            # Up to three eighths of any additional memory go to larger batches.
            raise InsufficientMemoryError(max_length, 2 * (slot_bytes - self._cache_bytes))
        slot_count = min(
            len(request.prompts),
            self.sizer.limits.max_sequence_count,
            self._cache_bytes // slot_bytes,
            MAX_TENSOR_ELEMENTS // (capacity * layout.kv_head_count * layout.head_size),
        )
        runner = BatchedModelRunner(
            self.model, self._reducer, self.sizer, request.sampling, (slot_count, capacity)
        )
        return Scheduler(runner, runner, request, throughput)

    def _score_batch(
        self, requests: Sequence[Request], group_indices: Sequence[int], with_distributions: bool
    ) -> TokenScores:
        """Return the results for the scored tokens of all `requests`, in order."""
        sequences = [request.tokens[:-1] for request in requests]
        shares_prefix = (np.diff(group_indices, prepend=-1) == 0).tolist()
        bounds = np.array([(request.start - 1, len(request.tokens) - 1) for request in requests])
        target_ids = np.concatenate([request.tokens[request.start :] for request in requests])
        keys = compute_context_keys(requests) if with_distributions else None
        limits = self.sizer.limits
        parts, part_targets, target_count = [], [], 0
        for chunk in self.model.run_prefill(sequences, limits, shares_prefix):
            is_scored = (chunk.positions >= bounds[:, :1]) & (chunk.positions < bounds[:, 1:])
            rows, target_rows = np.unique(chunk.token_indices[is_scored], return_inverse=True)
            for part, logits in self.model.run_head(chunk.hidden_states, rows, limits):
                indices = np.flatnonzero((target_rows >= part.start) & (target_rows < part.stop))
                padded = pad_to_length(indices, round_up_token_count(len(indices)))
                token_scores = self._reducer.score_targets(
                    logits,
                    target_rows[padded] - part.start,
                    target_ids[target_count + padded],
                    None if keys is None else keys[target_count + padded],
                    reduces_all_rows=True,
                )
                parts.append(token_scores[: len(indices)])
                part_targets.append(target_count + indices)
            target_count += len(target_rows)
        return _reorder(TokenScores.concatenate(parts), np.concatenate(part_targets).argsort())


def _reorder(scores: TokenScores, order: NDArray[np.intp]) -> TokenScores:
    distributions = scores.distributions[order] if scores.distributions else None
    return TokenScores(scores.logprobs[order], scores.is_greedy[order], distributions)
