"""The matrix in docs/models.md: each architecture and exporter, compared with transformers."""

import numpy as np
import pytest

from gpiqa_ort.kernels import get_instruction_sets
from gpiqa_ort.model.session import ORT_VERSION
from tests.support.environment import read_logprobs
from tests.support.oracle import assert_same_replies, assert_same_scores, compute_logprobs

PACKED_ARCHITECTURES = [
    "llama",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3",
    "phi3",
    "gpt2",
    "neox",
    "ragged",
]
MATRIX = [
    *(
        (name, factory_method)
        for name in [*PACKED_ARCHITECTURES, "phi3-longrope", "bloom"]
        for factory_method in ("get_export", "get_optimum_export")
    ),
    *(
        (name, "get_genai_export")
        for name in (
            "llama",
            "qwen3",
            "gemma2",
            "gemma3",
            "phi3-unwindowed",
            "phi3-longrope",
            "lfm2",
        )
    ),
]


@pytest.mark.parametrize(("name", "factory_method"), MATRIX)
def test_both_formats_on_both_engines_match_transformers(
    model_factory, evaluate_model, name, factory_method
):
    if (
        factory_method == "get_genai_export"
        and name in {"gemma2", "gemma3", "lfm2"}
        and ORT_VERSION < (1, 32)
    ):
        pytest.skip("the builder emits operators that this ONNX Runtime version cannot load")
    model, checkpoint = (
        getattr(model_factory, factory_method)(name),
        model_factory.get_checkpoint(name),
    )
    expected = compute_logprobs(checkpoint)
    for engine in ("auto", "plain"):
        result = evaluate_model(model, engine=engine)
        is_packed = engine == "auto" and name != "bloom"
        assert result["engine"] == ("packed" if is_packed else "plain"), result["warnings"]
        assert is_packed or engine == "plain" or "plain engine" in result["warnings"][0]
        assert_same_scores(read_logprobs(result), expected)
        assert_same_replies(evaluate_model, model, checkpoint, engine=engine)


@pytest.mark.parametrize("kernels", [isa.name for isa in get_instruction_sets()])
@pytest.mark.parametrize("name", ["gemma2", "ragged"])
def test_every_instruction_set_matches_transformers(model_factory, evaluate_model, name, kernels):
    result = evaluate_model(model_factory.get_export(name), kernels=kernels)
    assert (result["engine"], result["instruction_set"]) == ("packed", kernels)
    assert_same_scores(read_logprobs(result), compute_logprobs(model_factory.get_checkpoint(name)))
    assert_same_replies(
        evaluate_model,
        model_factory.get_export(name),
        model_factory.get_checkpoint(name),
        kernels=kernels,
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("llama", "int8"),
        *((name, "int4") for name in ("llama", "gemma3", "phi3", "gpt2", "neox", "ragged")),
    ],
)
def test_quantized_export_matches_between_engines(model_factory, evaluate_model, name, precision):
    model = model_factory.get_export(name, precision)
    packed, plain = evaluate_model(model), evaluate_model(model, engine="plain")
    assert packed["engine"] == "packed", packed["warnings"]
    reference_logprobs = np.array(compute_logprobs(model_factory.get_checkpoint(name)))
    engine_difference = np.abs(np.subtract(read_logprobs(packed), read_logprobs(plain))).mean()
    assert engine_difference < 0.5 * np.abs(read_logprobs(plain) - reference_logprobs).mean()


def test_genai_int4_export_matches_between_engines(model_factory, evaluate_model):
    model = model_factory.get_genai_export("llama", "int4")
    packed, plain = evaluate_model(model), evaluate_model(model, engine="plain")
    assert (packed["engine"], packed["model"]["precision"]) == ("packed", "int4")
    assert np.abs(np.subtract(read_logprobs(packed), read_logprobs(plain))).mean() < 0.1


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "neox", "bloom"])
def test_fp16_export_is_within_tolerance(model_factory, evaluate_model, name):
    result = evaluate_model(model_factory.get_export(name, "fp16"))
    engine = "plain" if name == "bloom" else "packed"
    assert (result["engine"], result["model"]["precision"]) == (engine, "fp16"), result["warnings"]
    expected = compute_logprobs(model_factory.get_checkpoint(name))
    np.testing.assert_allclose(read_logprobs(result), expected, rtol=3e-3, atol=0.03)
