"""Quantized exports with float16 activations."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.inputs.models import ModelResolver
from tests.export.test_onnx_source import edit_graph
from tests.support.environment import read_logprobs

FLOAT16, UINT8, INT64 = onnx.TensorProto.FLOAT16, onnx.TensorProto.UINT8, onnx.TensorProto.INT64


def get_op_types(graph):
    return {node.op_type for node in graph.node}


def load_folded_graph(directory, path):
    """Return the graph as providers receive it: after constant folding."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    onnxruntime.InferenceSession(directory / "model.onnx", options)
    return onnx.load(path).graph


@pytest.mark.parametrize(
    ("name", "precision", "rounding"),
    [("llama", "int8", "nearest"), ("ragged", "int4", "nearest"), ("llama", "int4", "calibrated")],
)
def test_graph_meets_the_constraints_of_the_cuda_kernels(
    model_factory, tmp_path, name, precision, rounding
):
    directory = model_factory.get_export(name, precision, rounding, activations="fp16")
    stored = onnx.load(directory / "model.onnx", load_external_data=False).graph
    value_types = {value.type.tensor_type.elem_type for value in (*stored.input, *stored.output)}
    assert value_types == {FLOAT16, INT64}
    assert "accuracy_level" not in {item.name for node in stored.node for item in node.attribute}

    graph = load_folded_graph(directory, tmp_path / "folded.onnx")
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    # CUDA runs all of an fp16 export. It has no Pad for uint8, so that must have been folded.
    fp16_export = onnx.load(model_factory.get_export(name, "fp16") / "model.onnx").graph
    new_op_types = get_op_types(stored) & get_op_types(graph) - get_op_types(fp16_export)
    assert new_op_types <= {"MatMulNBits", "GatherBlockQuantized", "Slice"}
    lookups = [node for node in graph.node if node.op_type == "GatherBlockQuantized"]
    assert lookups
    for node in lookups:
        # The CUDA kernel indexes the scales and zero points as if rows had no padding.
        values, scales, zero_points = (tensors[node.input[index]] for index in (0, 2, 3))
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        values_per_byte, block_count = 8 // attributes["bits"], scales.dims[1]
        assert (values.data_type, scales.data_type) == (UINT8, FLOAT16)
        assert values.dims[1] * values_per_byte == block_count * attributes["block_size"]
        assert zero_points.dims[1] * values_per_byte == block_count


@pytest.mark.parametrize(
    ("name", "precision", "rounding"),
    [("llama", "int8", "nearest"), ("gpt2", "int4", "nearest"), ("llama", "int4", "calibrated")],
)
def test_scores_on_the_cpu_are_those_of_fp32_activations(
    model_factory, evaluate_model, name, precision, rounding
):
    actual, expected = (
        evaluate_model(
            model_factory.get_export(name, precision, rounding, activations), engine="plain"
        )
        for activations in ("fp16", "fp32")
    )
    summary = actual["model"]
    assert summary["precision"] == precision
    assert (summary["activations"], expected["model"]["activations"]) == ("fp16", "fp32")
    assert np.abs(np.divide(read_logprobs(actual), read_logprobs(expected)) - 1).mean() < 0.003


def test_export_is_distinguished_in_its_record_and_genai_config(model_factory, export_model):
    directory = export_model(model_factory.get_export("llama"), "int8", activations="fp16")
    record, genai_config = (
        json.loads((directory / name).read_bytes())
        for name in ("gpiqa_export.json", "genai_config.json")
    )
    assert (record["precision"], record["activations"]) == ("int8", "fp16")
    assert genai_config["model"]["decoder"]["session_options"]["provider_options"] == [{"cuda": {}}]


def test_overflow_names_the_remedy(llama_copy, export_model):
    def amplify_last_projection(graph):
        weight_name = [node for node in graph.node if node.op_type == "MatMul"][-2].input[1]
        tensor = next(tensor for tensor in graph.initializer if tensor.name == weight_name)
        tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * 1e5).tobytes()

    edit_graph(llama_copy, amplify_last_projection)
    export_model(llama_copy, "int8")
    with pytest.raises(GpiqaError, match=r"failed validation.*use --activations fp32"):
        export_model(llama_copy, "int8", activations="fp16")


@pytest.mark.usefixtures("export_model")
def test_gpu_provider_selects_fp16_activations_and_another_cache_entry(model_factory):
    def select_graph(**options):
        resolver = ModelResolver({"precision": "int8", **options})
        source = resolver.resolve_source(model_factory.get_checkpoint("llama"))
        return resolver.select_model(source).graph

    gpu_graph, cpu_graph = select_graph(provider="cuda"), select_graph(provider="cpu")
    assert gpu_graph == select_graph(activations="fp16") != cpu_graph
    assert cpu_graph == select_graph(provider="cuda", activations="fp32")
    record = json.loads(gpu_graph.with_name("gpiqa_export.json").read_bytes())
    assert record["activations"] == "fp16"
