"""The folds and top tokens that engines return, compared with NumPy on full logits."""

import shutil

import numpy as np
import pytest
from onnxruntime import quantization

from gpiqa_ort.engine.folding import compute_context_keys, get_block_signs
from gpiqa_ort.engine.interface import Distributions, Request
from gpiqa_ort.engine.packed.engine import PackedEngine
from tests.engine.helpers import make_random_groups, open_engine, score_groups
from tests.support import graphs
from tests.support.sketches import compute_reference_logits, fold_logits


def score_with_distributions(engine, groups):
    """Return the log-probs of each group, and the distributions of all requests in input order."""
    scores = {}
    for batch in engine.score(groups, with_distributions=True):
        scores |= batch
    ordered = [scores[index] for index in range(len(groups))]
    return (
        [[score.logprob for score in group] for group in ordered],
        Distributions.concatenate([score.distributions for group in ordered for score in group]),
    )


def make_groups():
    """Include a repeated choice, a choice that is a prefix of another, and unequal starts."""
    tokens = np.arange(40, 60, dtype=np.int32)
    requests = [Request(tokens, 9), Request(tokens, 9), Request(tokens[:12], 4)]
    return [*make_random_groups(4), [*requests, Request(np.int32([*tokens, 7]), 15)]]


def assert_matches_logits(engine, groups, logits):
    logprobs, actual = score_with_distributions(engine, groups)
    keys = compute_context_keys([request for group in groups for request in group])
    expected = fold_logits(logits, get_block_signs(keys, logits.shape[1]))
    np.testing.assert_allclose(actual.folds, expected, atol=2e-5)
    assert actual.top_token_ids.tolist() == logits.argmax(axis=1).tolist()
    assert logprobs == score_groups(engine, groups)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])  # Gemma 2 caps its logits
@pytest.mark.parametrize("mode", ["packed", "shared prefixes", "batched", "chunked"])
def test_distributions_match_reference_and_leave_logprobs_unchanged(
    model_factory, architecture, mode
):
    directory, groups = model_factory.get_export(architecture), make_groups()
    engine_name = mode if mode in {"packed", "batched"} else "plain"
    engine = open_engine(directory, engine="auto" if mode == "packed" else engine_name)
    assert engine.name == engine_name
    if mode == "chunked":
        engine.max_batch_tokens = 7
    assert_matches_logits(engine, groups, compute_reference_logits(directory, groups))


def test_last_position_logits_give_the_same_distributions(llama, llama_copy):
    with graphs.edit_model(llama_copy) as model:
        for name, value in {"starts": -1, "ends": 2**31, "axes": 1}.items():
            graphs.add_initializer(model, name, np.int64([value]))
        graphs.append_to_logits(model, "Slice", "starts", "ends", "axes")
        model.graph.output[0].type.tensor_type.ClearField("shape")
    engine, groups = open_engine(llama_copy, engine="plain"), make_groups()
    assert engine._decoder.last_logits_only
    assert_matches_logits(engine, groups, compute_reference_logits(llama, groups))


@pytest.mark.parametrize("has_cache", [True, False])
def test_dynamic_int8_distributions_are_those_of_generation(model_factory, tmp_path, has_cache):
    source = model_factory.get_optimum_export("llama", cache=has_cache)
    directory = shutil.copytree(source, tmp_path / "model")
    quantization.quantize_dynamic(directory / "model.onnx", directory / "model.onnx")
    engine, tokens = open_engine(directory, engine="plain"), np.int32([5, 6, 7, 40, 300, 9])
    rows, cache = [], None
    for end in range(2, len(tokens)):
        logits, cache = engine.run_forward(tokens[cache.length if cache else 0 : end], cache)
        rows.append(logits.numpy()[0, -1].copy())
    assert_matches_logits(engine, [[Request(tokens, 2)]], np.array(rows))


def test_packed_distributions_are_bit_identical_for_any_batch_or_thread_count(model_factory):
    model = open_engine(model_factory.get_export("llama", "int4"))._model
    groups = make_random_groups(30)
    expected = Distributions.concatenate(
        [score_with_distributions(PackedEngine(model, 1, 1 << 30), [group])[1] for group in groups]
    )
    for engine_arguments in [(2, 1 << 30, 150), (3, 1 << 30, 5000), (2, 30_000, 384)]:
        _, actual = score_with_distributions(PackedEngine(model, *engine_arguments), groups)
        assert actual.folds.tobytes() == expected.folds.tobytes()
        assert actual.top_token_ids.tolist() == expected.top_token_ids.tolist()


@pytest.mark.parametrize("engine_name", ["auto", "batched", "plain"])
def test_distributions_are_computed_only_on_request(llama, engine_name):
    [batch] = open_engine(llama, engine=engine_name).score(make_random_groups(1))
    assert [score.distributions for score in batch[0]] == [None] * 3
