"""The scheduler and the block manager, with a mock model."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.engine.block_manager import BlockManager, count_blocks
from gpiqa_ort.engine.interface import (
    Completion,
    GenerationRequest,
    Prompt,
    SamplingParams,
    Throughput,
)
from gpiqa_ort.engine.scheduler import Scheduler

BLOCK_SIZE = 3
STOP_ID = 0
PROMPT_SPECS = st.lists(
    st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 12)),
    min_size=1,
    max_size=8,
)


def compute_next_token(context, uniform):
    return (hash(tuple(context)) + int(1000 * uniform)) % 20


class MockRunner:
    """Its KV cache stores token ids, so a wrong slot changes the next token."""

    def __init__(self, block_manager, max_batch_tokens, max_chunk_tokens, max_sequence_count):
        self.block_manager, self.kv_cache = block_manager, {}
        self.max_batch_tokens, self.max_chunk_tokens = max_batch_tokens, max_chunk_tokens
        self.max_sequence_count = max_sequence_count

    def run_step(self, batch, uniforms):
        token_counts = [count for _, count in batch]
        assert len(batch) <= self.max_sequence_count
        assert sum(token_counts) <= self.max_batch_tokens
        assert 1 <= min(token_counts) <= max(token_counts) <= self.max_chunk_tokens
        next_tokens = {}
        for sequence, count in batch:
            ranges = self.block_manager.assign_slots(sequence, count)
            pairs = zip(ranges[::2], ranges[1::2], strict=True)
            slots = [first + offset for first, length in pairs for offset in range(length)]
            for position in range(sequence.computed_token_count, len(slots)):
                self.kv_cache[slots[position]] = sequence.tokens[position]
            if (index := sequence.prompt_index) in uniforms:
                context = [self.kv_cache[slot] for slot in slots]
                next_tokens[index] = compute_next_token(context, uniforms[index])
        return next_tokens


def make_scheduler(request, block_count=100, runner_limits=(99, 99, 99), throughput=None):
    block_manager = BlockManager(block_count, 0, BLOCK_SIZE)
    return Scheduler(MockRunner(block_manager, *runner_limits), block_manager, request, throughput)


def collect_completions(steps):
    return {index: completion for finished in steps for index, completion in finished.items()}


def generate_reference(prompt, compute_next_token=compute_next_token):
    rng, output_tokens = np.random.default_rng(prompt.seed), []
    while len(output_tokens) < prompt.max_new_tokens:
        token_id = compute_next_token(prompt.tokens.tolist() + output_tokens, rng.random())
        if token_id == STOP_ID:
            return Completion(output_tokens, "eos")
        output_tokens.append(token_id)
    return Completion(output_tokens, "limit")


@given(PROMPT_SPECS, st.integers(0, 6), st.tuples(*[st.integers(1, 9)] * 3), st.integers(0, 20))
def test_completions_match_sequential_generation_with_preemption_and_resume(
    prompt_specs, extra_blocks, runner_limits, interrupt_step
):
    prompts = [
        Prompt(np.int32(tokens), max_new_tokens, (index,))
        for index, (tokens, max_new_tokens) in enumerate(prompt_specs)
    ]
    max_length = max(len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts)
    limits = count_blocks(max_length, BLOCK_SIZE) + extra_blocks, runner_limits
    expected = dict(enumerate(map(generate_reference, prompts)))
    request = GenerationRequest(prompts, SamplingParams(), {STOP_ID})
    assert collect_completions(make_scheduler(request, *limits)) == expected

    interrupted = make_scheduler(request, *limits)
    collect_completions(itertools.islice(interrupted, interrupt_step))
    partial_outputs = interrupted.get_partial_outputs()
    resumed = GenerationRequest(prompts, SamplingParams(), {STOP_ID}, None, partial_outputs)
    assert collect_completions(make_scheduler(resumed, *limits)) == expected


@pytest.mark.parametrize(
    ("block_count", "expected_counts"), [(100, (4, 12, 0)), (3, (8, 11, 1))], ids=["large", "small"]
)
def test_throughput_counts_prefill_decode_and_preemptions(block_count, expected_counts):
    prompts = [Prompt(np.int32([1, 2]), 7, (index,)) for index in range(2)]
    throughput = Throughput()
    request = GenerationRequest(prompts, SamplingParams())
    collect_completions(make_scheduler(request, block_count, throughput=throughput))
    counts = throughput.prefill_tokens, throughput.decode_tokens, throughput.evictions
    assert counts == expected_counts


def test_stop_condition_finishes_sequence():
    prompts = [Prompt(np.int32([1]), 9, (0,))]
    request = GenerationRequest(prompts, SamplingParams(), (), lambda tokens: len(tokens) == 4)
    [completion] = collect_completions(make_scheduler(request)).values()
    assert (len(completion.tokens), completion.finish_reason) == (4, "text")
