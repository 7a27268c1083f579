"""Validation detects an incorrect rewrite."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper

from gpiqa_ort.graph.pipeline import write_packed_graphs
from gpiqa_ort.kernels import choose_instruction_set
from gpiqa_ort.model.directory import open_graph
from tests.support import graphs
from tests.support.environment import make_item
from tests.support.rewriting import validate_rewrite


@pytest.mark.parametrize(
    ("config", "attribute_name", "corrupt_value", "expected_reason"),
    [
        ({}, "scale", lambda value: 1.02 * value, "by .* nats"),
        ({}, "softcap", lambda value: 0.0, "by .* nats"),
        ({}, "sliding_window", lambda value: 0, "windows differ"),
        (
            {"sliding_window": 400},
            "sliding_window",
            lambda value: value and value + 1,
            "windows differ",
        ),
    ],
)
def test_corrupt_attribute_fails_validation(
    model_factory, tmp_path, config, attribute_name, corrupt_value, expected_reason
):
    source = open_graph(model_factory.get_optimum_export("gemma2", **config) / "model.onnx")
    metadata = write_packed_graphs(source, tmp_path, choose_instruction_set())
    assert metadata["window_sizes"] == [config.get("sliding_window", 7), 0]
    assert validate_rewrite(source, tmp_path, metadata) is None

    body = onnx.load(tmp_path / "body.onnx", load_external_data=False)
    for attribute in (attribute for node in body.graph.node for attribute in node.attribute):
        if attribute.name == attribute_name:
            value = corrupt_value(helper.get_attribute_value(attribute))
            attribute.CopyFrom(helper.make_attribute(attribute_name, value))
    (tmp_path / "body.onnx").write_bytes(body.SerializeToString())
    assert re.search(expected_reason, validate_rewrite(source, tmp_path, metadata))
    if attribute_name == "sliding_window" and not config:
        # If the metadata has the same incorrect windows, the probe detects the error.
        assert "nats" in validate_rewrite(source, tmp_path, metadata | {"window_sizes": [0, 0]})


def test_failed_validation_falls_back_to_plain_engine(llama_copy, evaluate_model):
    with graphs.edit_model(llama_copy) as model:
        # The rewrite derives sequence lengths from the slot ranges, and so drops this clamp.
        nodes = model.graph.node
        indices = [
            index for index, node in enumerate(nodes) if node.op_type == "GroupQueryAttention"
        ]
        for index in indices:
            nodes[index].input[5] = "clamped_lengths"
        lengths = next(node for node in nodes if node.op_type == "Cast").output[0]
        inputs = [lengths, graphs.add_initializer(model, "max_length", np.int32(3))]
        nodes.insert(indices[0], helper.make_node("Min", inputs, ["clamped_lengths"]))
    result = evaluate_model(llama_copy, [make_item("a", "b", "c")])
    assert result["engine"] == "plain" and "failed validation" in result["warnings"][0]
