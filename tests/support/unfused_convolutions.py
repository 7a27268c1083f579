"""Convert the builder's LFM2 graph to the layout of onnx-community's and Liquid AI's files."""

import numpy as np
from onnx import helper

from tests.support.graphs import add_initializer, edit_model


def unfuse_convolutions(directory):
    """Write each convolution as Concat, Conv and Slice, with a state as long as its kernel."""
    with edit_model(directory) as model:
        graph = model.graph
        for value in (*graph.input, *graph.output):
            if value.name.endswith(".conv"):
                prefix, layer_index, _ = value.name.split(".")
                value.name = f"{prefix}_conv.{layer_index}"
                value.type.tensor_type.shape.dim[2].dim_value += 1
        nodes = []
        for node in graph.node:
            if node.op_type == "CausalConvWithState":
                nodes += _make_conv_nodes(model, node)
            elif "present_conv_state" not in node.name:
                nodes.append(node)
        graph.CopyFrom(
            helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
        )


def _make_conv_nodes(model, node):
    source, weights, _, past_state = node.input
    layer_index = past_state.split(".")[1]
    [(channel_count, _, kernel_size)] = (
        tensor.dims for tensor in model.graph.initializer if tensor.name == weights
    )
    padded, unsliced, shape, length, start = (f"{node.name}/{index}" for index in range(5))
    axis, end, state_start = (
        add_initializer(model, f"{node.name}/constant_{value}", np.int64([value]))
        for value in (2, 2**63 - 1, -kernel_size)
    )
    return [
        helper.make_node("Concat", [f"past_conv.{layer_index}", source], [padded], axis=2),
        helper.make_node(
            "Conv", [padded, weights], [unsliced], kernel_shape=[kernel_size], group=channel_count
        ),
        helper.make_node("Shape", [source], [shape]),
        helper.make_node("Gather", [shape, axis], [length]),
        helper.make_node("Neg", [length], [start]),
        helper.make_node("Slice", [unsliced, start, end, axis], node.output[:1]),
        helper.make_node(
            "Slice", [padded, state_start, end, axis], [f"present_conv.{layer_index}"]
        ),
    ]
