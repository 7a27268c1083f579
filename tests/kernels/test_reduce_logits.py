"""Compare gpiqa.ReduceLogits with NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.kernels import get_instruction_sets
from tests.support.ops import compute_log_softmax, compute_sampling_distribution, run_op
from tests.support.sketches import fold_logits

pytestmark = pytest.mark.parametrize("isa", get_instruction_sets(), ids=lambda isa: isa.name)
GREEDY = (0, 1, 0)  # temperature, top_p, top_k


def reduce_logits(
    isa, logits, targets=(), sampling_params=GREEDY, uniform_samples=(), softcap=0.0, block_signs=()
):
    inputs = [
        logits,
        np.int32(targets).reshape(-1, 2),
        np.float64(sampling_params),
        np.float64(uniform_samples),
        np.float32(block_signs),
    ]
    return run_op("ReduceLogits", inputs, {"isa": isa.index, "softcap": softcap})


@given(
    st.integers(0, 2**32), st.integers(1, 700) | st.just(50257), st.sampled_from([0.0, 5.0, 30.0])
)
def test_logprobs_and_greedy_token_match_numpy(isa, seed, vocab_size, softcap):
    rng = np.random.default_rng(seed)
    logits = 4 * rng.standard_normal((4, vocab_size), np.float32)
    targets = np.stack([np.sort(rng.integers(4, size=6)), rng.integers(vocab_size, size=6)], 1)
    logprobs, token_ids, _ = reduce_logits(isa, logits, targets, softcap=softcap)
    capped = softcap * np.tanh(logits.astype(float) / softcap) if softcap else logits
    expected = compute_log_softmax(capped)
    np.testing.assert_allclose(logprobs, expected[tuple(targets.T)], atol=1e-5)
    np.testing.assert_allclose(expected[range(4), token_ids], expected.max(1), atol=1e-5)


@given(st.integers(0, 2**32), st.integers(1, 700) | st.just(50257), st.sampled_from([0.0, 5.0]))
def test_folds_match_numpy_and_leave_other_outputs_unchanged(isa, seed, vocab_size, softcap):
    rng = np.random.default_rng(seed)
    logits = 4 * rng.standard_normal((3, vocab_size), np.float32)
    logits[0, 1::3] = -np.inf
    targets, block_signs = (
        [(0, 0), (2, vocab_size - 1)],
        rng.choice([-1, 1], (3, -(-vocab_size // 256))),
    )
    *expected_outputs, no_folds = reduce_logits(isa, logits, targets, softcap=softcap)
    *outputs, folds = reduce_logits(isa, logits, targets, softcap=softcap, block_signs=block_signs)
    capped = softcap * np.tanh(logits.astype(float) / softcap) if softcap else logits
    np.testing.assert_allclose(folds, fold_logits(capped, block_signs), atol=2e-6)
    np.testing.assert_equal(outputs, expected_outputs)
    assert not no_folds.size


def test_greedy_tie_selects_lowest_token_id(isa):
    logits = np.zeros((1, 600), np.float32)
    logits[0, [300, 590]] = 1
    assert reduce_logits(isa, logits)[1] == [300]


@pytest.mark.parametrize("sampling_params", [GREEDY, (0.8, 0.95, 0)])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_logit_returns_nan_and_invalid_token_id(isa, sampling_params, non_finite):
    logits = np.zeros((2, 100), np.float32)
    logits[1, 57] = non_finite
    logprobs, token_ids, _ = reduce_logits(
        isa, logits, [(0, 0), (1, 0)], sampling_params, [0.5, 0.5]
    )
    assert np.isnan(logprobs).tolist() == (token_ids == -1).tolist() == [False, True]


@given(
    st.integers(0, 2**32),
    st.integers(1, 3000),
    st.tuples(
        st.sampled_from([0.05, 0.8, 3]),
        st.sampled_from([0.01, 0.6, 0.95, 1]),
        st.sampled_from([0, 1, 50]),
    ),
)
def test_stratified_samples_match_reference_distribution(isa, seed, vocab_size, sampling_params):
    sample_count = 200
    logits = 3 * np.random.default_rng(seed).standard_normal(vocab_size, np.float32)
    uniform_samples = (np.arange(sample_count) + 0.5) / sample_count
    _, token_ids, _ = reduce_logits(
        isa, np.tile(logits, (sample_count, 1)), (), sampling_params, uniform_samples
    )
    expected = compute_sampling_distribution(logits, *sampling_params)
    assert expected[token_ids].all()
    actual = np.bincount(token_ids, minlength=vocab_size) / sample_count
    np.testing.assert_allclose(actual.cumsum(), expected.cumsum(), atol=0.5 / sample_count + 1e-4)
