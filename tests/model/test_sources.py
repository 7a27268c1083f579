"""Resolution of a model argument to a checkpoint or an ONNX graph, and the export cache."""

import importlib.util
import json
import shutil
from pathlib import Path

import onnx
import pytest
import safetensors.numpy

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.inputs import exports
from tests.support import oracle
from tests.support.environment import (
    FOUR_CHOICES,
    ROOT,
    TWO_CHOICES,
    edit_json,
    read_logprobs,
    read_records,
)
from tests.support.subprocesses import run_in_process


@pytest.fixture(autouse=True)
def export_calls(monkeypatch):
    """Export in this process, which has already imported torch, and record each call."""
    calls = []

    def export_in_process(function_name, *arguments):
        calls.append(arguments)
        run_in_process(function_name, *arguments)

    monkeypatch.setattr(exports, "run_in_subprocess", export_in_process)
    return calls


@pytest.fixture
def checkpoint(model_factory, tmp_path):
    return shutil.copytree(model_factory.get_checkpoint("llama"), tmp_path / "checkpoint")


def assert_scores_match(results, checkpoint):
    oracle.assert_same_scores(read_logprobs(results), oracle.compute_logprobs(checkpoint))


def move_graph(directory, graph_name):
    graph = directory / graph_name
    graph.parent.mkdir(parents=True, exist_ok=True)
    (directory / "model.onnx").rename(graph)
    (directory / "model.onnx.data").rename(graph.with_name("model.onnx.data"))


def test_checkpoint_takes_precedence_over_stale_onnx_files(
    model_factory, llama, tmp_path, evaluate_model, monkeypatch
):
    retrained = model_factory.get_checkpoint("llama", seed=1)
    directory = shutil.copytree(retrained, tmp_path / "retrained")
    shutil.copytree(llama, directory / "onnx")
    assert_scores_match(evaluate_model(directory), retrained)
    assert_scores_match(
        evaluate_model(directory, onnx_file="model"), model_factory.get_checkpoint("llama")
    )

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(GpiqaError, match=r"gpiqa_ort\[export\].*--onnx-file"):
        evaluate_model(directory)


def test_edited_shard_invalidates_the_cached_export(
    model_factory, checkpoint, evaluate_model, export_calls
):
    shard_name = "pytorch_model-00001-of-00001.safetensors"
    (checkpoint / "model.safetensors").rename(checkpoint / shard_name)
    weight_map = dict.fromkeys(safetensors.numpy.load_file(checkpoint / shard_name), shard_name)
    edit_json(checkpoint / "model.safetensors.index.json", metadata={}, weight_map=weight_map)
    assert_scores_match(evaluate_model(checkpoint), model_factory.get_checkpoint("llama"))
    evaluate_model(checkpoint)
    assert len(export_calls) == 1

    retrained = model_factory.get_checkpoint("llama", seed=1)
    shutil.copy(retrained / "model.safetensors", checkpoint / shard_name)
    assert_scores_match(evaluate_model(checkpoint), retrained)


def test_changed_exporter_source_invalidates_the_cached_export(
    checkpoint, tmp_path, evaluate_model, export_calls, monkeypatch
):
    package = shutil.copytree(ROOT / "export/gpiqa_export", tmp_path / "gpiqa_export")
    find_spec = importlib.util.find_spec
    spec = importlib.util.spec_from_file_location("gpiqa_export", package / "__init__.py")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: spec if name == spec.name else find_spec(name)
    )
    evaluate_model(checkpoint)
    call_count = len(export_calls)
    with (package / "pipeline.py").open("a", encoding="utf-8") as file:
        file.write("# another recipe\n")
    evaluate_model(checkpoint)
    assert len(export_calls) == call_count + 1


def test_checkpoint_that_changes_during_the_export_is_rejected(
    model_factory, checkpoint, tmp_path, monkeypatch
):
    def replace_weights(function_name, source, jobs, *_):
        [(out, _)] = jobs
        shutil.copytree(model_factory.get_export("llama"), out, dirs_exist_ok=True)
        shutil.copy(model_factory.get_checkpoint("llama", seed=1) / "model.safetensors", source)

    monkeypatch.setattr(exports, "run_in_subprocess", replace_weights)
    with pytest.raises(GpiqaError, match="changed during the export"):
        gpiqa_ort.export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("adapter_config.json", {}, "PEFT adapter"),
        ("config.json", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("config.json", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
    ],
)
def test_checkpoint_that_names_other_files_is_rejected(
    checkpoint, evaluate_model, file_name, content, message
):
    edit_json(checkpoint / file_name, **content)
    with pytest.raises(GpiqaError, match=message):
        evaluate_model(checkpoint)


def test_export_reports_later_modifications(checkpoint, tmp_path, evaluate_model):
    original = Path(gpiqa_ort.export(checkpoint, tmp_path / "original")["folder"])
    (original / "README.md").write_text("Notes do not change scores.", "utf-8")
    baseline = evaluate_model(original)
    assert not baseline["model"].get("modified_since_export")

    changed_data = shutil.copytree(original, tmp_path / "data")
    with (changed_data / "model.onnx.data").open("r+b") as file:
        file.write(bytes(4096))
    changed_tokenizer = shutil.copytree(original, tmp_path / "tokenizer")
    edit_json(changed_tokenizer / "tokenizer.json", normalizer={"type": "Lowercase"})
    for directory in (changed_data, changed_tokenizer):
        results = evaluate_model(directory)
        assert read_logprobs(results) != read_logprobs(baseline)
        assert results["model"].get("modified_since_export") is True


