"""The packed engine's results are independent of batching, threads and preemption."""

import numpy as np
import pytest

from gpiqa_ort.engine.block_manager import BLOCK_SIZE
from gpiqa_ort.engine.interface import Request, SamplingParams, Throughput
from gpiqa_ort.engine.packed.engine import PackedEngine
from gpiqa_ort.engine.packed.runner import ResourceLimits
from gpiqa_ort.engine.speculation import NgramDrafter
from tests.engine.helpers import (
    COMMON_PREFIX,
    generate_completions,
    make_random_groups,
    make_random_prompts,
    open_engine,
    score_groups,
)
from tests.support import oracle
from tests.support.model_factory import VOCABULARY

MEMORY_BUDGET_BYTES = 1 << 30


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [("llama", "fp32"), ("llama", "int4"), ("llama", "int8"), ("gemma3", "int4"), ("gpt2", "int4")],
)
def test_scores_are_bit_identical_for_any_order_batch_or_thread_count(
    model_factory, architecture, precision
):
    model = open_engine(model_factory.get_export(architecture, precision))._model
    groups = make_random_groups(30)
    expected = [
        score_groups(PackedEngine(model, 1, MEMORY_BUDGET_BYTES), [group])[0] for group in groups
    ]
    for thread_count, memory_budget_bytes, max_batch_tokens in (
        (1, MEMORY_BUDGET_BYTES, 1),
        (2, MEMORY_BUDGET_BYTES, 150),
        (3, MEMORY_BUDGET_BYTES, 5000),
        (2, 30_000, 384),
    ):
        engine = PackedEngine(model, thread_count, memory_budget_bytes, max_batch_tokens)
        assert score_groups(engine, groups) == expected
        assert score_groups(engine, groups[::-1]) == expected[::-1]


def test_trie_larger_than_one_step_matches_plain_engine(model_factory):
    directory = model_factory.get_export("llama", max_position_embeddings=2048)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=1500, dtype=np.int32)
    groups = [[Request(tokens, 1490), Request(np.int32([*tokens[:900], 5, 6]), 900)]]
    expected = score_groups(open_engine(directory, engine="plain"), groups)
    oracle.assert_same_scores(score_groups(open_engine(directory), groups), expected)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_sampled_completion_is_independent_of_batch_and_preemption(model_factory, precision):
    engine = open_engine(model_factory.get_export("llama", precision))
    all_prompts = make_random_prompts(40, 100)

    def generate_with_limits(prompts, thread_count=1, block_count=10_000, **options):
        budget_bytes = block_count * BLOCK_SIZE * engine._model.bytes_per_slot
        engine._limits = ResourceLimits(thread_count, budget_bytes, 0, 7, 50)
        return generate_completions(engine, prompts, SamplingParams(0.8, 0.95), **options)

    unbatched = [generate_with_limits([prompt])[0] for prompt in all_prompts[:6]]
    batched = generate_with_limits(all_prompts, thread_count=3)
    assert batched[:6] == unbatched
    assert {completion.finish_reason for completion in batched} == {"eos", "limit"}
    for block_count in (4, 9):  # 4 blocks hold exactly one sequence of maximum length
        throughput = Throughput()
        assert generate_with_limits(all_prompts, 2, block_count, throughput=throughput) == batched
        assert throughput.evictions
    partial_outputs = {index: batched[index].tokens[:-1] for index in (3, 30)}
    assert generate_with_limits(all_prompts, partial_outputs=partial_outputs) == batched


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(0.8, 0.95)])
def test_speculation_changes_neither_completions_nor_token_counts(
    model_factory, monkeypatch, sampling
):
    engine = open_engine(model_factory.get_export("llama", "int4"))
    model, prompts = engine._model, make_random_prompts(6, 60)

    def generate_with_limits(block_count=10_000, **options):
        budget_bytes = block_count * BLOCK_SIZE * model.bytes_per_slot
        engine._limits = ResourceLimits(2, budget_bytes, 0, 7, 50)
        throughput, model.processed_token_count = Throughput(), 0
        completions = generate_completions(engine, prompts, sampling, throughput, **options)
        counts = model.processed_token_count, throughput.prefill_tokens, throughput.decode_tokens
        return completions, counts, throughput.evictions

    model.supports_speculation = False
    expected, expected_counts, _ = generate_with_limits()
    model.supports_speculation = True
    assert generate_with_limits() == (expected, expected_counts, 0)

    def propose_drafts(drafter, sequences, max_lengths, fixed_cost):
        """Return two correct tokens and then three arbitrary ones."""
        return [
            (expected[sequence.prompt_index].tokens[len(sequence.output_tokens) :][:2] + [5] * 3)[
                :max_length
            ]
            for sequence, max_length in zip(sequences, max_lengths, strict=True)
        ]

    monkeypatch.setattr(NgramDrafter, "propose_drafts", propose_drafts)
    assert generate_with_limits() == (expected, expected_counts, 0)
    completions, _, eviction_count = generate_with_limits(block_count=6)
    assert completions == expected and eviction_count
    partial_outputs = {index: expected[index].tokens[:-9] for index in (1, 4)}
    assert generate_with_limits(partial_outputs=partial_outputs)[0] == expected


def test_common_prompt_prefix_is_computed_once(llama):
    engine, prompts = open_engine(llama), make_random_prompts(10, 1)
    generate_completions(engine, prompts, SamplingParams())
    prompt_token_count = sum(len(prompt.tokens) for prompt in prompts)
    assert engine.processed_token_count == prompt_token_count - 9 * len(COMMON_PREFIX)
