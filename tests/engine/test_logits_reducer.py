"""The sampling graphs, against a NumPy sampler that sorts the whole vocabulary."""

import numpy as np
import pytest
from onnxruntime import OrtValue

from gpiqa_ort.engine.interface import SamplingParams
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.model.provider import Provider
from tests.support.ops import compute_sampling_distribution

SETTINGS = [(0.8, 0.95, 0), (1.0, 1.0, 0), (1.5, 0.6, 12), (1.0, 1.0, 3000), (1e-9, 0.5, 10**6)]


def sample_tokens(logits, sampling, uniforms):
    value = OrtValue.ortvalue_from_numpy(logits)
    return LogitsReducer(Provider()).sample_tokens(value, None, sampling, np.asarray(uniforms))


@pytest.mark.parametrize("vocabulary_size", [5, 5000])
@pytest.mark.parametrize("settings", SETTINGS)
def test_sampled_token_inverts_the_reference_cdf(vocabulary_size, settings):
    """The nucleus of a flat row exceeds the partial sort, and that of a peaked row does not."""
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(size=(60, vocabulary_size)) * rng.uniform(0.1, 6, (60, 1)))
    uniforms = rng.random(60)
    expected = [
        compute_sampling_distribution(row, *settings).cumsum().searchsorted(uniform, "right")
        for row, uniform in zip(logits, uniforms, strict=True)
    ]
    assert sample_tokens(logits, SamplingParams(*settings), uniforms).tolist() == expected


def test_extreme_uniforms_select_tokens_inside_the_nucleus():
    logits = np.full((2, 1000), -5, np.float16)
    logits[:, [300, 301, 700]] = 9  # the tokens that tie at the threshold are all kept
    tokens = sample_tokens(logits, SamplingParams(1.0, 0.1), [0, np.nextafter(1, 0)])
    assert tokens.tolist() == [300, 700]


@pytest.mark.parametrize("settings", [(0, 1.0, 0), *SETTINGS])
def test_row_that_is_not_finite_gives_minus_one(settings):
    logits = np.zeros((5, 3100), np.float32)
    logits[0, 7], logits[1, 7], logits[2], logits[3] = np.nan, np.inf, np.nan, -np.inf
    logits[4, 7], logits[4, 8] = -np.inf, 100
    tokens = sample_tokens(logits, SamplingParams(*settings), [0.5] * 5)
    assert tokens.tolist() == [-1, -1, -1, -1, 8]
