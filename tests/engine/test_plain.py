"""The plain engine: graphs with per-tensor integer quantization."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from scipy.special import log_softmax

from gpiqa_ort.common import machine
from gpiqa_ort.engine.interface import Request
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import create_scoring_session_options, open_session
from tests.engine.helpers import open_engine, score_groups
from tests.support import graphs, oracle
from tests.support.environment import make_item, read_logprobs


def score_as_in_generation(model, tokens, start):
    """Run the prompt once, then one token for each forward pass, on stock ONNX Runtime."""
    session = onnxruntime.InferenceSession(model.graph, create_scoring_session_options(model, 1))
    input_names = [value.name for value in session.get_inputs()]
    past_names = [name for name in input_names if name.startswith("past")]
    past = [np.zeros((1, 2, 0, 16), np.float32)] * len(past_names)
    total, begin = 0.0, 0
    for end in range(start, len(tokens)):
        inputs = dict(zip(past_names, past, strict=True)) | {
            "input_ids": np.int64([tokens[begin:end]]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(begin, end)[None],
            "use_cache_branch": np.array([begin > 0]),
        }
        logits, *past = session.run(None, {name: inputs[name] for name in input_names})
        total += log_softmax(logits[0, -1].astype(np.float64))[tokens[end]]
        begin = end if past else 0
    return total


@pytest.mark.parametrize("layout", ["cache", "no cache", "merged"])
def test_dynamic_int8_score_is_independent_of_later_tokens(model_factory, tmp_path, layout):
    directory = shutil.copytree(
        model_factory.get_optimum_export("llama", cache=layout != "no cache"), tmp_path / "model"
    )
    quantization.quantize_dynamic(directory / "model.onnx", directory / "model.onnx")
    if layout == "merged":
        graphs.convert_to_merged_graph(directory)
    model, engine = open_graph(directory / "model.onnx"), open_engine(directory, engine="plain")
    sequences = [[5, 6, 7, 8, 40, 300, 9], [5, 6, 7, 8, 500, 77, 21, 600]]
    expected = [score_as_in_generation(model, tokens, 2) for tokens in sequences]
    assert model.graph_info.precision == "dynamic-int8"
    [actual] = score_groups(engine, [[Request(np.int32(tokens), 2) for tokens in sequences]])
    oracle.assert_same_scores(actual, expected)


def test_dynamic_int8_score_is_independent_of_other_items(traced_llama, evaluate_model):
    quantization.quantize_dynamic(traced_llama / "model.onnx", traced_llama / "model_int8.onnx")
    items = [make_item("word " * count, "yes", "not at all") for count in range(1, 10)]
    batched, single = (
        evaluate_model(traced_llama, data, onnx_file="int8") for data in (items, items[4:5])
    )
    assert read_logprobs(batched)[4] == read_logprobs(single)[0]
    assert batched["model"]["precision"] == "dynamic-int8"


def test_scoring_options_prevent_u8s8_saturation(traced_llama):
    quantization.quantize_dynamic(traced_llama / "model.onnx", traced_llama / "model_int8.onnx")
    options = create_scoring_session_options(open_graph(traced_llama / "model_int8.onnx"), 1)
    assert options.get_session_config_entry("session.x64quantprecision") == "1"
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> matmul (uint8[1, 2] a) => (int32[1, 1] c)'
        "<int8[2, 1] b = {127, 127}> { c = MatMulInteger (a, b) }"
    )
    session = open_session(model.SerializeToString(), options, Provider())
    assert session.run(None, {"a": np.uint8([[255, 255]])})[0] == 64770


def test_run_uses_exact_u8s8_matmul_and_records_cpu_features(
    llama_copy, evaluate_model, monkeypatch
):
    graphs.write_bigram_model(llama_copy, 7, {})
    items = [make_item("a", "b", "c")]
    expected = read_logprobs(evaluate_model(llama_copy, items, engine="plain"))
    with graphs.edit_model(llama_copy) as model:
        # The factor is 1 if [255, 255] x [127, 127] is 64770. The activations depend on the input,
        # which prevents constant folding.
        factor_graph = onnx.parser.parse_graph(
            """factor (int64[B, N] input_ids) => (float[1, 1] factor)
            <float[1, 2] ones = {1, 1}, int8[2, 1] weights = {127, 127}, float exact = {64770}> {
                maximum_id = ReduceMax <keepdims = 0> (input_ids)
                float_id = Cast <to = 1> (maximum_id)
                activations = Add (ones, float_id)
                quantized, scale, zero_point = DynamicQuantizeLinear (activations)
                product = MatMulInteger (quantized, weights)
                float_product = Cast <to = 1> (product)
                factor = Div (float_product, exact)
            }"""
        )
        model.graph.node.extend(factor_graph.node)
        model.graph.initializer.extend(factor_graph.initializer)
        graphs.append_to_logits(model, "Mul", "factor")

    # A CPU with VNNI is exact with any options, so check the session's option as well.
    session_class, sessions = onnxruntime.InferenceSession, {}

    def open_and_record(graph, *arguments, **options):
        sessions[graph] = session_class(graph, *arguments, **options)
        return sessions[graph]

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_and_record)
    result = evaluate_model(llama_copy, items, engine="plain")
    options = sessions[llama_copy / "model.onnx"].get_session_options()
    assert options.get_session_config_entry("session.x64quantprecision") == "1"
    assert read_logprobs(result) == expected
    assert result["machine"]["cpu_features"] == machine.describe_machine().cpu_features != []
