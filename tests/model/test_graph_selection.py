"""The graph that is scored is the one that the options name, or the command fails."""

import shutil

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.inputs.models import ModelResolver
from tests.support.environment import TWO_CHOICES


def select_model(model, **options):
    resolver = ModelResolver(options)
    return resolver.select_model(resolver.resolve_source(model))


@pytest.mark.parametrize(
    "weight_name",
    [
        "adapter_model.safetensors",
        "adapter_model.bin",
        "model-00001-of-00002.safetensors",
    ],
)
def test_graph_beside_weights_that_cannot_be_exported_raises(llama_copy, weight_name):
    (llama_copy / weight_name).touch()
    with pytest.raises(GpiqaError, match=r"complete checkpoint.*--onnx-file model\.onnx"):
        select_model(llama_copy)
    assert select_model(llama_copy, onnx_file="model.onnx").graph == llama_copy / "model.onnx"


def test_nested_graph_beside_a_checkpoint_raises(llama_copy, tmp_path):
    assert select_model(tmp_path).graph == llama_copy / "model.onnx"
    (llama_copy / "model.safetensors").touch()
    with pytest.raises(GpiqaError, match=r"both llama/model\.safetensors and llama/model\.onnx"):
        select_model(tmp_path)


def test_onnx_file_must_match_a_graph_path(llama):
    graph = llama / "model.onnx"
    assert select_model(graph, onnx_file="model").graph == graph
    with pytest.raises(GpiqaError, match="--onnx-file q4 does not match"):
        select_model(graph, onnx_file="q4")


def test_onnx_file_selects_from_a_bundle(llama_copy, tmp_path):
    graphs = [llama_copy / "model.onnx", llama_copy / "model_q4.onnx"]
    shutil.copy(*graphs)
    bundle = gpiqa_ort.bundle(graphs, TWO_CHOICES, tmp_path / "models.zip")["file"]
    assert select_model(bundle, onnx_file="q4").graph.name == "model_q4.onnx"
    with pytest.raises(GpiqaError, match="the bundle has no ONNX file 'q8'"):
        select_model(bundle, onnx_file="q8")


@pytest.mark.parametrize("name", ["onnx_file", "tokenizer"])
def test_empty_option_raises(llama, name):
    with pytest.raises(GpiqaError, match=f"--{name.replace('_', '-')} is empty"):
        select_model(llama, **{name: ""})
