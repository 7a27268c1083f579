"""The contents of an export, and the errors that the pipeline raises."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
from gpiqa_export import recipes

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.graph import storage
from gpiqa_ort.model.config import read_config
from gpiqa_ort.model.tokenizer import Tokenizer
from tests.support.environment import TWO_CHOICES, edit_json, read_logprobs, run_command, run_gpiqa
from tests.support.model_factory import VOCABULARY, export_in_process


def load_onnx_graph(directory):
    return onnx.load(directory / "model.onnx", load_external_data=False).graph


def test_cli_export_is_relocatable(model_factory, tmp_path, evaluate_model):
    checkpoint = shutil.copytree(model_factory.get_checkpoint("llama"), tmp_path / "checkpoint")
    edit_json(checkpoint / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    stdout = run_gpiqa(
        "export", checkpoint, "--precision", "int8", "--out", tmp_path / "out"
    ).stdout
    assert "nats per token" in stdout
    export_directory = (tmp_path / "out").rename(tmp_path / "relocated")
    assert (
        0
        < json.loads((export_directory / "gpiqa_export.json").read_bytes())["drift_nats_per_token"]
        < 0.1
    )
    assert (export_directory / "model.onnx").stat().st_size < (
        export_directory / "model.onnx.data"
    ).stat().st_size / 4
    assert read_logprobs(evaluate_model(export_directory)) == read_logprobs(
        evaluate_model(model_factory.get_export("llama", "int8"))
    )
    # `tokenizer_class` must not override the definition in tokenizer.json.
    tokenizer = Tokenizer(export_directory, read_config(export_directory))
    [token_ids] = tokenizer.encode(["two eggs"])
    assert tokenizer.decode(token_ids) == "two eggs"
    assert (export_directory / "tokenizer.json").read_bytes() == (
        checkpoint / "tokenizer.json"
    ).read_bytes()


@pytest.mark.parametrize(
    ("name", "precision", "rounding"),
    [
        ("llama", "int8", "nearest"),
        ("gpt2", "int4", "nearest"),
        ("gpt2", "int4", "calibrated"),
        ("bloom", "int4", "calibrated"),
    ],
)
def test_all_matrices_are_quantized(model_factory, name, precision, rounding):
    graph = load_onnx_graph(model_factory.get_export(name, precision, rounding))
    scale_names = {
        node.input[2]
        for node in graph.node
        if node.op_type in {"MatMulNBits", "GatherBlockQuantized"}
    }
    float_tensors = [
        tensor
        for tensor in graph.initializer
        if tensor.data_type == tensor.FLOAT and tensor.name not in scale_names
    ]
    assert [
        tensor.name for tensor in float_tensors if sum(size > 1 for size in tensor.dims) > 1
    ] == []
    assert not {"DynamicQuantizeLinear", "Gemm"} & {node.op_type for node in graph.node}
    assert {node.domain for node in graph.node} == {"", "com.microsoft"}
    for node in (node for node in graph.node if node.op_type == "MatMulNBits"):
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        assert (attributes["block_size"], attributes["accuracy_level"]) == (32, 4)
    for node in graph.node:
        if any((attribute.name, attribute.i) == ("bits", 4) for attribute in node.attribute):
            assert len(node.input) == 4, "a 4-bit matrix has no zero points"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int4"])
def test_tied_embedding_is_deduplicated_and_weights_are_external(model_factory, precision):
    graph = load_onnx_graph(model_factory.get_export("llama", precision))
    embeddings = [
        tensor
        for tensor in graph.initializer
        if VOCABULARY in tensor.dims and np.prod(tensor.dims) > 2 * VOCABULARY
    ]
    assert len(embeddings) == 1
    assert (
        max(len(tensor.raw_data) for tensor in graph.initializer)
        <= storage.EXTERNAL_DATA_THRESHOLD_BYTES
    )
    assert "GroupQueryAttention" in {node.op_type for node in graph.node}


def test_calibration_reduces_drift(model_factory, llama, evaluate_model):
    fp32_logprobs = np.array(read_logprobs(evaluate_model(llama, "sample")))
    rtn_drift, gptq_drift = (
        np.abs(
            read_logprobs(
                evaluate_model(model_factory.get_export("llama", "int4", rounding), "sample")
            )
            - fp32_logprobs
        ).mean()
        for rounding in ("nearest", "calibrated")
    )
    assert gptq_drift < 0.85 * rtn_drift


@pytest.mark.usefixtures("fast_exports")
def test_logit_mismatch_fails_validation(model_factory, tmp_path, monkeypatch):
    def bypass_first_norm(model):
        norm = next(node for node in model.graph if node.op_type == "SimplifiedLayerNormalization")
        norm.outputs[0].replace_all_uses_with(norm.inputs[0])

    monkeypatch.setattr(recipes, "deduplicate_tied_embedding", bypass_first_norm)
    with pytest.raises(GpiqaError, match="failed validation"):
        export_in_process(model_factory.get_checkpoint("llama"), tmp_path)


def test_remote_code_is_not_executed_and_failure_writes_no_output(
    model_factory, export_model, tmp_path
):
    checkpoint = shutil.copytree(model_factory.get_checkpoint("llama"), tmp_path / "checkpoint")
    (checkpoint / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", "utf-8")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(checkpoint / "config.json", model_type="custom", auto_map=classes)
    with pytest.raises(GpiqaError, match="without custom code"):
        export_model(checkpoint)
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_non_empty_output_directory_raises(model_factory, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"user data")
    with pytest.raises(GpiqaError, match="is not empty"):
        gpiqa_ort.export(model_factory.get_checkpoint("llama"), tmp_path)


def test_evaluate_does_not_import_torch_or_onnx(llama, evaluate_model, tmp_path):
    evaluate_model(llama)
    script = "import gpiqa_ort, sys; gpiqa_ort.evaluate(*sys.argv[1:]); print(*sys.modules)"
    module_names = run_command(
        [sys.executable, "-c", script, llama, TWO_CHOICES, tmp_path / "out"]
    ).stdout.split()
    assert "onnxruntime" in module_names
    assert not {"torch", "transformers", "onnx", "datasets", "huggingface_hub"} & set(module_names)
