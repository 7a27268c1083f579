"""Detection of NaN and infinite weights.

Int8 activation quantization maps NaN to a finite integer, so the logits of a quantized model do
not reveal such weights.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.graph_info import iter_graphs, read_proto

_FLOAT_TYPES = {
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
    onnx.TensorProto.DOUBLE,
}
# Substrings of the types of ops that multiply by a constant operand.
_MULTIPLYING_OPS = ("Mul", "Gemm", "Conv", "Normalization", "uantize")
_CHUNK_ELEMENTS = 1 << 20
_FLOAT16_EXPONENT = 0x7C00  # the mask; NaN and infinity set every bit


def require_finite_weights(model: ModelDirectory) -> None:
    """Raise GpiqaError if a weight, scale or bias of `model` is NaN or infinite."""
    graphs = list(iter_graphs(read_proto(model.graph).graph))
    consumer_types: defaultdict[str, set[str]] = defaultdict(set)
    for node in (node for graph in graphs for node in graph.node):
        for input_name in node.input:
            consumer_types[input_name].add(node.op_type)

    for name, tensor in (pair for graph in graphs for pair in _iter_constants(graph)):
        # In a float graph, an embedding row reaches the logits only if its token is in the input.
        is_float_embedding = model.graph_info.is_float and consumer_types[name] == {"Gather"}
        if tensor.data_type not in _FLOAT_TYPES or not consumer_types[name] or is_float_embedding:
            continue
        chunks = _iter_chunks(tensor, model.graph.parent)
        if any(_is_invalid(chunk, len(tensor.dims), consumer_types[name]) for chunk in chunks):
            raise GpiqaError(
                f"{model.name}: the model's output is NaN or infinite, because tensor {name!r} "
                "holds such a value; check the checkpoint and export it again"
            )


def _iter_constants(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from ((node.output[0], attribute.t) for attribute in node.attribute)


def _iter_chunks(tensor: onnx.TensorProto, data_directory: Path) -> Iterator[NDArray[Any]]:
    """Yield the flattened values of `tensor`. External data is read in chunks to bound memory."""
    if tensor.data_location != tensor.EXTERNAL:
        yield onnx.numpy_helper.to_array(tensor).ravel()
        return
    external_data = onnx.external_data_helper.ExternalDataInfo(tensor)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    element_count = int(np.prod(tensor.dims))
    with (data_directory / external_data.location).open("rb") as file:
        file.seek(external_data.offset or 0)
        for start in range(0, element_count, _CHUNK_ELEMENTS):
            yield np.fromfile(file, dtype, min(_CHUNK_ELEMENTS, element_count - start))


def _is_all_finite(values: NDArray[Any]) -> bool:
    if values.dtype == np.float16:  # NumPy's float16 loop is several times slower
        return bool((values.view(np.uint16) & _FLOAT16_EXPONENT).max(initial=0) < _FLOAT16_EXPONENT)
    return bool(np.isfinite(values).all())


def _is_invalid(values: NDArray[Any], rank: int, consumer_types: set[str]) -> bool:
    """NaN is never valid. Infinity is valid in attention masks, fill values and clip bounds."""
    if _is_all_finite(values):
        return False
    is_factor = any(part in op_type for op_type in consumer_types for part in _MULTIPLYING_OPS)
    is_bias_or_matrix = rank <= 2 and values[np.isfinite(values)].any()
    return bool(np.isnan(values).any() or is_factor or is_bias_or_matrix)
