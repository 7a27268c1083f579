"""Loads an fp32 graph from any exporter as the source of an export."""

import onnx_ir as ir

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import find_nodes, get_input
from gpiqa_ort.graph.pipeline import load_fused_model
from gpiqa_ort.model.directory import ModelDirectory

# These leave `GraphInfo.precision` at fp32, which considers only the layers' usual operators.
_QUANTIZED_OP_TYPES = ("GatherBlockQuantized", "MatMulInteger", "MatMulIntegerToFloat", "QMoE")


def load_source_graph(source: ModelDirectory) -> ir.Model:
    """Return the fused graph of `source`. Raise unless its matrices are fp32 MatMul weights."""
    try:
        model = load_fused_model(source.graph, source.config)
    except UnsupportedGraphError as error:
        raise GpiqaError(
            f"{source.graph} cannot be rewritten ({error}); export its checkpoint instead"
        ) from error
    if quantized_nodes := find_nodes(model.graph, *_QUANTIZED_OP_TYPES):
        raise GpiqaError(
            f"{source.graph} is already quantized (it has {quantized_nodes[0].op_type}); give the "
            "fp32 graph or the checkpoint"
        )
    tensors = (get_input(node, 1).const_value for node in find_nodes(model.graph, "MatMul"))
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None and len(tensor.shape) == 2}
    if dtypes != {ir.DataType.FLOAT}:
        raise GpiqaError(
            f"the MatMul weights of {source.graph} are not fp32 initializers of its main graph; "
            "give an fp32 graph that is not merged, or the checkpoint"
        )
    for subgraph in model.graph.subgraphs():  # `load_graph` resolves only the main graph's data
        ir.external_data.set_base_dir(subgraph, source.graph.parent)
    return model
