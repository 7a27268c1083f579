"""Runs on unlabelled text."""

import json

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.evaluation.run_reader import read_run
from gpiqa_ort.evaluation.sketches import compare_sketches
from gpiqa_ort.model.directory import open_graph
from tests.support import oracle
from tests.support.environment import TWO_CHOICES, read_records, run_gpiqa

DOCUMENT = "".join(f"Line {number}: pour the water into the cup.\n" for number in range(60))
PROMPTED = {"format": "prompted", "max_new_tokens": 1}


@pytest.fixture
def text_path(tmp_path):
    path = tmp_path / "manual_eng_latn.txt"
    path.write_text(DOCUMENT, "utf-8")
    return path


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("architecture", ["llama", "phi3"])  # the tokenizer of phi3 adds BOS
def test_every_token_is_scored_once_in_rolling_windows(
    model_factory, evaluate_model, text_path, architecture, engine
):
    model = model_factory.get_export(architecture)
    records = read_records(evaluate_model(model, None, text=text_path, engine=engine))
    assert "".join(record["solutions"][0] for record in records) == DOCUMENT
    assert {(record["collection"], record["language"]) for record in records} == {
        ("text", "eng_latn")
    }
    onnx_model = open_graph(model / "model.onnx")
    tokenizer, context_limit = onnx_model.load_tokenizer(), onnx_model.config.context_limit
    for record in records:
        [token_ids] = tokenizer.encode(record["solutions"])
        token_ids = token_ids if tokenizer.prefix else [tokenizer.start_id, *token_ids]
        windows = [(token_ids[: context_limit + 1], 1)]
        if (excess_count := len(token_ids) - 1 - context_limit) > 0:
            windows.append((token_ids[excess_count:], context_limit + 1 - excess_count))
        checkpoint = model_factory.get_checkpoint(architecture)
        expected = sum(oracle.compute_logprob(checkpoint, *window) for window in windows)
        assert record["scored_tokens"] == [len(token_ids) - 1]
        assert record["logprobs"] == [pytest.approx(expected, rel=1e-5)]
    assert max(record["scored_tokens"][0] for record in records) > context_limit


def test_text_does_not_change_the_items_beside_it_and_shards_merge(
    llama, evaluate_model, text_path, tmp_path
):
    separate = read_records(evaluate_model(llama)) + read_records(
        evaluate_model(llama, None, text=[text_path])
    )
    shards = [evaluate_model(llama, text=text_path, shard=f"{number}/2") for number in (1, 2)]
    assert read_records(gpiqa_ort.merge(shards, tmp_path / "merged")) == separate


def test_text_flag_repeats_and_bundles(llama, evaluate_model, text_path, tmp_path):
    other_path, archive = tmp_path / "a, b.jsonl", tmp_path / "bundle.zip"
    other_path.write_text(json.dumps({"text": "Guten Tag", "language": "deu_latn"}), "utf-8")
    run_gpiqa("bundle", llama, "--text", text_path, "--text", other_path, "--out", archive)
    bundled = read_run(evaluate_model(archive, None)["folder"]).records
    direct = read_run(evaluate_model(llama, None, text=[text_path, other_path])["folder"]).records
    assert bundled == direct and direct[-1].language == "deu_latn"
    assert not compare_sketches(bundled, direct).kl_sums.any()


@pytest.mark.parametrize("data", [None, TWO_CHOICES])
def test_prompted_format_rejects_text(llama, evaluate_model, text_path, tmp_path, data):
    with pytest.raises(GpiqaError, match="has no choices to ask about"):
        evaluate_model(llama, data, text=text_path, **PROMPTED)
    with pytest.raises(GpiqaError, match="has no choices to ask about"):
        gpiqa_ort.sweep(llama, data, tmp_path / "sweep", text=text_path, **PROMPTED)
    assert not (tmp_path / "sweep").exists()


def test_prompted_format_uses_the_labelled_items_of_a_bundle(
    llama, evaluate_model, text_path, tmp_path
):
    archive = gpiqa_ort.bundle(llama, TWO_CHOICES, tmp_path / "bundle.zip", text=text_path)["file"]
    assert read_records(evaluate_model(archive, None, **PROMPTED)) == read_records(
        evaluate_model(llama, **PROMPTED)
    )
