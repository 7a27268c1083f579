"""The completion format: request encoding, truncation and metrics."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort import GpiqaError
from gpiqa_ort.evaluation.completion import (
    ScoringRequest,
    encode_requests,
    normalize_scores,
    select_best_choice,
)
from gpiqa_ort.model.config import ModelConfig
from tests.support import oracle
from tests.support.environment import edit_json, make_item, read_logprobs, read_records
from tests.support.tokenizer_files import load_tokenizer


@pytest.fixture(scope="module")
def byte_level_tokenizer(model_factory):
    return load_tokenizer(model_factory.get_checkpoint("llama"))


@pytest.fixture(scope="module")
def bos_tokenizer(model_factory):
    return load_tokenizer(model_factory.get_checkpoint("phi3"))


def encode_pair(tokenizer, context, continuation):
    config = ModelConfig(512, False, None, None, None, ())
    [encoded] = encode_requests(
        [ScoringRequest(context, [continuation], "request")], tokenizer, config
    )
    [request] = encoded.requests
    return request.tokens[: request.start].tolist(), request.tokens[request.start :].tolist()


def test_token_spanning_context_boundary_is_scored_and_counted(llama_copy, evaluate_model):
    vocabulary = {
        token: token_id
        for token_id, token in enumerate(["<s>", "</s>", *"Answer: CD", ": ", ": C"])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(":", " "), (": ", "C")]))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(llama_copy / "tokenizer.json"))
    context, scored_ids = encode_pair(load_tokenizer(llama_copy), "Answer:", " C")
    assert (backend.decode(context), backend.decode(scored_ids)) == ("Answer", ": C")
    items = [make_item("Answer:", "C", "D"), make_item("Answer", "C", "D")]
    assert evaluate_model(llama_copy, items)["counts"]["straddled"] == 1


def test_sentencepiece_adds_no_extra_space(bos_tokenizer, model_factory):
    context, scored_ids = encode_pair(bos_tokenizer, "Boil the", " answer")
    _, reference_tokenizer = oracle.load_reference_model(model_factory.get_checkpoint("phi3"))
    assert context + scored_ids == reference_tokenizer.encode("Boil the answer")
    assert len(scored_ids) == 1


def test_trailing_context_space_moves_to_continuation(byte_level_tokenizer, bos_tokenizer):
    for tokenizer in (byte_level_tokenizer, bos_tokenizer):
        assert encode_pair(tokenizer, "Boil the ", "egg") == encode_pair(
            tokenizer, "Boil the", " egg"
        )


def test_bos_is_added_once_and_only_if_tokenizer_declares_it(byte_level_tokenizer, bos_tokenizer):
    for prompt in ("Boil", "", "<s>Boil"):
        context, scored_ids = encode_pair(bos_tokenizer, prompt, " it")
        assert context[0] == 0 and (context + scored_ids).count(0) == 1
    assert 0 not in encode_pair(byte_level_tokenizer, "Boil", " it")[0]
    assert (
        encode_pair(byte_level_tokenizer, "", " it")[0]
        == encode_pair(byte_level_tokenizer, " \n", " it")[0]
        == [0]
    )


def test_appended_eos_is_not_scored(llama_copy, llama, evaluate_model):
    backend = tokenizers.Tokenizer.from_file(str(llama_copy / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    backend.save(str(llama_copy / "tokenizer.json"))
    edit_json(llama_copy / "tokenizer_config.json", add_eos_token=True)
    assert read_logprobs(evaluate_model(llama_copy)) == read_logprobs(evaluate_model(llama))


@given(st.text(max_size=30), st.text(min_size=1, max_size=30))
def test_scored_tokens_decode_to_full_continuation(byte_level_tokenizer, context, solution):
    context_ids, scored_ids = encode_pair(byte_level_tokenizer, context, f" {solution}")
    assert context_ids and byte_level_tokenizer.decode(scored_ids, skip_special=False).endswith(
        f" {solution}"
    )


def test_empty_continuation_raises(byte_level_tokenizer):
    with pytest.raises(GpiqaError, match="takes 0 tokens"):
        encode_pair(byte_level_tokenizer, "Boil the", "")


def test_nested_context_limit_left_truncates_prompts(
    llama_copy, model_factory, evaluate_model, byte_level_tokenizer
):
    config = json.loads((llama_copy / "config.json").read_bytes())
    del config["max_position_embeddings"]
    config["text_config"] = {"max_position_embeddings": 64}
    (llama_copy / "config.json").write_text(json.dumps(config), "utf-8")
    prompt = "the" + " the" * 68
    result = evaluate_model(
        llama_copy, [make_item(prompt, "answer", "is"), make_item("short", "x", "y")]
    )
    assert result["counts"]["cut"] == 1 and "context:64" in result["signature"]
    [token_ids] = byte_level_tokenizer.encode([prompt + " answer"])
    oracle.assert_same_scores(
        read_logprobs(result)[0][0],
        oracle.compute_logprob(model_factory.get_checkpoint("llama"), token_ids[-65:], 64),
    )
    with pytest.raises(GpiqaError, match=r"item 1 .*a solution takes 65 tokens"):
        evaluate_model(
            llama_copy, [make_item("short", "x", "y"), make_item("long", "the" + " the" * 64, "y")]
        )


def test_completion_format_ignores_chat_template(llama, llama_copy, evaluate_model):
    (llama_copy / "chat_template.jinja").unlink()
    assert read_records(evaluate_model(llama_copy)) == read_records(evaluate_model(llama))


def test_token_id_outside_vocabulary_raises(llama_copy, evaluate_model):
    content = json.loads((llama_copy / "tokenizer.json").read_bytes())
    content["model"]["vocab"]["x"] = 5000
    edit_json(llama_copy / "tokenizer.json", model=content["model"])
    with pytest.raises(GpiqaError, match="outside the model's 640"):
        evaluate_model(llama_copy, [make_item("x", "a", "b")])


def test_metrics_normalize_by_length_and_ties_select_first_choice():
    solutions, logprobs = ["日本", "abcd", "a"], [-6.0, -6.0, -5.0]
    predictions = {
        metric: select_best_choice(normalize_scores(solutions, logprobs, metric))
        for metric in ("acc_bytes", "acc_norm", "acc")
    }
    assert predictions == {"acc_bytes": 0, "acc_norm": 1, "acc": 2}
    assert select_best_choice([-2.0, -1.0, -1.0]) == 1
