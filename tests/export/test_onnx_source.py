"""Exports whose source is an fp32 graph."""

import json
import shutil

import numpy as np
import onnx
import pytest
from gpiqa_export import pipeline

from gpiqa_ort import GpiqaError
from gpiqa_ort.common.digests import compute_file_digest
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.session import ORT_VERSION
from tests.support.environment import edit_json, read_logprobs


def read_record(directory):
    return json.loads((directory / "gpiqa_export.json").read_bytes())


def read_quantized_tensors(directory):
    graph = onnx.load(directory / "model.onnx").graph
    tensors = {tensor.name: tensor.raw_data for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert nodes
    casts = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast"}
    return [tensors[casts.get(name, name)] for node in nodes for name in node.input[1:]]


def edit_graph(directory, edit):
    model = onnx.load(directory / "model.onnx")
    edit(model.graph)
    onnx.save(model, directory / "model.onnx")


@pytest.mark.parametrize(
    ("factory_method", "precision", "rounding"),
    [
        ("get_export", "int4", "calibrated"),
        ("get_export", "int4", "nearest"),
        ("get_optimum_export", "int8", "nearest"),
    ],
)
def test_weights_equal_those_of_the_checkpoint_export(
    model_factory, export_model, factory_method, precision, rounding
):
    source = getattr(model_factory, factory_method)("llama")
    directory = export_model(source, precision, quick=rounding == "nearest")
    expected = model_factory.get_export("llama", precision, rounding)
    assert read_quantized_tensors(directory) == read_quantized_tensors(expected)
    assert read_record(directory)["drift_nats_per_token"] == pytest.approx(
        read_record(expected)["drift_nats_per_token"], rel=1e-3
    )


@pytest.mark.parametrize(
    ("name", "precision", "max_error"),
    [
        ("llama", "int8", 0.005),
        ("gemma2", "int4", 0.05),
        ("lfm2", "int4", 0.05),
    ],
)
def test_builder_graph_is_quantized(
    model_factory, export_model, evaluate_model, name, precision, max_error
):
    if name != "llama" and ORT_VERSION < (1, 32):
        pytest.skip("the builder emits operators that this ONNX Runtime version cannot load")
    source = model_factory.get_genai_export(name)
    directory = export_model(source, precision)
    graph = onnx.load(directory / "model.onnx", load_external_data=False).graph
    assert "MatMul" not in {node.op_type for node in graph.node}
    result = evaluate_model(directory)
    assert (result["engine"], result["model"]["precision"]) == ("packed", precision)
    expected = read_logprobs(evaluate_model(source, engine="plain"))
    assert np.abs(np.divide(read_logprobs(result), expected) - 1).mean() < max_error
    source_config, exported_config = (
        json.loads((path / "genai_config.json").read_bytes()) for path in (source, directory)
    )
    assert exported_config == source_config


def test_graph_without_a_kv_cache_is_quantized(model_factory, export_model):
    directory = export_model(model_factory.get_optimum_export("llama", cache=False), "int8")
    expected = model_factory.get_export("llama", "int8")
    assert read_quantized_tensors(directory) == read_quantized_tensors(expected)


def test_graph_with_only_the_last_logits_is_validated_at_every_position(
    model_factory, llama_copy, export_model
):
    def keep_last_logits(graph):
        next(node for node in graph.node if "logits" in node.output).output[0] = "all_logits"
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
        graph.node.append(
            onnx.helper.make_node("Gather", ["all_logits", "last"], ["logits"], axis=1)
        )
        graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1

    edit_graph(llama_copy, keep_last_logits)
    expected = read_record(model_factory.get_export("llama", "int8"))["drift_nats_per_token"]
    drift = read_record(export_model(llama_copy, "int8"))["drift_nats_per_token"]
    assert drift == pytest.approx(expected, rel=0.3)


def test_selected_symlinked_graph_gives_a_self_contained_export(
    model_factory, export_model, tmp_path
):
    source = shutil.copytree(model_factory.get_genai_export("llama"), tmp_path / "source")
    (source / "model.onnx").rename(source / "decoder_full.onnx")
    (source / "decoder_other.onnx").touch()
    (source / "model.onnx.data").rename(tmp_path / "blob")
    (source / "model.onnx.data").symlink_to(tmp_path / "blob")
    genai_config = json.loads((source / "genai_config.json").read_bytes())
    genai_config["model"]["decoder"]["filename"] = "decoder_full.onnx"
    edit_json(source / "genai_config.json", **genai_config)
    with pytest.raises(GpiqaError, match="--onnx-file"):
        export_model(source, "int8")

    directory = export_model(source, "int8", onnx_file="full")
    genai_config["model"]["decoder"]["filename"] = "model.onnx"
    assert json.loads((directory / "genai_config.json").read_bytes()) == genai_config
    assert not any(path.is_symlink() or path.is_dir() for path in directory.iterdir())
    assert read_record(directory)["source_files"] == {
        path.name: compute_file_digest(path)
        for path in source.iterdir()
        if path.name != "decoder_other.onnx"
    }
    assert not open_graph(directory / "model.onnx").build_summary().modified_since_export


def test_checkpoint_digest_is_inherited_only_from_an_unmodified_export(llama_copy, export_model):
    digests = open_graph(llama_copy / "model.onnx").compute_file_digests()
    provenance = {"source": "owner/name", "commit": "abc", "checkpoint": "def"}
    edit_json(llama_copy / "gpiqa_export.json", files=digests, **provenance)
    assert provenance.items() <= read_record(export_model(llama_copy, "int8")).items()
    edit_json(llama_copy / "config.json", eos_token_id=5)
    record = read_record(export_model(llama_copy, "int8"))
    assert (record["commit"], record["checkpoint"]) == (None, None)


@pytest.mark.parametrize("file_name", ["model.onnx.data", "tokenizer.json"])
def test_source_that_changes_during_the_export_is_rejected(
    llama_copy, export_model, monkeypatch, file_name
):
    def append_to_source(*_):
        with (llama_copy / file_name).open("ab") as file:
            file.write(b" ")

    monkeypatch.setattr(pipeline, "export_variants", append_to_source)
    with pytest.raises(GpiqaError, match="changed"):
        export_model(llama_copy, "int8")


@pytest.mark.parametrize(
    ("precision", "message"),
    [("int8", "already quantized"), ("int4", "already quantized"), ("fp16", "has fp16 weights")],
)
def test_source_below_fp32_is_rejected(model_factory, export_model, tmp_path, precision, message):
    with pytest.raises(GpiqaError, match=message):
        export_model(model_factory.get_export("llama", precision), "int4")
    assert not list(tmp_path.iterdir())


def test_source_with_non_finite_weights_is_rejected(llama_copy, export_model):
    def fill_with_nan(graph):
        tensor = next(tensor for tensor in graph.initializer if len(tensor.dims) == 2)
        tensor.raw_data = np.full(tensor.dims, np.nan, np.float32).tobytes()

    edit_graph(llama_copy, fill_with_nan)
    with pytest.raises(GpiqaError, match="NaN or infinite logits"):
        export_model(llama_copy, "int8")


def test_source_with_ignored_rope_parameters_is_rejected(llama_copy, export_model):
    edit_json(llama_copy / "config.json", rope_parameters={"rope_theta": 5.0})
    edit_json(llama_copy / "gpiqa_export.json", gpiqa="0.1.0")
    with pytest.raises(GpiqaError, match="export the checkpoint again"):
        export_model(llama_copy, "int8")


def test_onnx_file_is_rejected_for_a_checkpoint(model_factory, export_model):
    with pytest.raises(GpiqaError, match="omit --onnx-file"):
        export_model(model_factory.get_checkpoint("llama"), onnx_file="model")
