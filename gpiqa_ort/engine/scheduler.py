"""Continuous batching: a step mixes prefill and decoding, and finished sequences leave at once.

Scheduling is first-come, first-served. When the KV cache is full, the most recently started
sequence is preempted and later recomputed from its tokens. The earliest sequence always advances,
so the scheduler cannot deadlock.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from gpiqa_ort.engine.interface import Completion, GenerationRequest, Prompt, Throughput

_UNIFORMS_PER_DRAW = 32


@dataclass(slots=True)
class SequenceState:
    prompt_index: int
    prompt: Prompt
    tokens: list[int]  # the prompt tokens, followed by `output_tokens`
    rng: "np.random.Generator"  # quoted, because numpy.random is slow to import
    computed_token_count: int = 0  # the tokens whose keys and values are in the KV cache
    output_tokens: list[int] = field(default_factory=list)
    is_in_flight: bool = False  # another thread is running it
    uniforms: deque[float] = field(default_factory=deque)  # drawn for the next output tokens

    @property
    def pending_token_count(self) -> int:
        return len(self.tokens) - self.computed_token_count

    def peek_uniform(self, offset: int = 0) -> float:
        """Return the sample of [0, 1) for the output token `offset` positions after the next."""
        while offset >= len(self.uniforms):
            self.uniforms.extend(self.rng.random(_UNIFORMS_PER_DRAW).tolist())
        return self.uniforms[offset]


UNLIMITED_TOKENS = 2**31  # a token limit of a ModelRunner that no batch reaches
ScheduledBatch = Sequence[tuple[SequenceState, int]]  # each sequence with a token count to run


class KVCacheManager(Protocol):
    def allocate(self, sequence: SequenceState) -> bool:
        """Allocate KV cache slots for the tokens of `sequence`. Return False if too few are free.

        On success, set `sequence.computed_token_count` to the length of its cached prefix.
        """

    def append_slot(self, sequence: SequenceState) -> bool:
        """Allocate a slot for the last token of `sequence`. Return False if none is free."""

    def free(self, sequence: SequenceState) -> None: ...


class ModelRunner(Protocol):
    """Executes the scheduled batches. Its token limits may change between steps."""

    max_sequence_count: int
    max_batch_tokens: int
    max_chunk_tokens: int  # of one sequence in one step

    def run_step(self, batch: ScheduledBatch, uniforms: dict[int, float]) -> dict[int, int]:
        """Run the scheduled tokens, and sample a token for each prompt index in `uniforms`.

        `uniforms` holds one sample of [0, 1) for each sequence whose last token is in `batch`.
        The sampled token is -1 if the logits are not finite.
        """


class BaseScheduler:
    """The queues of a scheduler, and the transitions of sequences between them."""

    def __init__(
        self,
        cache_manager: KVCacheManager,
        request: GenerationRequest,
        throughput: Throughput | None,
    ) -> None:
        self._cache_manager = cache_manager
        self._stop_ids, self._stop_condition = request.stop_ids, request.stop_condition
        self._throughput = throughput or Throughput()
        self._running: list[SequenceState] = []
        self._waiting = deque(
            create_sequence(index, request.prompts[index], tokens)
            for index, tokens in request.partial_outputs.items()
        )
        self._unstarted = (
            create_sequence(index, prompt, [])
            for index, prompt in enumerate(request.prompts)
            if index not in request.partial_outputs
        )

    def get_partial_outputs(self) -> dict[int, list[int]]:
        return {
            sequence.prompt_index: sequence.output_tokens
            for sequence in (*self._running, *self._waiting)
            if sequence.output_tokens
        }

    def _append_slots_or_preempt(self) -> bool:
        """Return False if the sequence to preempt is in flight."""
        append_slot = self._cache_manager.append_slot
        for sequence in self._running:  # popping the last element ends the iteration earlier
            while not sequence.is_in_flight and not append_slot(sequence):
                if self._running[-1].is_in_flight:
                    return False
                preempted = self._running.pop()
                self._cache_manager.free(preempted)
                self._waiting.appendleft(preempted)
                self._throughput.evictions += 1
                if preempted is sequence:
                    break
        return True

    def _start_next_sequence(self, max_sequence_count: int) -> bool:
        if not self._waiting and (sequence := next(self._unstarted, None)):
            self._waiting.append(sequence)
        if not self._waiting or len(self._running) >= max_sequence_count:
            return False
        if not self._cache_manager.allocate(self._waiting[0]):
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _finish_step(
        self, batch: ScheduledBatch, new_tokens: Mapping[int, Sequence[int]], seconds: float
    ) -> tuple[dict[int, Completion], int]:
        """Append `new_tokens`, by prompt index. All but the last of each are in the KV cache.

        Return the completions, and the number of tokens that the step counts as computed.
        """
        completions = {}
        prefill_tokens = decode_tokens = 0
        for sequence, count in batch:
            token_ids = new_tokens.get(sequence.prompt_index, ())
            if count == 1 and token_ids and sequence.output_tokens:
                decode_tokens += 1
            else:
                prefill_tokens += count
            sequence.computed_token_count += count
            is_after_draft_token = False
            for token_id in token_ids:
                if is_after_draft_token:
                    sequence.computed_token_count += 1
                    decode_tokens += 1
                if completion := self._append_token(sequence, token_id):
                    completions[sequence.prompt_index] = completion
                    self._cache_manager.free(sequence)
                    break
                is_after_draft_token = True
        if completions:
            self._running = [
                sequence for sequence in self._running if sequence.prompt_index not in completions
            ]
        self._throughput.add_step(prefill_tokens, decode_tokens, seconds)
        return completions, prefill_tokens + decode_tokens

    def _append_token(self, sequence: SequenceState, token_id: int) -> Completion | None:
        """Return the completion if `token_id` finishes `sequence`."""
        if token_id < 0:
            return Completion(sequence.output_tokens, "nan")
        if token_id in self._stop_ids:
            return Completion(sequence.output_tokens, "eos")
        sequence.uniforms.popleft()
        sequence.tokens.append(token_id)
        sequence.output_tokens.append(token_id)
        if self._stop_condition and self._stop_condition(sequence.output_tokens):
            return Completion(sequence.output_tokens, "text")
        if len(sequence.output_tokens) >= sequence.prompt.max_new_tokens:
            return Completion(sequence.output_tokens, "limit")
        return None


class Scheduler(BaseScheduler):
    """A CompletionStream that runs one step at a time, with one new token per sequence."""

    def __init__(
        self,
        runner: ModelRunner,
        cache_manager: KVCacheManager,
        request: GenerationRequest,
        throughput: Throughput | None = None,
    ) -> None:
        super().__init__(cache_manager, request, throughput)
        self._runner = runner

    def __iter__(self) -> Iterator[dict[int, Completion]]:
        while True:
            self._append_slots_or_preempt()
            batch, uniforms = self._schedule_batch()
            if not batch:
                return
            start_time = time.perf_counter()
            next_tokens = self._runner.run_step(batch, uniforms)
            new_tokens = {index: (next_tokens[index],) for index in uniforms}
            yield self._finish_step(batch, new_tokens, time.perf_counter() - start_time)[0]

    def _schedule_batch(self) -> tuple[ScheduledBatch, dict[int, float]]:
        batch: list[tuple[SequenceState, int]] = []
        uniforms = {}
        runner, running = self._runner, self._running
        token_budget, max_chunk_tokens = runner.max_batch_tokens, runner.max_chunk_tokens
        while token_budget and (
            len(batch) < len(running) or self._start_next_sequence(runner.max_sequence_count)
        ):
            sequence = running[len(batch)]
            count = sequence.pending_token_count
            if count <= token_budget and count <= max_chunk_tokens:
                uniforms[sequence.prompt_index] = sequence.peek_uniform()
            else:
                count = min(token_budget, max_chunk_tokens)
            batch.append((sequence, count))
            token_budget -= count
        return batch, uniforms


def create_sequence(prompt_index: int, prompt: Prompt, output_tokens: list[int]) -> SequenceState:
    rng = np.random.default_rng(prompt.seed)
    rng.random(len(output_tokens))  # each output token consumed one sample
    tokens = prompt.tokens.tolist() + output_tokens
    return SequenceState(prompt_index, prompt, tokens, rng, output_tokens=list(output_tokens))
