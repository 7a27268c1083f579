"""A graph from any exporter gives the reference scores, or an error that names the cause."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.config import read_config
from tests.support import graphs
from tests.support.environment import read_logprobs
from tests.support.oracle import assert_same_replies, assert_same_scores, compute_logprobs


@pytest.fixture
def assert_matches_reference(model_factory, evaluate_model):
    def assert_matches(model_directory, expected_engine):
        result = evaluate_model(model_directory)
        assert result["engine"] == expected_engine
        assert_same_scores(
            read_logprobs(result), compute_logprobs(model_factory.get_checkpoint("llama"))
        )
        assert_same_replies(evaluate_model, model_directory, model_factory.get_checkpoint("llama"))

    return assert_matches


def test_graph_without_kv_cache(model_factory, assert_matches_reference):
    assert_matches_reference(model_factory.get_optimum_export("llama", cache=False), "plain")


def test_merged_graph(traced_llama, assert_matches_reference):
    graphs.convert_to_merged_graph(traced_llama)
    (traced_llama / "model.onnx").rename(traced_llama / "decoder_model_merged.onnx")
    assert_matches_reference(traced_llama, "packed")


def test_graph_with_last_position_logits_only(llama_copy, assert_matches_reference):
    with graphs.edit_model(llama_copy) as model:
        operands = {"starts": [-1], "ends": [2**40], "axes": [1]}
        names = (graphs.add_initializer(model, name, value) for name, value in operands.items())
        graphs.append_to_logits(model, "Slice", *names)
    assert_matches_reference(llama_copy, "plain")


def test_genai_export_needs_no_config_json(model_factory):
    directory = model_factory.get_genai_export("qwen3")
    assert not (directory / "config.json").exists()
    config = read_config(directory)
    assert (config.head_size, config.eos_ids, config.context_limit) == (32, (1,), 512)


def test_symlinked_files_as_in_hub_cache(
    llama, llama_copy, tmp_path, evaluate_model, assert_matches_reference
):
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate(list(llama_copy.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(index)))
    assert_matches_reference(llama_copy, "packed")
    assert read_logprobs(evaluate_model(llama_copy, engine="plain")) == read_logprobs(
        evaluate_model(llama, engine="plain")
    )


@pytest.mark.parametrize("name", ["model.onnx.data", "tokenizer.json"])
def test_missing_file_is_named_in_error(llama_copy, evaluate_model, name):
    (llama_copy / name).unlink()
    with pytest.raises(GpiqaError, match=f"{name} is missing"):
        evaluate_model(llama_copy)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json", "config.json"])
def test_truncated_file_is_named_in_error(llama_copy, evaluate_model, name):
    (llama_copy / name).write_bytes((llama_copy / name).read_bytes()[:300])
    with pytest.raises(GpiqaError, match=name.removesuffix(".data")):
        evaluate_model(llama_copy)


def test_external_data_path_traversal_raises(llama_copy, evaluate_model):
    model = onnx.load(llama_copy / "model.onnx", load_external_data=False)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    tensor.external_data[0].value = "../secret"
    (llama_copy / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(GpiqaError, match="outside its directory"):
        evaluate_model(llama_copy)


def test_external_data_offsets_above_2_gib(llama_copy, assert_matches_reference):
    base_offset, data_path = 2**31 + 4096, llama_copy / "model.onnx.data"
    weights = data_path.read_bytes()
    with data_path.open("wb") as file:  # a sparse file
        file.seek(base_offset)
        file.write(weights)
    model = onnx.load(llama_copy / "model.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "offset":
            entry.value = str(base_offset + int(entry.value))
    (llama_copy / "model.onnx").write_bytes(model.SerializeToString())
    assert_matches_reference(llama_copy, "packed")


def test_constant_node_with_external_data(traced_llama, assert_matches_reference):
    """Optimum stores the constants of a large model in this way."""
    model = onnx.load(traced_llama / "model.onnx")
    tensors = (attribute.t for node in model.graph.node for attribute in node.attribute)
    frequencies = next(
        tensor for tensor in tensors if tensor.data_type == tensor.FLOAT and 8 in tensor.dims
    )
    onnx.external_data_helper.set_external_data(frequencies, "constants")
    onnx.save(model, traced_llama / "model.onnx")
    assert (traced_llama / "constants").stat().st_size
    assert_matches_reference(traced_llama, "packed")


def test_unsupported_input_is_named_in_error(llama_copy, evaluate_model):
    with graphs.edit_model(llama_copy) as model:
        model.graph.input.append(
            helper.make_tensor_value_info("pixel_values", onnx.TensorProto.FLOAT, [1])
        )
        graphs.append_to_logits(model, "Add", "pixel_values")
    with pytest.raises(GpiqaError, match="pixel_values"):
        evaluate_model(llama_copy)


def test_qdq_graph_matches_dequantized_weights(traced_llama, tmp_path, evaluate_model):
    float_directory = shutil.copytree(traced_llama, tmp_path / "dequantized")
    with (
        graphs.edit_model(traced_llama) as qdq_model,
        graphs.edit_model(float_directory) as float_model,
    ):
        for tensor, float_tensor in zip(
            list(qdq_model.graph.initializer), float_model.graph.initializer, strict=True
        ):
            if len(tensor.dims) == 2:
                name, scale = tensor.name, np.float32(0.005)
                quantized = np.rint(numpy_helper.to_array(tensor) / scale).clip(-127, 127)
                quantized = quantized.astype(np.int8)
                float_tensor.CopyFrom(numpy_helper.from_array(quantized * scale, name))
                tensor.CopyFrom(numpy_helper.from_array(quantized, f"{name}_quantized"))
                inputs = [tensor.name, graphs.add_initializer(qdq_model, f"{name}_scale", scale)]
                qdq_model.graph.node.insert(0, helper.make_node("DequantizeLinear", inputs, [name]))
    result = evaluate_model(traced_llama)
    assert result["model"]["precision"] == "qdq"
    # ONNX Runtime may fuse the QDQ nodes into matmuls with int8 activations.
    np.testing.assert_allclose(
        read_logprobs(result), read_logprobs(evaluate_model(float_directory)), rtol=0.01
    )
