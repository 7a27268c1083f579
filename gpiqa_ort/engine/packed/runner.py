"""Generation steps on the packed engine, over a paged KV cache with a shared prompt prefix."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpiqa_ort.engine.block_manager import BLOCK_SIZE, BlockManager, count_blocks
from gpiqa_ort.engine.interface import (
    InsufficientMemoryError,
    Prompt,
    SamplingParams,
    get_common_prefix_length,
)
from gpiqa_ort.engine.packed.model import FloatArray, PackedModel
from gpiqa_ort.engine.packed.scheduler import MIN_TOKENS_PER_WORKER, Drafts
from gpiqa_ort.engine.packed.trie import ZERO_STATE, Segment, split_into_steps
from gpiqa_ort.engine.scheduler import ScheduledBatch

# Short replies run this many sequences at once, and long replies run twice as many.
_SEQUENCES_PER_THREAD = 8
_MIN_SEQUENCE_COUNT = 24
_MAX_TOKENS_PER_THREAD = 192  # in one step; longer steps leave workers idle at the end of prefill
_NO_TARGETS = np.zeros((0, 2), np.int32)


@dataclass(frozen=True)
class ResourceLimits:
    thread_count: int
    memory_budget_bytes: int
    worker_bytes: int  # the activations and logits of one worker
    max_logit_rows: int  # in one call of the head
    max_worker_tokens: int  # in one call of the body

    @property
    def min_sequence_count(self) -> int:
        return max(_MIN_SEQUENCE_COUNT, _SEQUENCES_PER_THREAD * self.thread_count)


@dataclass(frozen=True)
class GenerationPlan:
    prefix_tokens: list[int]  # common to all prompts
    block_count: int
    worker_count: int
    max_sequence_count: int


def plan_generation(
    prompts: Sequence[Prompt], bytes_per_slot: int, limits: ResourceLimits, bytes_per_state: int = 0
) -> GenerationPlan:
    """Divide the memory budget between the workers, the recurrent states and the KV cache."""
    # The prefix excludes the last token of each prompt, whose logits give the first new token.
    common_prefix = functools.reduce(
        lambda prefix, tokens: prefix[: get_common_prefix_length(prefix, tokens)],
        (prompt.tokens[:-1] for prompt in prompts),
    )
    prefix_tokens = common_prefix.tolist() if len(prompts) > 1 else []

    lengths = sorted(
        (len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts), reverse=True
    )
    max_sequence_count = 2 * limits.min_sequence_count
    sequence_blocks = [
        count_blocks(length - len(prefix_tokens)) for length in lengths[:max_sequence_count]
    ]
    prefix_blocks, block_bytes = count_blocks(len(prefix_tokens)), BLOCK_SIZE * bytes_per_slot
    # The longest sequence must fit, with its state and that of the prefix.
    budget_bytes = limits.memory_budget_bytes - (1 + bool(prefix_tokens)) * bytes_per_state
    free_bytes = budget_bytes - (prefix_blocks + sequence_blocks[0]) * block_bytes
    if free_bytes < limits.worker_bytes:
        raise InsufficientMemoryError(lengths[0], limits.worker_bytes - free_bytes)

    has_enough_memory = free_bytes > 4 * limits.thread_count * limits.worker_bytes
    has_enough_prompts = len(prompts) >= 2 * MIN_TOKENS_PER_WORKER * limits.thread_count
    worker_count = limits.thread_count if has_enough_memory and has_enough_prompts else 1
    worker_bytes = worker_count * limits.worker_bytes
    if bytes_per_state:
        # The other sequences' states take at most half of the rest, which leaves them blocks.
        other_state_count = (free_bytes - worker_bytes) // (2 * bytes_per_state)
        max_sequence_count = min(len(sequence_blocks), 1 + other_state_count)
    kv_cache_bytes = budget_bytes - worker_bytes - (max_sequence_count - 1) * bytes_per_state
    block_count = min(prefix_blocks + sum(sequence_blocks), kv_cache_bytes // block_bytes)
    return GenerationPlan(prefix_tokens, block_count, worker_count, max_sequence_count)


class PackedModelRunner:
    """A ConcurrentRunner whose workers share the sessions and the KV cache."""

    def __init__(
        self,
        model: PackedModel,
        block_manager: BlockManager,
        plan: GenerationPlan,
        sampling: SamplingParams,
        limits: ResourceLimits,
    ) -> None:
        self._model, self._block_manager = model, block_manager
        self._sampling, self._limits = sampling, limits
        self._pending_prefix, self._prefix_lock = plan.prefix_tokens, threading.Lock()
        self.min_sequence_count = limits.min_sequence_count
        self.max_sequence_count = plan.max_sequence_count
        self.supports_speculation = model.supports_speculation
        self._set_worker_count(plan.worker_count)
        self._kv_cache = model.allocate_kv_cache(plan.block_count * BLOCK_SIZE)
        # The state after the prefix follows those of the sequences, which start from a copy of it.
        self._prefix_length = len(plan.prefix_tokens)
        self._prefix_state = plan.max_sequence_count if plan.prefix_tokens else ZERO_STATE
        self._state_cache = model.allocate_state_cache(plan.max_sequence_count + 1)

    def run_batch(self, batch: ScheduledBatch, drafts: Drafts) -> dict[int, list[int]]:
        self._prefill_prefix()
        segments, row_count = [], 0
        output_rows: list[int] = []
        uniforms: list[float] = []
        output_slices = {}
        for (sequence, count), draft in zip(batch, drafts, strict=True):
            start = sequence.computed_token_count
            tokens = [*sequence.tokens[start : start + count], *draft]
            slot_ranges = self._block_manager.assign_slots(sequence, len(tokens))
            state = self._block_manager.get_state_index(sequence)
            source_state = self._prefix_state if start == self._prefix_length else state
            segments.append(Segment(tokens, start, slot_ranges, source_state, state))
            row_count += len(tokens)
            if count == sequence.pending_token_count:
                first_output = len(output_rows)
                output_rows += range(row_count - len(draft) - 1, row_count)
                uniforms += map(sequence.peek_uniform, range(len(draft) + 1))
                output_slices[sequence.prompt_index] = slice(first_output, len(output_rows))
        hidden_states = self._run_forward(segments, output_rows)
        sampled: list[int] = []
        for first_row in range(0, len(hidden_states), self._limits.max_logit_rows):
            rows = slice(first_row, first_row + self._limits.max_logit_rows)
            _, token_ids, _ = self._model.reduce_logits(
                hidden_states[rows], _NO_TARGETS, self._sampling, uniforms[rows]
            )
            sampled += token_ids.tolist()
        return {prompt_index: sampled[rows] for prompt_index, rows in output_slices.items()}

    def merge_workers(self) -> None:
        self._set_worker_count(1)

    def discard_tokens(self, token_count: int) -> None:
        self._model.add_processed_tokens(-token_count)

    def _set_worker_count(self, worker_count: int) -> None:
        thread_count = self._limits.thread_count // worker_count
        self.worker_count = worker_count
        self.max_batch_tokens = min(
            self._limits.max_worker_tokens, thread_count * _MAX_TOKENS_PER_THREAD
        )
        self._model.set_thread_count(thread_count)

    def _run_forward(self, segments: Sequence[Segment], output_rows: list[int]) -> FloatArray:
        return self._model.run_forward(
            self._kv_cache, segments, output_rows, state_cache=self._state_cache
        )

    def _prefill_prefix(self) -> None:
        with self._prefix_lock:
            if self._pending_prefix:
                slot_ranges = [0, self._prefix_length]
                prefix = Segment(
                    self._pending_prefix, 0, slot_ranges, ZERO_STATE, self._prefix_state
                )
                for step in split_into_steps([prefix], self._limits.max_worker_tokens):
                    self._run_forward(step, [])
                self._pending_prefix = []
