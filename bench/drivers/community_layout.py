"""Convert an export of onnxruntime-genai's builder to the layout of onnx-community's files.

The weights stay the same, so that the two layouts can be timed against each other.
Usage: community_layout.py SOURCE OUTPUT [q4 | q4f16]
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

_ATTENTION = "GroupQueryAttention"


def _add_node(graph, op_type, inputs, name, **attributes):
    """Append a node whose output is `name`. Inputs that are not names become initializers."""
    names = []
    for index, value in enumerate(inputs):
        names.append(value if isinstance(value, str) else f"{name}/constant_{index}")
        if not isinstance(value, str):
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), names[-1]))
    graph.node.append(helper.make_node(op_type, names, [name], name, **attributes))
    return name


def _add_padding_bias(graph):
    """Return a bias [batch, 1, new, total] that hides the positions where the mask is 0."""
    mask = _add_node(graph, "Cast", ["attention_mask"], "bias/mask", to=TensorProto.FLOAT)
    padding = _add_node(graph, "Sub", [np.float32(1), mask], "bias/padding")
    bias = _add_node(graph, "Mul", [padding, np.float32(-65504)], "bias/row")
    bias = _add_node(graph, "Unsqueeze", [bias, [1, 2]], "bias/rank_4")
    shape = _add_node(graph, "Shape", ["position_ids"], "bias/input_shape")
    new_length = _add_node(graph, "Gather", [shape, [1]], "bias/new_length")
    shape = _add_node(graph, "Concat", [[1, 1], new_length, [1]], "bias/shape", axis=0)
    return _add_node(graph, "Expand", [bias, shape], "bias/expanded")


def add_step_inputs(graph):
    """Add `position_ids`, a padding-only attention bias, and `num_logits_to_keep`."""
    if "position_ids" not in {value.name for value in graph.input}:
        shape = ["batch_size", "sequence_length"]
        graph.input.append(helper.make_tensor_value_info("position_ids", TensorProto.INT64, shape))
    graph.input.append(helper.make_tensor_value_info("num_logits_to_keep", TensorProto.INT64, []))
    nodes = list(graph.node)
    head = [node for node in nodes if node.op_type.startswith("MatMul")][-1]
    del graph.node[:], graph.value_info[:]
    bias = _add_padding_bias(graph)
    for node in nodes:
        if node.op_type == _ATTENTION:
            node.input[:] = [*[*node.input, "", ""][:9], "position_ids", bias]
        elif node is head:
            start = _add_node(graph, "Neg", ["num_logits_to_keep"], "head/start")
            starts = _add_node(graph, "Unsqueeze", [start, [0]], "head/starts")
            inputs = [node.input[0], starts, [2**63 - 1], [1]]
            node.input[0] = _add_node(graph, "Slice", inputs, "head/kept_positions")
        graph.node.append(node)
    graph.output[0].type.tensor_type.shape.dim[1].dim_param = "num_logits_to_keep"


def split_embedding(model):
    """Make `model` take `inputs_embeds`, and return the model that computes them."""
    graph = model.graph
    [lookup] = (node for node in graph.node if "input_ids" in node.input[1:])
    [input_ids] = (value for value in graph.input if value.name == "input_ids")
    element_type = graph.output[0].type.tensor_type.elem_type
    shape = ["batch_size", "sequence_length", "hidden_size"]
    embeddings = helper.make_tensor_value_info("inputs_embeds", element_type, shape)
    old_name = lookup.output[0]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [embeddings.name if name == old_name else name for name in names]

    # A tied embedding is a view of the head's weights.
    nodes = [node for node in graph.node if node.output[0] in lookup.input] + [lookup]
    names = {name for node in nodes for name in node.input}
    for node in [node for node in graph.node if node.output[0] in names and node not in nodes]:
        nodes.insert(0, node)
    tensors = [tensor for tensor in graph.initializer if tensor.name in names]
    embedding_graph = helper.make_graph(nodes, "embed_tokens", [input_ids], [embeddings], tensors)
    graph.node.remove(lookup)
    input_ids.CopyFrom(embeddings)
    used_names = {name for node in graph.node for name in node.input}
    for tensor in tensors:
        if tensor.name not in used_names:
            graph.initializer.remove(tensor)
    return helper.make_model(
        embedding_graph, opset_imports=model.opset_import, ir_version=model.ir_version
    )


def write_layout(source, output_directory, variant="q4", has_two_files=False):
    """Write `source` to `output_directory`/onnx, in float16 if `variant` ends with 16."""
    shutil.copytree(source, output_directory, ignore=shutil.ignore_patterns("model.onnx*"))
    model = onnx.load(source / "model.onnx")
    add_step_inputs(model.graph)
    if variant.endswith("16"):
        model = convert_float_to_float16(model, disable_shape_infer=True, op_block_list=[])
    models = {"model": model}
    if has_two_files:
        models = {"embed_tokens": split_embedding(model), "decoder_model_merged": model}
    (output_directory / "onnx").mkdir()
    for stem, submodel in models.items():
        path = output_directory / "onnx" / f"{stem}_{variant}.onnx"
        onnx.save(submodel, path, save_as_external_data=True, location=f"{path.name}_data")
    return path


if __name__ == "__main__":
    write_layout(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
