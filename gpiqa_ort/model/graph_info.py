"""Properties of an ONNX file. They are cached, because importing onnx to read them is slow."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpiqa_ort.common.cache import cache_scope, compute_code_digest, ensure_cache_entry
from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.model.embedding_graph import (
    find_embedding_graph,
    get_linked_file,
    link_embedding_graph,
    list_embedding_files,
    needs_embedding_graph,
)
from gpiqa_ort.model.signature import POSITION_IDS

if TYPE_CHECKING:
    import onnx

# The attributes that make a block-quantized matmul (stock or custom) use int8 activations.
INT8_ACTIVATION_ATTRIBUTES = ("accuracy_level", "int8_activations")
WINDOWED_CACHE_ATTRIBUTE = "sliding_window_cache"
_NBITS_OP = "MatMulNBits"
_ROTARY_TABLES = {"GroupQueryAttention": slice(7, 9), "RotaryEmbedding": slice(2, 4)}  # inputs
_NONE = slice(0)


@dataclass(frozen=True)
class GraphInfo:
    data_files: list[str]  # the other files that the graph needs, relative to its directory
    precision: str  # of the narrowest matrices: fp32, fp16, int8, int4, bnb4, qdq or dynamic-int8
    accuracy_levels: list[int]  # of its MatMulNBits nodes
    has_windowed_cache: bool  # some layers use onnxruntime-genai's fixed-size KV cache
    has_integer_matmuls: bool  # quantized per tensor or per channel, not per block
    bits: list[int]  # of its MatMulNBits nodes
    block_sizes: list[int]
    bits_per_weight: float | None  # of its MatMulNBits nodes, with their scales and zero points
    activations: str = "fp32"  # or fp16
    embedding_file: str | None = None  # the graph that `read_proto` links; one of `data_files`
    rope_switch_length: int | None = None  # LongRoPE selects other tables for a longer sequence

    @property
    def is_float(self) -> bool:
        return self.precision in {"fp32", "fp16"}

    @property
    def is_unquantized_fp32(self) -> bool:
        return self.precision == "fp32" and not self.has_integer_matmuls


def make_graph_changed_error(graph: Path) -> GpiqaError:
    return GpiqaError(f"{graph} changed while it was loaded; run the command again")


def get_graph_info(graph: Path, digest: str) -> GraphInfo:
    def compute_embedding_key() -> str:
        path = find_embedding_graph(graph)
        return compute_json_digest([path.name, compute_file_digest(path)]) if path else ""

    def write_graph_info(directory: Path) -> None:
        graph_info = _compute_graph_info(read_proto(graph))
        if compute_file_digest(graph) != digest or compute_embedding_key() != embedding_key:
            raise make_graph_changed_error(graph)
        write_json(directory / "graph_info.json", asdict(graph_info))

    embedding_key = compute_embedding_key()
    code_digest = compute_code_digest("model/graph_info.py", "model/embedding_graph.py")
    cache_key = digest + embedding_key + code_digest
    with cache_scope():
        directory = ensure_cache_entry("graphs", cache_key, write_graph_info)
        return GraphInfo(**read_json(directory / "graph_info.json"))


def read_proto(graph: Path) -> "onnx.ModelProto":
    """Read a model without its external data, and link its embedding graph if it needs one."""
    model = _parse_proto(graph)
    if needs_embedding_graph(model):
        if (embedding_path := find_embedding_graph(graph)) is None:
            raise GpiqaError(
                f"{graph} takes inputs_embeds; put {list_embedding_files(graph)[0]} beside it, or "
                "export it with its embedding (exclude_embeds=false in onnxruntime-genai's builder)"
            )
        link_embedding_graph(model, _parse_proto(embedding_path), embedding_path.name)
    return model


def _parse_proto(graph: Path) -> "onnx.ModelProto":
    import onnx

    try:
        model = onnx.load(graph, format="protobuf", load_external_data=False)
    except Exception as error:  # the module of protobuf's DecodeError differs between releases
        raise GpiqaError(
            f"{graph} is not an ONNX model ({get_first_line(error)}); if it is a Git LFS pointer "
            "or is truncated, download it again"
        ) from error
    return model


def iter_graphs(graph: "onnx.GraphProto") -> Iterator["onnx.GraphProto"]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iter_graphs(attribute.g)


def iter_data_locations(model: "onnx.ModelProto") -> Iterator[Any]:
    """Yield the `location` entry of each tensor that has external data."""
    for graph in iter_graphs(model.graph):
        constants = (attribute.t for node in graph.node for attribute in node.attribute)
        for tensor in (*graph.initializer, *constants):
            if tensor.data_location == tensor.EXTERNAL:
                yield from (entry for entry in tensor.external_data if entry.key == "location")


def disable_attributes(model: "onnx.ModelProto", names: Collection[str]) -> None:
    """Set each integer attribute in `names` to 0, on every node of `model`."""
    for graph in iter_graphs(model.graph):
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in names:
                attribute.i = 0


def _compute_graph_info(model: "onnx.ModelProto") -> GraphInfo:
    from onnx import TensorProto

    graphs = list(iter_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    op_types = {node.op_type for node in nodes}
    nbits_attributes = [_get_int_attributes(node) for node in nodes if node.op_type == _NBITS_OP]
    bit_widths = sorted({attributes.get("bits", 4) for attributes in nbits_attributes})

    if op_types & {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}:
        precision = "dynamic-int8"
    elif nbits_attributes:
        precision = f"int{bit_widths[0]}"
    elif "DequantizeLinear" in op_types:
        precision = "qdq"
    elif "MatMulBnb4" in op_types:
        precision = "bnb4"
    elif any(
        tensor.data_type == tensor.FLOAT16 for graph in graphs for tensor in graph.initializer
    ):
        precision = "fp16"
    else:
        precision = "fp32"
    has_float16_interface = any(
        value.type.tensor_type.elem_type == TensorProto.FLOAT16
        for value in (*model.graph.input, *model.graph.output)
    )
    embedding_file = get_linked_file(model)
    data_files = {entry.value for entry in iter_data_locations(model)}
    return GraphInfo(
        sorted(data_files | {embedding_file} if embedding_file else data_files),
        precision,
        sorted({attributes.get("accuracy_level", 0) for attributes in nbits_attributes}),
        any(
            attribute.name == WINDOWED_CACHE_ATTRIBUTE and attribute.i
            for node in nodes
            for attribute in node.attribute
        ),
        any(
            op_type.startswith(("QuantizeLinear", "DynamicQuantize", "QLinear"))
            for op_type in op_types
        ),
        bits=bit_widths,
        block_sizes=sorted({attributes.get("block_size", 0) for attributes in nbits_attributes}),
        bits_per_weight=_compute_bits_per_weight(graphs, nodes),
        activations="fp16" if has_float16_interface or precision == "fp16" else "fp32",
        embedding_file=embedding_file,
        rope_switch_length=_find_rope_switch_length(model.graph)
        if op_types & {"If", "ReduceMax"}
        else None,
    )


def _find_rope_switch_length(graph: "onnx.GraphProto") -> int | None:
    """Return n if the graph selects its rotary tables with If(length > n), as genai's builder.

    For a provider without If, the builder offsets the positions if max(position_ids) >= n.
    """
    from onnx import numpy_helper

    table_names = {
        name for node in graph.node for name in node.input[_ROTARY_TABLES.get(node.op_type, _NONE)]
    }
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }
    switch_names = {
        node.input[0]
        for node in graph.node
        if node.op_type == "If" and not table_names.isdisjoint(node.output)
    }
    max_position_names = {
        node.output[0]
        for node in graph.node
        if node.op_type == "ReduceMax" and POSITION_IDS in node.input
    }
    for node in graph.node:
        if (node.op_type == "Greater" and node.output[0] in switch_names) or (
            node.op_type == "GreaterOrEqual" and node.input[0] in max_position_names
        ):
            tensor = constants.get(node.input[1])
            if tensor and tensor.data_type == tensor.INT64 and not tensor.external_data:
                return int(numpy_helper.to_array(tensor).min())
    return None


def _get_int_attributes(node: "onnx.NodeProto") -> dict[str, int]:
    return {attribute.name: attribute.i for attribute in node.attribute}


def _compute_bits_per_weight(
    graphs: Sequence["onnx.GraphProto"], nodes: Sequence["onnx.NodeProto"]
) -> float | None:
    """Return the mean stored size of a block-quantized weight, or None if there is none."""
    from onnx import TensorProto

    stored_types = {
        tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer
    }
    weight_count, bit_count = 0, 0.0
    for node in nodes:
        if node.op_type in {"Cast", "Reshape"} and node.input and node.input[0] in stored_types:
            stored_types |= dict.fromkeys(node.output, stored_types[node.input[0]])
        elif node.op_type == _NBITS_OP:
            attributes = _get_int_attributes(node)
            bits, size = attributes.get("bits", 4), attributes.get("K", 0) * attributes.get("N", 0)
            widths: dict[int | None, int] = {TensorProto.FLOAT16: 16, TensorProto.UINT8: bits}
            scales_and_zero_points = filter(None, node.input[2:4])
            block_bits = sum(
                widths.get(stored_types.get(name), 32) for name in scales_and_zero_points
            )
            weight_count += size
            bit_count += size * (bits + block_bits / (attributes.get("block_size") or 1))
    return round(bit_count / weight_count, 2) if weight_count else None
