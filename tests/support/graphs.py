"""Graph edits and hand-built graphs, for cases that no installed exporter produces."""

import contextlib
import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.model_factory import VOCABULARY


@contextlib.contextmanager
def edit_model(directory):
    """Yield the ModelProto in `directory`, then save it with its weights inline."""
    model = onnx.load(directory / "model.onnx")
    yield model
    for data_path in directory.glob("model.onnx?data"):
        data_path.unlink()
    onnx.save(model, directory / "model.onnx")


def add_initializer(model, name, value):
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def append_to_logits(model, op_type, *inputs):
    """Replace the output `logits` with `op_type(logits, *inputs)`."""
    [producer] = (node for node in model.graph.node if "logits" in node.output)
    producer.output[0] = f"before_{op_type}"
    model.graph.node.append(helper.make_node(op_type, [producer.output[0], *inputs], ["logits"]))
    model.graph.output[0].type.tensor_type.ClearField("shape")


def set_nan_embedding(directory, token_id):
    """Set the embedding of `token_id` to NaN. The model must have untied embeddings."""
    with edit_model(directory) as model:
        [embedding] = (
            tensor for tensor in model.graph.initializer if tuple(tensor.dims) == (VOCABULARY, 64)
        )
        _set_elements(embedding, slice(64 * token_id, 64 * (token_id + 1)), np.nan)


def write_bigram_model(directory, default_token_id, next_token_ids):
    """Write a model with no KV cache that predicts `next_token_ids[id]`, or `default_token_id`."""
    logits = np.zeros((VOCABULARY, VOCABULARY), np.float32)
    for token_id in range(VOCABULARY):
        logits[token_id, next_token_ids.get(token_id, default_token_id)] = 50
    with edit_model(directory) as model:
        graph = helper.make_graph(
            [helper.make_node("Gather", ["bigram_logits", "input_ids"], ["logits"])],
            "bigram",
            [helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["batch", "new"])],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, None)],
            [numpy_helper.from_array(logits, "bigram_logits")],
        )
        model.graph.CopyFrom(graph)


def convert_to_merged_graph(directory):
    """Wrap the graph in an If with a prefill and a decode branch, as in Optimum's merged graphs."""
    with edit_model(directory) as model:
        add_initializer(model, "zero", [0])
        add_initializer(model, "position_axis", [2])
        if_node = helper.make_node(
            "If",
            ["use_cache_branch"],
            [output.name for output in model.graph.output],
            then_branch=_make_branch(model.graph, "decode/", uses_cache=True),
            else_branch=_make_branch(model.graph, "prefill/", uses_cache=False),
        )
        del model.graph.node[:], model.graph.value_info[:]
        model.graph.node.append(if_node)
        model.graph.input.append(
            helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
        )


def merge_with_optimum(directory):
    """Merge the graph with a copy that ignores its cache inputs, with Optimum's own function."""
    from optimum.onnx import merge_decoders

    with edit_model(directory) as model:
        prefill_model = copy.deepcopy(model)
        graph = prefill_model.graph
        for value in [value for value in graph.input if "past" in value.name]:
            dimensions = value.type.tensor_type.shape.dim
            shape = (1, dimensions[1].dim_value, 0, dimensions[3].dim_value)
            tensor, name = numpy_helper.from_array(np.zeros(shape, np.float32)), f"no_{value.name}"
            for node in graph.node:
                node.input[:] = [name if other == value.name else other for other in node.input]
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
            graph.input.remove(value)
        merged_path = directory / "model.onnx"
        model.CopyFrom(merge_decoders(prefill_model, copy.deepcopy(model), save_path=merged_path))


def set_weight(directory, op_type, input_index, value, element_index=-1):
    """Set one element of an initializer that is input `input_index` of an `op_type` node."""
    with edit_model(directory) as model:
        initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        names = (node.input[input_index] for node in model.graph.node if node.op_type == op_type)
        tensor = next(initializers[name] for name in names if name in initializers)
        _set_elements(tensor, element_index, value)


def add_position_and_bias_inputs(directory):
    """Connect the inputs `position_ids` and `attention_bias` to every GroupQueryAttention node."""
    with edit_model(directory) as model:
        for node in model.graph.node:
            if node.op_type == "GroupQueryAttention":
                node.input[9:] = ["position_ids", "attention_bias"]
        input_names = {value.name for value in model.graph.input}
        for name, dtype, shape in (
            ("position_ids", onnx.TensorProto.INT64, ["batch", "new"]),
            ("attention_bias", onnx.TensorProto.FLOAT, ["batch", 1, "new", "total"]),
        ):
            if name not in input_names:
                model.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))


def _set_elements(tensor, flat_index, value):
    values = numpy_helper.to_array(tensor).copy()
    values.flat[flat_index] = value
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _make_branch(graph, prefix, uses_cache):
    """Return a copy of `graph` as a subgraph, with `prefix` on the names that it defines."""
    branch = onnx.GraphProto(name=prefix)
    local_names = {name for node in graph.node for name in node.output if name}
    if not uses_cache:  # slice each past input to length 0
        for name in (value.name for value in graph.input if "past" in value.name):
            inputs = [name, "zero", "zero", "position_axis"]
            branch.node.append(helper.make_node("Slice", inputs, [prefix + name]))
            local_names.add(name)
    for source_node in graph.node:
        node = branch.node.add()
        node.CopyFrom(source_node)
        node.name = prefix + node.name
        for names in (node.input, node.output):
            names[:] = [prefix + name if name in local_names else name for name in names]
    for output in graph.output:
        branch.output.add().CopyFrom(output)
        branch.output[-1].name = prefix + output.name
    return branch