@pytest.mark.parametrize(("rope_theta", "is_valid"), [(10000.0, True), (100000.0, False)])
def test_release_0_1_export_with_ignored_rope_parameters_is_rejected(
    llama_copy, evaluate_model, rope_theta, is_valid
):
    config = json.loads((llama_copy / "config.json").read_bytes())
    del config["rope_theta"]
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": rope_theta}
    (llama_copy / "config.json").write_text(json.dumps(config), "utf-8")
    edit_json(llama_copy / "gpiqa_export.json", gpiqa="0.1.0")
    if is_valid:
        assert evaluate_model(llama_copy)["counts"]["items"] > 0
    else:
        with pytest.raises(GpiqaError, match="export the checkpoint again"):
            evaluate_model(llama_copy)


def test_tokenizer_option_supplies_a_missing_tokenizer(llama, tmp_path, evaluate_model):
    graph = tmp_path / "bare/model.onnx"
    ignore = shutil.ignore_patterns("*token*", "chat_*")
    shutil.copytree(llama, graph.parent, ignore=ignore)
    with pytest.raises(GpiqaError, match=r"tokenizer\.json is missing.*--tokenizer"):
        evaluate_model(graph)
    for options in ({}, {"format": "prompted", "max_new_tokens": 4}):
        expected = read_records(evaluate_model(llama, FOUR_CHOICES, **options))
        for tokenizer in (llama, llama / "tokenizer.json"):
            assert (
                read_records(evaluate_model(graph, FOUR_CHOICES, tokenizer=tokenizer, **options))
                == expected
            )


def test_add_bos_changes_the_scores_and_the_signature(model_factory, llama, evaluate_model):
    item = {"prompt": "Boil the", "solution0": "egg", "solution1": "nail", "label": 0}
    results = evaluate_model(llama, [item], add_bos=True)
    checkpoint = model_factory.get_checkpoint("llama")
    context_ids, full_ids = map(
        oracle.load_reference_model(checkpoint)[1].encode, ("<s>Boil the", "<s>Boil the egg")
    )
    expected = oracle.compute_logprob(checkpoint, full_ids, len(context_ids))
    oracle.assert_same_scores(read_logprobs(results)[0][0], expected)
    assert "add_bos:True" in results["signature"]
    assert "add_bos" not in evaluate_model(llama, [item])["signature"]


def test_variant_subdirectories_are_found(model_factory, llama, tmp_path, evaluate_model):
    clone = tmp_path / "clone"
    shutil.copytree(
        model_factory.get_export("llama", "int4"), clone / "cpu_and_mobile/cpu-int4-rtn-block-32"
    )
    assert evaluate_model(clone)["model"]["precision"] == "int4"

    shutil.copytree(llama, clone / "gpu/gpu-fp32")
    with pytest.raises(GpiqaError, match=r"several ONNX files.*cpu_and_mobile/.*gpu/gpu-fp32/"):
        evaluate_model(clone)
    assert evaluate_model(clone, onnx_file="cpu_and_mobile")["model"]["precision"] == "int4"
    assert_scores_match(
        evaluate_model(clone, onnx_file="gpu-fp32"), model_factory.get_checkpoint("llama")
    )


def test_nested_graph_uses_the_top_level_tokenizer_and_can_be_bundled(
    model_factory, llama_copy, evaluate_model
):
    move_graph(llama_copy, "cpu/fp32/model.onnx")
    bundle = gpiqa_ort.bundle(llama_copy, TWO_CHOICES, llama_copy.with_suffix(".zip"))["file"]
    for model in (llama_copy, bundle):
        assert_scores_match(evaluate_model(model), model_factory.get_checkpoint("llama"))


def test_variant_selects_a_merged_decoder_file(model_factory, llama_copy, evaluate_model):
    move_graph(llama_copy, "onnx/decoder_model_merged.onnx")
    quantized = onnx.load(model_factory.get_export("llama", "int4") / "model.onnx")
    onnx.save(quantized, llama_copy / "onnx/decoder_model_merged_q4.onnx")
    assert evaluate_model(llama_copy, onnx_file="q4")["model"]["precision"] == "int4"
    assert evaluate_model(llama_copy)["model"]["precision"] == "fp32"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_position_embeddings": None}, "set max_position_embeddings"),
        (
            {"max_position_embeddings": 256, "rope_scaling": {"rope_type": "dynamic", "factor": 2}},
            "dynamic rotary scaling",
        ),
    ],
)
def test_input_is_truncated_only_at_the_models_own_limit(
    llama, llama_copy, evaluate_model, changes, message
):
    edit_json(llama_copy / "config.json", **changes)
    results = evaluate_model(llama_copy, FOUR_CHOICES)
    assert read_records(results) == read_records(evaluate_model(llama, FOUR_CHOICES))
    long_item = {"prompt": "the " * 2100, "solution0": "a", "solution1": "b", "label": 0}
    with pytest.raises(GpiqaError, match=f"item 0 .* needs 2,1.. tokens, but .*{message}"):
        evaluate_model(llama_copy, [long_item])
    with pytest.raises(GpiqaError, match=f"--max-new-tokens.*{message}"):
        evaluate_model(llama_copy, FOUR_CHOICES, format="prompted")
    assert results["warnings"] == []
