"""Rewrite a decoder into the body and the head that the batched engine runs."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from gpiqa_ort.common.serialization import Json
from gpiqa_ort.graph import pipeline
from gpiqa_ort.graph.batching import layout
from gpiqa_ort.graph.batching.attention import batch_attention, gather_tokens
from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import (
    clear_shapes,
    extract_model,
    get_input,
    get_producer,
    get_signature,
    remove_unused_inputs,
    remove_unused_nodes,
)
from gpiqa_ort.graph.lowering.head import find_head_matmul, get_column_count
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.graph.storage import load_graph
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.graph_info import read_proto
from gpiqa_ort.model.signature import INPUT_IDS, LOGITS, POSITION_IDS

_ExternalTensors = dict[int, ir.ExternalTensor]  # by the id of the loaded tensor


def write_batched_graphs(
    source: ModelDirectory, output_directory: Path, fused_dtypes: Collection[str]
) -> Json:
    """Write the body and the head to `output_directory`. They refer to the data files of `source`.

    Return the fields of a BatchedLayout, or only `fallback_reason` for an unsupported graph.
    `fused_dtypes` are the element types for which the provider has GroupQueryAttention.
    """
    return pipeline.run_rewrite(
        source, lambda: _rewrite_and_save(source, output_directory, fused_dtypes)
    )


def _rewrite_and_save(
    source: ModelDirectory, output_directory: Path, fused_dtypes: Collection[str]
) -> Json:
    if source.graph_info.has_integer_matmuls or source.graph_info.precision == "qdq":
        raise UnsupportedGraphError(
            "the batched engine does not support QDQ or dynamic-int8 graphs"
        )
    with pipeline.annotate_errors(load_graph.__name__):
        state = RewriteState(load_graph(source.graph), source.config)
        loaded_tensors = {
            name: value.const_value for name, value in state.graph.initializers.items()
        }
    if get_signature(state.graph).has_recurrent_state:
        raise UnsupportedGraphError("the graph has recurrent or convolutional layers")
    pipeline.run_passes(state, pipeline.STOCK_PASSES)
    with pipeline.annotate_errors(batch_attention.__name__):
        logits = next(output for output in state.graph.outputs if output.name == LOGITS)
        head_matmul = find_head_matmul(logits)
        batched_layout = batch_attention(state, fused_dtypes, _get_vocabulary_size(head_matmul))
    with pipeline.annotate_errors(split_head.__name__):
        body, head = split_head(state.model, logits, head_matmul, batched_layout)
    references = {
        id(loaded_tensors[name]): tensor
        for name, tensor in _read_external_tensors(source.graph).items()
        if name in loaded_tensors
    }
    for model, file_name in ((body, layout.BODY_FILE), (head, layout.HEAD_FILE)):
        _save_with_references(model, output_directory / file_name, references)
    return dataclasses.asdict(batched_layout)


def _get_vocabulary_size(head_matmul: ir.Node) -> int:
    """A tied head reads the embedding through a Transpose, which ONNX Runtime folds."""
    transpose = get_producer(get_input(head_matmul, 1), "Transpose")
    if transpose and (embedding := get_input(transpose).const_value) is not None:
        return embedding.shape.numpy()[0]
    return get_column_count(head_matmul)


def split_head(
    model: ir.Model, logits: ir.Value, head_matmul: ir.Node, batched_layout: layout.BatchedLayout
) -> tuple[ir.Model, ir.Model]:
    """Return the body, which ends before `head_matmul`, and a head that runs on chosen rows."""
    graph = model.graph
    clear_shapes(graph)  # the annotations assume [batch, sequence]
    for value in graph.inputs:
        if value.name in {INPUT_IDS, POSITION_IDS}:
            value.shape = ir.Shape([1, "tokens"])
    presents = [
        value for value in graph.outputs if value.name in batched_layout.cache_names.values()
    ]
    hidden = get_input(head_matmul)
    hidden.name, hidden.type = layout.HIDDEN_STATES, presents[0].type
    hidden.shape = ir.Shape([1, "tokens", "hidden_size"])  # OpenVINO requires the rank
    rows = ir.val(layout.OUTPUT_ROWS, ir.DataType.INT64, [1, "rows"])
    graph.inputs.append(rows)
    head_matmul.replace_input_with(0, gather_tokens(head_matmul, hidden, rows))

    body = extract_model(model, list(graph.inputs), [hidden, *presents])
    head = extract_model(model, [hidden, rows], [logits])
    for submodel in (body, head):
        remove_unused_nodes(submodel)
        remove_unused_inputs(submodel.graph)
    supported_names = {INPUT_IDS, POSITION_IDS, *layout.ATTENTION_INPUTS}
    for value in body.graph.inputs:
        is_cache = value.name in batched_layout.cache_names and len(value.uses()) == 1
        if not is_cache and value.name not in supported_names:
            raise UnsupportedGraphError(
                f"the input {value.name!r} is used outside attention", value.consumers()[0]
            )
    return body, head


def _read_external_tensors(graph_path: Path) -> dict[str, ir.ExternalTensor]:
    """Return the initializers and Constant nodes that have external data, by value name."""
    graph = read_proto(graph_path).graph
    protos = {tensor.name: tensor for tensor in graph.initializer}
    protos |= {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }
    tensors = {
        name: ir.serde.deserialize_tensor(proto)
        for name, proto in protos.items()
        if proto.data_location == proto.EXTERNAL
    }
    return {
        name: tensor for name, tensor in tensors.items() if isinstance(tensor, ir.ExternalTensor)
    }


def _save_with_references(model: ir.Model, path: Path, references: _ExternalTensors) -> None:
    for value in model.graph.initializers.values():
        value.const_value = references.get(id(value.const_value), value.const_value)
    NameFixPass()(model)
    onnx.save(ir.to_proto(model), path)
