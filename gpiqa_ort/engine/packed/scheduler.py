"""The packed engine's scheduler, which adds concurrent batches and speculative decoding.

Each worker gets a new batch as soon as it finishes one, so no worker waits for another. Once few
tokens are pending, one batch uses all threads, which reads the weights only once per step.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Protocol

from gpiqa_ort.engine.block_manager import BlockManager
from gpiqa_ort.engine.interface import Completion, GenerationRequest, Throughput
from gpiqa_ort.engine.scheduler import BaseScheduler, ScheduledBatch, SequenceState
from gpiqa_ort.engine.speculation import NgramDrafter, StepCostModel

MIN_TOKENS_PER_WORKER = 6
_TARGET_STEP_TOKENS = 128  # a GEMM with this many rows is as efficient as a larger one

Drafts = Sequence[Sequence[int]]  # for each sequence of a batch, the tokens drafted after its last
_StepResult = tuple[dict[int, list[int]], float]  # the sampled tokens, and the seconds taken


class ConcurrentRunner(Protocol):
    """Up to `worker_count` threads may call `run_batch` at once, for distinct sequences."""

    min_sequence_count: int  # the lowest limit on running sequences, which only memory overrides
    max_sequence_count: int
    max_batch_tokens: int
    worker_count: int
    supports_speculation: bool  # False if the state of a rejected draft token can't be discarded

    def run_batch(self, batch: ScheduledBatch, drafts: Drafts) -> dict[int, list[int]]:
        """Return the sampled tokens of each prompt index whose last token is in `batch`.

        They are the token after that last token, and the token after each draft token.
        """

    def merge_workers(self) -> None:
        """Give all threads to one worker. No batch may be running."""

    def discard_tokens(self, token_count: int) -> None:
        """Exclude `token_count` unused draft tokens from the count of processed tokens."""


class PackedScheduler(BaseScheduler):
    def __init__(
        self,
        runner: ConcurrentRunner,
        block_manager: BlockManager,
        request: GenerationRequest,
        throughput: Throughput | None = None,
    ) -> None:
        super().__init__(block_manager, request, throughput)
        self._runner, self._block_manager = runner, block_manager
        self._drafter, self._cost_model = NgramDrafter(), StepCostModel()
        self._last_step_time = 0.0

    def __iter__(self) -> Iterator[dict[int, Completion]]:
        self._last_step_time = time.perf_counter()
        if self._runner.worker_count > 1:
            yield from self._run_on_workers()
        while True:
            self._append_slots_or_preempt()
            self._start_sequences()
            if not self._running:
                return
            batch, drafts = self._schedule_batch(self._running)
            yield self._accept_tokens(batch, drafts, *self._run_batch(batch, drafts))

    def _run_on_workers(self) -> Iterator[dict[int, Completion]]:
        """Run until too few tokens are pending, and then merge the workers."""
        steps: dict[Future[_StepResult], tuple[ScheduledBatch, Drafts]] = {}
        # `futures.wait` would lock the future of every worker in each step.
        done: SimpleQueue[Future[_StepResult]] = SimpleQueue()
        finished: list[dict[int, Completion]] = []
        with ThreadPoolExecutor(self._runner.worker_count) as executor:
            while True:
                for batch, drafts in self._schedule_workers(self._runner.worker_count - len(steps)):
                    future = executor.submit(self._run_batch, batch, drafts)
                    steps[future] = batch, drafts
                    future.add_done_callback(done.put)
                yield from finished  # only now, so that the workers don't wait for the consumer
                if not steps:
                    break
                finished = []
                while not finished or not done.empty():
                    future = done.get()
                    finished.append(self._accept_tokens(*steps.pop(future), *future.result()))
        if self._running:
            self._runner.merge_workers()
            self._cost_model = StepCostModel()

    def _schedule_workers(self, idle_worker_count: int) -> Iterator[tuple[ScheduledBatch, Drafts]]:
        """Yield up to `idle_worker_count` batches, or none if too few tokens are pending."""
        if not self._append_slots_or_preempt():
            return
        self._start_sequences()
        running, min_token_count = self._running, MIN_TOKENS_PER_WORKER * self._runner.worker_count
        if len(running) < min_token_count and (
            sum(sequence.pending_token_count for sequence in running) < min_token_count
        ):
            return
        idle_sequences = [sequence for sequence in running if not sequence.is_in_flight]
        while idle_worker_count and idle_sequences:
            batch, drafts = self._schedule_batch(idle_sequences)
            yield batch, drafts
            idle_worker_count, idle_sequences = idle_worker_count - 1, idle_sequences[len(batch) :]

    def _start_sequences(self) -> None:
        """Run only the sequences that fill the steps, because each one occupies KV cache.

        A running sequence adds one decoded token to a step, and prefill adds the other tokens in
        the proportion seen so far. Short replies therefore need few sequences.
        """
        runner, throughput = self._runner, self._throughput
        token_count = max(1, throughput.prefill_tokens + throughput.decode_tokens)
        target_count = (
            runner.worker_count * _TARGET_STEP_TOKENS * throughput.decode_tokens // token_count
        )
        limit = min(max(target_count, runner.min_sequence_count), runner.max_sequence_count)
        while self._start_next_sequence(limit):
            pass

    def _schedule_batch(
        self, idle_sequences: Sequence[SequenceState]
    ) -> tuple[ScheduledBatch, Drafts]:
        """Take the first of `idle_sequences`, up to one worker's share."""
        share = -(-len(self._running) // self._runner.worker_count)
        batch: list[tuple[SequenceState, int]] = []
        token_budget = self._runner.max_batch_tokens
        for sequence in idle_sequences[:share]:
            count = min(sequence.pending_token_count, token_budget)
            batch.append((sequence, count))
            sequence.is_in_flight = True
            token_budget -= count
            if not token_budget:
                break
        return batch, self._propose_drafts(batch)

    def _propose_drafts(self, batch: ScheduledBatch) -> Drafts:
        if not self._runner.supports_speculation or not _is_decoding(batch):
            return [()] * len(batch)
        fixed_cost = self._cost_model.estimate_fixed_cost()
        sequences = [sequence for sequence, _ in batch]
        if not self._drafter.can_reduce_cost(len(batch), fixed_cost):
            self._drafter.observe_sequence(sequences[0])
            return [()] * len(batch)
        # Drafts use only allocated blocks, so they never cause a preemption.
        max_lengths = [
            min(
                self._block_manager.count_spare_slots(sequence),
                sequence.prompt.max_new_tokens - len(sequence.output_tokens) - 1,
                self._runner.max_batch_tokens // len(batch) - 1,
            )
            for sequence in sequences
        ]
        return self._drafter.propose_drafts(sequences, max_lengths, fixed_cost)

    def _run_batch(self, batch: ScheduledBatch, drafts: Drafts) -> _StepResult:
        start_time = time.perf_counter()
        return self._runner.run_batch(batch, drafts), time.perf_counter() - start_time

    def _accept_tokens(
        self, batch: ScheduledBatch, drafts: Drafts, sampled: dict[int, list[int]], seconds: float
    ) -> dict[int, Completion]:
        """Keep each sequence's sampled tokens up to the first that differs from its draft."""
        row_count = 0
        for (sequence, count), draft in zip(batch, drafts, strict=True):
            sequence.is_in_flight = False
            row_count += count + len(draft)
            for index, token_id in enumerate(draft):
                if sampled[sequence.prompt_index][index] != token_id:
                    del sampled[sequence.prompt_index][index + 1 :]
                    break
        if _is_decoding(batch):
            self._cost_model.add_step(row_count, seconds)
        # Concurrent steps overlap, so each is charged the time since the previous one finished.
        start_time, self._last_step_time = self._last_step_time, time.perf_counter()
        completions, used_count = self._finish_step(
            batch, sampled, self._last_step_time - start_time
        )
        self._runner.discard_tokens(row_count - used_count)
        for prompt_index in completions:
            self._drafter.remove_sequence(prompt_index)
        return completions


def _is_decoding(batch: ScheduledBatch) -> bool:
    return all(sequence.pending_token_count == 1 for sequence, _ in batch)
