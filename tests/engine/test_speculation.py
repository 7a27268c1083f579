"""N-gram drafts and the step cost model, with no model and no clock."""

import numpy as np
import pytest

from gpiqa_ort.engine.interface import Prompt
from gpiqa_ort.engine.scheduler import create_sequence
from gpiqa_ort.engine.speculation import MAX_DRAFT_TOKENS, NgramDrafter, StepCostModel

MEMORY_BOUND = 1e9  # a fixed cost at which every draft token is worthwhile
REPEATED_TOKENS = [*range(20), *range(10)]


def make_sequence(tokens, prompt_index=0):
    return create_sequence(prompt_index, Prompt(np.int32(tokens), 1, (0,)), [])


def propose_draft(tokens, fixed_cost=MEMORY_BOUND, max_length=3):
    return NgramDrafter().propose_drafts([make_sequence(tokens)], [max_length], fixed_cost)[0]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 4, 1, 5, 6, 7, 1], [5, 6, 7]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([0xD800, 2**21, 7, 8, 0xD800], [2**21, 7, 8]),
    ],
    ids=["one token", "no match", "longest", "latest", "periodic", "not code points"],
)
def test_draft_continues_latest_longest_match(tokens, expected):
    assert propose_draft(tokens) == expected


def test_draft_shrinks_to_nothing_as_step_becomes_compute_bound():
    lengths = [len(propose_draft(REPEATED_TOKENS, cost, 99)) for cost in (MEMORY_BOUND, 1, 0)]
    assert MAX_DRAFT_TOKENS == lengths[0] > lengths[1] > lengths[2] == 0


def test_large_batch_gets_no_drafts():
    sequences = [make_sequence(REPEATED_TOKENS, index) for index in range(24)]
    assert not any(NgramDrafter().propose_drafts(sequences, [9] * 24, 4))
    assert all(NgramDrafter().propose_drafts(sequences[:2], [9] * 2, 4))


@pytest.mark.parametrize("fixed_cost", [0, 0.5, 2, 16])
@pytest.mark.parametrize("sequence_count", [1, 3, 9, 70])
def test_cost_check_agrees_with_drafts_for_best_match(sequence_count, fixed_cost):
    sequences = [make_sequence(REPEATED_TOKENS, index) for index in range(sequence_count)]
    drafts = NgramDrafter().propose_drafts(sequences, [9] * sequence_count, fixed_cost)
    assert NgramDrafter().can_reduce_cost(sequence_count, fixed_cost) == any(drafts)


def test_observed_repetition_enables_drafts_in_large_batch():
    drafter, sequence = NgramDrafter(), make_sequence(REPEATED_TOKENS)
    assert not drafter.can_reduce_cost(16, 2)
    for position in range(10, 50):
        drafter.observe_sequence(sequence)
        sequence.tokens.append(position % 20)
    assert drafter.can_reduce_cost(16, 2)


def test_drafts_stop_after_rejections_and_resume_when_predictions_hold():
    drafter, sequence, rng = NgramDrafter(), make_sequence([0]), np.random.default_rng(0)

    def count_draft_tokens(new_tokens):
        token_count = 0
        for token_id in new_tokens:
            sequence.tokens.append(token_id)
            token_count += len(drafter.propose_drafts([sequence], [9], 1)[0])
        return token_count

    assert count_draft_tokens(rng.integers(3, size=1000).tolist())
    assert not count_draft_tokens(rng.integers(3, size=50).tolist())
    count_draft_tokens([*range(10, 20)] * 10)
    assert count_draft_tokens(range(10, 20)) >= 10


@pytest.mark.parametrize("fixed_cost", [0.6, 1.5, 9])
def test_cost_model_recovers_fixed_cost_despite_outliers(fixed_cost):
    cost_model = StepCostModel()
    for step, row_count in enumerate(np.random.default_rng(0).integers(1, 9, 60).tolist()):
        cost_model.add_step(row_count, 0.002 * (fixed_cost + row_count) + (step % 7 == 0))
    assert cost_model.estimate_fixed_cost() == pytest.approx(fixed_cost, abs=1e-6)


def test_single_sequence_still_drafts_after_slope_is_overestimated():
    cost_model = StepCostModel()
    for row_count in [1, 2] * 10:
        cost_model.add_step(row_count, row_count**4)
    assert propose_draft(REPEATED_TOKENS, cost_model.estimate_fixed_cost())
