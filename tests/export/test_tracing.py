"""The memory that tracing uses, and that reducing it does not change the graph."""

import contextlib
import weakref

import onnx
import pytest
from gpiqa_export import pipeline, tracing
from gpiqa_export.loading import load_checkpoint

from tests.support.model_factory import export_in_process


def read_initializers(graph_path):
    return [
        (tensor.name, list(tensor.dims), onnx.numpy_helper.to_array(tensor).tobytes())
        for tensor in onnx.load(graph_path).graph.initializer
    ]


@pytest.mark.parametrize("name", ["gemma3", "gpt2"])
def test_matrices_are_external_and_equal_those_that_torch_serializes(
    model_factory, tmp_path, monkeypatch, name
):
    checkpoint = model_factory.get_checkpoint(name)
    external_path = tracing.trace_model(load_checkpoint(checkpoint), tmp_path / "external")
    monkeypatch.setattr(tracing, "_externalize_matrices", contextlib.nullcontext)
    inline_path = tracing.trace_model(load_checkpoint(checkpoint), tmp_path / "inline")
    assert read_initializers(external_path) == read_initializers(inline_path)
    assert external_path.stat().st_size < inline_path.stat().st_size / 2


def test_torch_weights_are_freed_before_the_graph_is_loaded(model_factory, tmp_path, monkeypatch):
    references, load_fused_model = [], pipeline.load_fused_model

    def load_and_record(checkpoint):
        model = load_checkpoint(checkpoint)
        references.extend(map(weakref.ref, model.parameters()))
        return model

    def assert_freed_and_load(*arguments):
        assert references and all(reference() is None for reference in references)
        return load_fused_model(*arguments)

    monkeypatch.setattr(pipeline, "load_checkpoint", load_and_record)
    monkeypatch.setattr(pipeline, "load_fused_model", assert_freed_and_load)
    export_in_process(model_factory.get_checkpoint("llama"), tmp_path)
