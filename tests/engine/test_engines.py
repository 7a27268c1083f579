"""Behaviour that every engine must have."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from gpiqa_ort.engine.interface import Prompt, Request, SamplingParams
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.packed.model import PackedModel
from gpiqa_ort.model.decoder import Decoder
from tests.engine.helpers import (
    EOS_ID,
    compute_reference_logprobs,
    generate_completions,
    make_random_groups,
    open_engine,
    score_groups,
)
from tests.support import graphs, oracle
from tests.support.model_factory import VOCABULARY
from tests.support.ops import compute_sampling_distribution

pytestmark = pytest.mark.parametrize("engine_name", ["auto", "batched", "plain"])


@pytest.mark.parametrize("export_method", ["get_export", "get_optimum_export", "get_genai_export"])
def test_scores_match_reference_and_choices_are_independent(
    model_factory, engine_name, export_method
):
    engine = open_engine(getattr(model_factory, export_method)("llama"), engine=engine_name)
    groups = make_random_groups(9)
    expected = [
        compute_reference_logprobs(model_factory.get_checkpoint("llama"), group) for group in groups
    ]
    oracle.assert_same_scores(score_groups(engine, groups), expected)
    oracle.assert_same_scores(score_groups(engine, groups[::-1][:4]), expected[::-1][:4])
    edited_groups = [
        [Request(np.int32([*first.tokens[: first.start], 9, 9]), first.start), second]
        for first, second, _ in groups
    ]
    oracle.assert_same_scores(
        [logprobs[1] for logprobs in score_groups(engine, edited_groups)],
        [logprobs[1] for logprobs in expected],
    )


def test_choices_are_independent_with_position_ids_and_attention_bias(
    model_factory, llama_copy, engine_name
):
    graphs.add_position_and_bias_inputs(llama_copy)
    engine = open_engine(llama_copy, engine=engine_name)
    context, choice_b = [5, 6, 7, 8, 9], [30, 31, 32]
    choice_b_logprobs = []
    for choice_a in ([20, 21, 22], [400, 401, 402, 403]):
        group = [Request(np.int32(context + ids), len(context)) for ids in (choice_a, choice_b)]
        [actual] = score_groups(engine, [group])
        oracle.assert_same_scores(
            actual, compute_reference_logprobs(model_factory.get_checkpoint("llama"), group)
        )
        choice_b_logprobs.append(actual[1])
    assert choice_b_logprobs[0] == choice_b_logprobs[1]


def test_context_is_computed_once_for_all_choices(llama, engine_name):
    engine = open_engine(llama, engine=engine_name)
    group = [Request(np.int32([*range(20), token_id, 7, 8]), 20) for token_id in (30, 31)]
    score_groups(engine, [group])
    assert 24 <= engine.processed_token_count <= 26


def test_logits_of_each_call_fit_memory_budget(model_factory, engine_name, monkeypatch):
    vocabulary_size, budget_bytes = 262_144, 128 << 20
    config = {"vocab_size": vocabulary_size, "max_position_embeddings": 1024}
    engine, row_counts = (
        open_engine(model_factory.get_export("llama", **config), engine=engine_name),
        [],
    )
    target_class, method_name, count_rows = {
        "auto": (PackedModel, "reduce_logits", len),
        "batched": (LogitsReducer, "score_targets", lambda logits: logits.shape()[1]),
        "plain": (Decoder, "forward", np.size),
    }[engine_name]
    original_method = getattr(target_class, method_name)

    def record_row_count(self, inputs, *arguments, **options):
        row_counts.append(count_rows(inputs))
        return original_method(self, inputs, *arguments, **options)

    monkeypatch.setattr(target_class, method_name, record_row_count)
    rng = np.random.default_rng(0)
    groups = [
        [Request(rng.integers(vocabulary_size, size=length, dtype=np.int32), length - 60)]
        for length in [64] * 8 + [900]
    ]
    actual = score_groups(engine, groups)
    assert 4 * vocabulary_size * max(row_counts) <= budget_bytes
    for index in (0, 8):
        expected = compute_reference_logprobs(
            model_factory.get_checkpoint("llama", **config), groups[index]
        )
        oracle.assert_same_scores(actual[index], expected)


@pytest.mark.parametrize("sampling", [SamplingParams(0.8, 0.95), SamplingParams(1.5, 0.6, 12)])
def test_sampled_tokens_follow_reference_distribution(model_factory, llama, engine_name, sampling):
    tokens, sample_count = [5, 6, 7], 4000
    logits = oracle.load_reference_model(model_factory.get_checkpoint("llama"))[0](
        oracle.torch.tensor([tokens])
    ).logits[0, -1]
    probabilities = compute_sampling_distribution(
        logits.detach().numpy(), *dataclasses.astuple(sampling)
    )
    expected = sample_count * probabilities
    prompts = [Prompt(np.int32(tokens), 1, (0, index)) for index in range(sample_count)]
    completions = generate_completions(open_engine(llama, engine=engine_name), prompts, sampling)
    token_ids = [(completion.tokens or [EOS_ID])[0] for completion in completions]
    actual = np.bincount(token_ids, minlength=VOCABULARY)
    assert not actual[expected == 0].any()
    # The chi-squared test needs an expected count of at least 5 in each bin.
    bins = np.where(expected >= 5, np.arange(VOCABULARY), expected.argmax())
    binned_counts = (np.bincount(bins, counts)[np.unique(bins)] for counts in (actual, expected))
    assert stats.chisquare(*binned_counts).pvalue > 0.01
