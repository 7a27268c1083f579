"""Load and save ONNX models without keeping their weights in memory."""

import functools
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass

from gpiqa_ort.common.errors import get_first_line
from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.model.graph_info import read_proto

EXTERNAL_DATA_THRESHOLD_BYTES = 1024
_PAGE_SIZE_BYTES = 4096
_MAX_WRITER_THREADS = 4  # they share the GIL and the file's lock
_MAX_IN_FLIGHT_BYTES = 32 << 20  # of the tensors that the threads compute at once


def load_graph(path: Path) -> ir.Model:
    """Load a model with its Constant nodes as initializers and its external tensors lazy."""
    proto = read_proto(path)
    if proto.graph.sparse_initializer:  # onnx-ir drops these silently
        raise UnsupportedGraphError("the graph has sparse initializers")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise UnsupportedGraphError(
            f"onnx-ir cannot deserialize the graph: {get_first_line(error)}"
        ) from error
    # For a large model, Optimum also stores the tensors of Constant nodes as external data.
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)

    @functools.cache
    def resolve_location(location: str) -> Path:
        return (path.parent / location).resolve()  # onnx-ir rejects symlinks

    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = _make_lazy_tensor(value.const_value, resolve_location)
    # onnxruntime-genai also stores tensor attributes, such as ConstantOfShape's, as external data.
    for node in model.graph.all_nodes():
        for attribute in list(node.attributes.values()):
            if isinstance(attribute.value, ir.ExternalTensor):
                tensor = _make_lazy_tensor(attribute.value, resolve_location)
                node.attributes.add(ir.AttrTensor(attribute.name, tensor))
    return model


def _make_lazy_tensor(
    tensor: ir.ExternalTensor, resolve_location: Callable[[str], Path]
) -> ir.LazyTensor:
    # Reopening on every read unmaps the pages.
    open_tensor = functools.partial(
        ir.ExternalTensor,
        resolve_location(str(tensor.location)),
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
    )
    return ir.LazyTensor(open_tensor, tensor.dtype, tensor.shape, name=tensor.name)


def save_graph(model: ir.Model, path: Path, thread_count: int = 1) -> None:
    """Save `model` with page-aligned external data, which ONNX Runtime maps without a copy."""
    NameFixPass()(model)
    ir.save(
        model,
        path,
        external_data=f"{path.name}.data",
        size_threshold_bytes=EXTERNAL_DATA_THRESHOLD_BYTES,
        alignment=_PAGE_SIZE_BYTES,
        align_threshold=0,
        max_workers=min(thread_count, _MAX_WRITER_THREADS),
        max_in_flight_bytes=_MAX_IN_FLIGHT_BYTES,
    )
