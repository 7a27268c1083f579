"""The smallest size that an export can reach, from the shapes of its parameters alone."""

from typing import Any

import onnx_ir as ir
from torch.nn import Embedding
from transformers.pytorch_utils import Conv1D

from gpiqa_export.allocation import MatrixLayout, get_layout
from gpiqa_export.weights import find_weights
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.graph.ir_utils import get_input

_GRAPH_BYTES_PER_MATRIX = 2048  # an allowance for nodes, names and alignment


def require_reachable_size(target_size_bytes: int, min_size_bytes: int) -> None:
    if target_size_bytes < min_size_bytes:
        unit_bytes = 10 ** max(0, len(str(min_size_bytes)) - 3)  # round up to 3 digits
        megabytes = -(-min_size_bytes // unit_bytes) * unit_bytes / 1e6
        raise GpiqaError(
            f"this model does not fit in {target_size_bytes / 1e6:g} MB; the smallest size that "
            f"can be reached is {megabytes:g} MB"
        )


def estimate_checkpoint_min_bytes(model: Any) -> int:
    """Return the size of the smallest export of a transformers model."""

    def find_parameters(module_type: Any) -> set[Any]:
        return {module.weight for module in model.modules() if isinstance(module, module_type)}

    lookups, transposed = find_parameters(Embedding), find_parameters(Conv1D)
    head = model.get_output_embeddings().weight
    size_bytes = 0
    for parameter in model.parameters():
        if parameter.ndim == 2:
            n, k = parameter.shape[::-1] if parameter in transposed else parameter.shape
            layout = MatrixLayout(n, k, parameter in lookups, parameter is head)
            size_bytes += _estimate_matrix_min_bytes(layout)
        else:
            size_bytes += parameter.nbytes
    return size_bytes


def estimate_graph_min_bytes(model: ir.Model) -> int:
    """Return the size of the smallest export of a fused fp32 graph."""
    weights = find_weights(model.graph)
    matrix_values = {get_input(weight.matmul, 1) for weight in weights if weight.matmul}
    matrix_values |= {get_input(weight.gather) for weight in weights if weight.gather}
    others = (value for value in model.graph.initializers.values() if value not in matrix_values)
    other_bytes = sum(value.const_value.nbytes for value in others if value.const_value is not None)
    return other_bytes + sum(_estimate_matrix_min_bytes(get_layout(weight)) for weight in weights)


def _estimate_matrix_min_bytes(layout: MatrixLayout) -> int:
    return min(map(layout.compute_size_bytes, layout.list_formats())) + _GRAPH_BYTES_PER_MATRIX
