"""The packed engine: it scores token tries and computes logits only at scored positions."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.engine.block_manager import BlockManager
from gpiqa_ort.engine.folding import BUCKET_COUNT, compute_context_keys, get_block_signs
from gpiqa_ort.engine.interface import (
    CompletionStream,
    Distributions,
    GenerationRequest,
    Request,
    RequestGroup,
    Score,
    Throughput,
    TokenIds,
    TokenScores,
    sum_token_scores,
)
from gpiqa_ort.engine.packed.model import FloatArray, PackedModel
from gpiqa_ort.engine.packed.runner import PackedModelRunner, ResourceLimits, plan_generation
from gpiqa_ort.engine.packed.scheduler import PackedScheduler
from gpiqa_ort.engine.packed.trie import (
    assign_states,
    build_trie,
    estimate_slot_count,
    iter_batches,
    split_into_steps,
)
from gpiqa_ort.engine.workers import map_on_workers

_BATCH_TOKENS = 384  # the activations of this many tokens fit in the CPU caches
_MAX_STEP_TOKENS = 3 * _BATCH_TOKENS  # a larger trie takes several forward passes
_MAX_LOGIT_ROWS = 48
_MAX_LOGITS_BYTES = 32 << 20
_ACTIVATION_BYTES = 48 << 20
_MIN_BATCHES_PER_WORKER = 2


class PackedEngine:
    """Given enough batches, each thread is a worker with its own batches and KV cache.

    That avoids barriers and cross-core traffic. With fewer batches, the threads are intra-op.
    """

    name = "packed"

    def __init__(
        self,
        model: PackedModel,
        thread_count: int,
        memory_budget_bytes: int,
        max_batch_tokens: int = _BATCH_TOKENS,
    ) -> None:
        """`memory_budget_bytes` covers the caches, the logits and the activations."""
        self._model, self._max_batch_tokens = model, max_batch_tokens
        self.vocabulary_size = model.vocabulary_size
        logit_row_bytes = 4 * model.vocabulary_size
        logits_bytes = min(_MAX_LOGITS_BYTES, memory_budget_bytes // 4)
        max_logit_rows = max(1, min(_MAX_LOGIT_ROWS, logits_bytes // logit_row_bytes))
        # ONNX Runtime's arena may reserve twice the memory in use.
        worker_bytes = 2 * max_logit_rows * logit_row_bytes + _ACTIVATION_BYTES
        self._limits = ResourceLimits(
            thread_count, memory_budget_bytes, worker_bytes, max_logit_rows, _BATCH_TOKENS
        )

    @property
    def processed_token_count(self) -> int:
        return self._model.processed_token_count

    def score(
        self, groups: Sequence[RequestGroup], with_distributions: bool = False
    ) -> Iterator[dict[int, list[Score]]]:
        group_sizes = [estimate_slot_count(group) for group in groups]
        slot_count = max([self._max_batch_tokens, *group_sizes])
        worker_count = self._choose_worker_count(groups, group_sizes, slot_count)
        self._model.set_thread_count(self._limits.thread_count // worker_count)

        def score_batch(kv_cache: FloatArray, batch: list[int]) -> dict[int, list[Score]]:
            requests = [request for index in batch for request in groups[index]]
            scores = iter(self._score_requests(kv_cache, requests, with_distributions))
            return {index: [next(scores) for _ in groups[index]] for index in batch}

        # Sorting puts groups with a common prefix into the same trie.
        order = sorted(range(len(groups)), key=lambda index: groups[index][0].tokens[:16].tobytes())
        kv_caches = [self._model.allocate_kv_cache(slot_count) for _ in range(worker_count)]
        batches = iter_batches(order, group_sizes, self._max_batch_tokens, worker_count)
        return map_on_workers(score_batch, kv_caches, batches)

    def generate(
        self, request: GenerationRequest, throughput: Throughput | None = None
    ) -> CompletionStream:
        model = self._model
        plan = plan_generation(
            request.prompts, model.bytes_per_slot, self._limits, model.bytes_per_state
        )
        block_manager = BlockManager(plan.block_count, len(plan.prefix_tokens))
        runner = PackedModelRunner(model, block_manager, plan, request.sampling, self._limits)
        return PackedScheduler(runner, block_manager, request, throughput)

    def _choose_worker_count(
        self, groups: Sequence[RequestGroup], group_sizes: Sequence[int], slot_count: int
    ) -> int:
        limits = self._limits
        worker_bytes = limits.worker_bytes
        # A trie that takes one forward pass writes only a negligible part of its caches.
        if slot_count > _MAX_STEP_TOKENS:
            worker_bytes += slot_count * self._model.bytes_per_slot
            worker_bytes += max(map(len, groups), default=0) * self._model.bytes_per_state
        batch_count = min(len(group_sizes), sum(group_sizes) // self._max_batch_tokens)
        max_worker_count = min(
            batch_count // _MIN_BATCHES_PER_WORKER, limits.memory_budget_bytes // worker_bytes
        )
        return limits.thread_count if limits.thread_count <= max_worker_count else 1

    def _score_requests(
        self, kv_cache: FloatArray, requests: Sequence[Request], with_distributions: bool
    ) -> list[Score]:
        trie = build_trie(requests)
        output_slots, target_rows = np.unique(np.concatenate(trie.logit_slots), return_inverse=True)
        step_tokens = _get_balanced_chunk_size(trie.slot_count, _MAX_STEP_TOKENS)
        segments, state_cache = trie.segments, None
        if self._model.bytes_per_state:
            segments, state_count = assign_states(segments)
            state_cache = self._model.allocate_state_cache(state_count)
        steps = list(split_into_steps(segments, step_tokens))
        step_outputs, start = [], 0
        for step in steps:
            end = start + sum(len(segment.tokens) for segment in step)
            output_rows = output_slots[(output_slots >= start) & (output_slots < end)] - start
            step_outputs.append(
                self._model.run_forward(kv_cache, step, output_rows, len(steps) > 1, state_cache)
            )
            start = end

        target_ids = np.concatenate([request.tokens[request.start :] for request in requests])
        # Targets that share a row have the same context, and therefore the same key.
        row_keys = np.zeros(len(output_slots) if with_distributions else 0, np.uint32)
        if with_distributions:
            row_keys[target_rows] = compute_context_keys(requests)
        token_scores = self._score_targets(
            np.concatenate(step_outputs), target_rows, target_ids, row_keys
        )
        return sum_token_scores(requests, token_scores)

    def _score_targets(
        self,
        hidden_states: FloatArray,
        target_rows: NDArray[np.intp],
        target_ids: TokenIds,
        row_keys: NDArray[np.uint32],
    ) -> TokenScores:
        """Score each target at its row. If `row_keys` is empty, compute no distributions."""
        order = np.argsort(target_rows, kind="stable")
        sorted_rows = target_rows[order]
        logprobs, argmax_ids = np.empty(len(target_ids)), np.empty(len(hidden_states), np.int32)
        folds = np.empty((len(row_keys), BUCKET_COUNT), np.float32)
        block_signs = get_block_signs(row_keys, self.vocabulary_size)
        chunk_size = _get_balanced_chunk_size(len(hidden_states), self._limits.max_logit_rows)
        for start in range(0, len(hidden_states), chunk_size):
            end = start + chunk_size
            indices = order[slice(*np.searchsorted(sorted_rows, [start, end]))]
            targets = np.stack([target_rows[indices] - start, target_ids[indices]], 1)
            logprobs[indices], argmax_ids[start:end], folds[start:end] = self._model.reduce_logits(
                hidden_states[start:end],
                targets.astype(np.int32),
                block_signs=block_signs[start:end],
            )
        distributions = Distributions(folds, argmax_ids)[target_rows] if len(row_keys) else None
        return TokenScores(logprobs, argmax_ids[target_rows] == target_ids, distributions)


def _get_balanced_chunk_size(total: int, max_chunk_size: int) -> int:
    """Return the size that splits `total` into the fewest equal chunks up to `max_chunk_size`."""
    chunk_count = -(-total // max_chunk_size)
    return -(-total // chunk_count)
