"""NaN or infinite weights raise an error, even where int8 activations would mask them."""

import shutil

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from gpiqa_ort import GpiqaError
from gpiqa_ort.engine import weight_check
from gpiqa_ort.model.directory import open_graph
from tests.support import graphs
from tests.support.environment import make_item, read_logprobs

ITEMS = [make_item("a", "b", "c")]
NORM = "SimplifiedLayerNormalization"
NAN_ERROR = "the model's output is NaN or infinite"
PROMPTED = {"format": "prompted", "max_new_tokens": 2}


@pytest.fixture
def copy_export(model_factory, tmp_path):
    return lambda precision: shutil.copytree(
        model_factory.get_export("llama", precision), tmp_path / "model"
    )


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("fp32", {"engine": "plain"}),
        ("int8", {}),
        ("int8", PROMPTED),
        ("int8", {"engine": "plain"}),
        ("int8", {"engine": "plain", **PROMPTED}),
        ("int8", {"provider": "azure"}),
    ],
)
def test_nan_in_norm_weight_raises(copy_export, evaluate_model, precision, options):
    directory = copy_export(precision)
    graphs.set_weight(directory, NORM, 1, np.nan)
    with pytest.raises(GpiqaError, match=NAN_ERROR):
        evaluate_model(directory, ITEMS, **options)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("op_type", "input_index"), [(NORM, 1), ("MatMulNBits", 2)])
def test_non_finite_value_in_external_data_raises(
    copy_export, evaluate_model, op_type, input_index, value
):
    directory = copy_export("int4")
    graphs.set_weight(directory, op_type, input_index, value)
    path = directory / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=99)
    with pytest.raises(GpiqaError, match=f"{NAN_ERROR}, because tensor '.+' holds"):
        evaluate_model(directory, ITEMS, engine="plain")


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_nan_scale_of_embedding_row_outside_probe_raises(
    model_factory, tmp_path, evaluate_model, engine
):
    directory = shutil.copytree(
        model_factory.get_export("qwen2", "int8"), tmp_path / "model"
    )  # untied
    graphs.set_weight(directory, "GatherBlockQuantized", 2, np.nan, element_index=0)
    with pytest.raises(GpiqaError, match=NAN_ERROR):
        evaluate_model(directory, ITEMS, engine=engine)


@pytest.mark.parametrize("engine", ["auto", "batched", "plain"])
def test_nan_activations_from_finite_weights_raise(copy_export, evaluate_model, engine):
    directory = copy_export("int8")
    with graphs.edit_model(directory) as model:
        # One channel of the first norm's weight becomes the square root of -1.
        norm = next(node for node in model.graph.node if node.op_type == NORM)
        squares = graphs.add_initializer(model, "squares", np.float32([1] * 63 + [-1]))
        norm.input[1] = "roots"
        model.graph.node.insert(0, onnx.helper.make_node("Sqrt", [squares], ["roots"]))
    with pytest.raises(GpiqaError, match=NAN_ERROR):
        evaluate_model(directory, ITEMS, engine=engine)


def test_nan_in_dynamic_int8_norm_weight_raises(traced_llama, evaluate_model):
    graphs.set_weight(traced_llama, "Mul", 0, np.nan)
    graph_paths = traced_llama / "model.onnx", traced_llama / "model_int8.onnx"
    quantization.quantize_dynamic(*graph_paths, op_types_to_quantize=["MatMul"])
    with pytest.raises(GpiqaError, match=NAN_ERROR):
        evaluate_model(traced_llama, ITEMS, onnx_file="int8")


@pytest.mark.parametrize(("engine", "expected_engine"), [("auto", "packed"), ("plain", "plain")])
@pytest.mark.parametrize("options", [{}, {"format": "prompted", "max_new_tokens": 3}])
def test_nan_embedding_in_float_graph_raises_for_affected_item(
    model_factory, tmp_path, evaluate_model, engine, expected_engine, options
):
    directory = shutil.copytree(model_factory.get_export("qwen2"), tmp_path / "model")
    graphs.set_nan_embedding(
        directory, next(open_graph(directory / "model.onnx").load_tokenizer().encode(["~"]))[0]
    )
    items = [make_item("fine", "a", "b"), make_item("not~fine", "a", "b")]
    assert (
        evaluate_model(directory, items[:1], engine=engine, **options)["engine"] == expected_engine
    )
    with pytest.raises(GpiqaError, match=r"item 1 .*not~fine.* NaN"):
        evaluate_model(directory, items, engine=engine, **options)


def test_float16_check_matches_numpy_for_every_value():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    is_finite = np.isfinite(values)
    assert weight_check._is_all_finite(values[is_finite]) and weight_check._is_all_finite(
        values[:0]
    )
    assert not any(map(weight_check._is_all_finite, values[~is_finite, None]))


def test_infinite_bound_is_valid(llama, llama_copy, evaluate_model):
    with graphs.edit_model(llama_copy) as model:
        graphs.append_to_logits(
            model, "Max", graphs.add_initializer(model, "bound", np.float32(-np.inf))
        )
    actual, expected = (
        evaluate_model(directory, ITEMS, engine="plain") for directory in (llama_copy, llama)
    )
    assert read_logprobs(actual) == read_logprobs(expected)
