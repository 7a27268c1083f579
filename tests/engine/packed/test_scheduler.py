"""Concurrent batches and speculative decoding, with a mock model."""

import itertools
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.engine.block_manager import BlockManager, count_blocks
from gpiqa_ort.engine.interface import GenerationRequest, Prompt, SamplingParams, Throughput
from gpiqa_ort.engine.packed.scheduler import PackedScheduler
from gpiqa_ort.engine.speculation import StepCostModel
from tests.engine.test_block_manager import expand_slot_ranges
from tests.engine.test_scheduler import STOP_ID, collect_completions, generate_reference

BLOCK_SIZE = 5
PROMPT_SPECS = st.lists(
    st.tuples(st.lists(st.integers(1, 3), min_size=1, max_size=20), st.integers(1, 30)),
    min_size=1,
    max_size=20,
)


def compute_next_token(context, uniform):
    """Mostly periodic, so that drafts are both accepted and rejected."""
    return context[-3:][0] if uniform < 0.7 else (hash(tuple(context)) + int(1000 * uniform)) % 9


class MockRunner:
    """Its KV cache stores token ids, so a wrong or stale slot changes the completion."""

    min_sequence_count, max_sequence_count = 12, 16

    def __init__(self, block_manager, worker_count, max_batch_tokens, supports_speculation):
        self.block_manager, self.kv_cache = block_manager, {}
        self.worker_count, self.max_batch_tokens = worker_count, max_batch_tokens
        self.supports_speculation = supports_speculation
        self.row_counts, self.draft_counts, self.discarded_count = [], [], 0

    def run_batch(self, batch, drafts):
        sampled, row_count = {}, 0
        for (sequence, count), draft in zip(batch, drafts, strict=True):
            tokens = [*sequence.tokens[: sequence.computed_token_count + count], *draft]
            assert len(tokens) < len(sequence.prompt.tokens) + sequence.prompt.max_new_tokens
            slots = expand_slot_ranges(
                self.block_manager.assign_slots(sequence, count + len(draft))
            )
            for position in range(sequence.computed_token_count, len(tokens)):
                self.kv_cache[slots[position]] = tokens[position]
            context = [self.kv_cache[slot] for slot in slots]
            assert context == tokens
            if count == sequence.pending_token_count:
                sampled[sequence.prompt_index] = [
                    compute_next_token(
                        context[: len(sequence.tokens) + offset], sequence.peek_uniform(offset)
                    )
                    for offset in range(len(draft) + 1)
                ]
            row_count += count + len(draft)
        assert 1 <= row_count <= self.max_batch_tokens
        self.row_counts.append(row_count)
        self.draft_counts.append(sum(map(len, drafts)))
        return sampled

    def merge_workers(self):
        self.worker_count = 1

    def discard_tokens(self, token_count):
        self.discarded_count += token_count


@pytest.fixture(autouse=True, scope="module")
def use_constant_step_cost():
    with mock.patch.object(StepCostModel, "estimate_fixed_cost", return_value=16):
        yield


def make_prompts(prompt_specs):
    return [
        Prompt(np.int32(tokens), max_new_tokens, (index,))
        for index, (tokens, max_new_tokens) in enumerate(prompt_specs)
    ]


def make_scheduler(request, block_count, runner_options, throughput=None, runner_type=MockRunner):
    block_manager = BlockManager(block_count, 0, BLOCK_SIZE)
    runner = runner_type(block_manager, *runner_options)
    return PackedScheduler(runner, block_manager, request, throughput), runner


@given(
    PROMPT_SPECS,
    st.sampled_from([0, 3, 20, 40, 200]),
    st.tuples(st.integers(1, 3), st.sampled_from([1, 7, 50]), st.booleans()),
    st.integers(0, 20),
)
def test_completions_match_sequential_generation_with_preemption_and_resume(
    prompt_specs, extra_blocks, runner_options, interrupt_step
):
    prompts = make_prompts(prompt_specs)
    max_length = max(len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts)
    limits = count_blocks(max_length, BLOCK_SIZE) + extra_blocks, runner_options
    expected = dict(enumerate(generate_reference(prompt, compute_next_token) for prompt in prompts))
    request = GenerationRequest(prompts, SamplingParams(), {STOP_ID})
    assert collect_completions(make_scheduler(request, *limits)[0]) == expected

    interrupted, _ = make_scheduler(request, *limits)
    collect_completions(itertools.islice(interrupted, interrupt_step))
    partial_outputs = interrupted.get_partial_outputs()
    resumed = GenerationRequest(prompts, SamplingParams(), {STOP_ID}, None, partial_outputs)
    assert collect_completions(make_scheduler(resumed, *limits)[0]) == expected


def test_speculation_saves_steps_and_counts_only_accepted_tokens():
    prompts = make_prompts([([1, 2, 3] * 4, 200), ([3, 2, 1] * 4, 200)])
    request = GenerationRequest(prompts, SamplingParams(), (), lambda tokens: len(tokens) == 151)
    runners = []
    for supports_speculation in (False, True):
        throughput = Throughput()
        scheduler, runner = make_scheduler(request, 99, (1, 50, supports_speculation), throughput)
        completions = collect_completions(scheduler)
        assert [len(completion.tokens) for completion in completions.values()] == [151, 151]
        assert (throughput.prefill_tokens, throughput.decode_tokens) == (24, 300)
        assert sum(runner.row_counts) - runner.discarded_count == 324
        runners.append(runner)
    plain, speculative = runners
    assert not any(plain.draft_counts)
    assert len(speculative.row_counts) < len(plain.row_counts)
    assert speculative.discarded_count


@pytest.mark.parametrize(("max_new_tokens", "expected_count"), [(1, 4), (40, 16)])
def test_only_long_replies_raise_the_running_sequence_count(max_new_tokens, expected_count):
    class CountingRunner(MockRunner):
        min_sequence_count, peak_count = 4, 0

        def run_batch(self, batch, drafts):
            self.peak_count = max(self.peak_count, len(self.block_manager._block_tables))
            return super().run_batch(batch, drafts)

    request = GenerationRequest(make_prompts([([1] * 20, max_new_tokens)] * 20), SamplingParams())
    scheduler, runner = make_scheduler(request, 999, (1, 50, False), runner_type=CountingRunner)
    assert len(collect_completions(scheduler)) == 20
    assert runner.peak_count == expected_count


def test_error_in_worker_reaches_consumer():
    class FailingRunner(MockRunner):
        def run_batch(self, batch, drafts):
            raise MemoryError

    request = GenerationRequest(make_prompts([([1, 2], 30)] * 16), SamplingParams())
    scheduler, _ = make_scheduler(request, 999, (2, 50, False), runner_type=FailingRunner)
    with pytest.raises(MemoryError):
        collect_completions(scheduler)


def test_worker_does_not_wait_for_slower_worker():
    class BlockingRunner(MockRunner):
        """The batch of prompt 0 returns only after other batches have taken several steps."""

        has_advanced = threading.Event()

        def run_batch(self, batch, drafts):
            if batch[0][0].prompt_index == 0:
                assert self.has_advanced.wait(timeout=60)
            elif len(self.row_counts) > 3:
                self.has_advanced.set()
            return super().run_batch(batch, drafts)

    request = GenerationRequest(make_prompts([([1, 2], 30)] * 16), SamplingParams())
    scheduler, runner = make_scheduler(request, 999, (2, 50, False), runner_type=BlockingRunner)
    assert len(collect_completions(scheduler)) == 16
    assert runner.worker_count == 1
