"""Convert weight-only DequantizeLinear and MatMulBnb4 to operators that the GEMM can run."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.ir_utils import (
    MICROSOFT_DOMAIN,
    Array,
    add_constant,
    add_node,
    find_nodes,
    get_attribute,
    get_input,
    get_optional_input,
    is_intermediate,
    make_lazy_tensor,
    remove_unused_nodes,
    replace_value,
)
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import create_session_options, open_session

_INTEGER_TYPES = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT8, ir.DataType.UINT8)
_BLOCK_SIZES = (16, 32, 64, 128, 256)
# ONNX Runtime's optimizer uses these values when it fuses DequantizeLinear and MatMul.
_DEFAULT_BLOCK_SIZE = 32
_ACCURACY_LEVEL = 4
_CODE_COUNT = 16
# A key of `Value.meta`. In a float16 graph, the optimizer fuses after it has widened the MatMul.
COMPUTED_IN_FLOAT32 = "computed_in_float32"


@dataclass(frozen=True)
class _QuantizedTensor:
    """The constant inputs and the attributes of a DequantizeLinear node."""

    values: ir.TensorProtocol
    scales: ir.TensorProtocol
    zero_points: ir.TensorProtocol | None
    axis: int
    block_size: int  # 0 for one scale per tensor or per index of `axis`

    def reshape_parameter(self, parameter: ir.TensorProtocol) -> Array:
        """Return the scales or zero points as float32, with the rank of `values`."""
        array = parameter.numpy().astype(np.float32)
        if self.block_size:
            return array
        rank = len(self.values.shape)
        return array.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])

    def dequantize(self) -> Array:
        def broadcast(parameter: ir.TensorProtocol) -> Array:
            array = self.reshape_parameter(parameter)
            if not self.block_size:
                return array
            return array.take(np.arange(values.shape[self.axis]) // self.block_size, self.axis)

        values = self.values.numpy().astype(np.float32)
        if self.zero_points is not None:
            values -= broadcast(self.zero_points)
        values *= broadcast(self.scales)
        return values.astype(self.scales.dtype.numpy(), copy=False)


def convert_quantized_weights(state: RewriteState) -> None:
    """Use MatMulNBits where the CPU provider's optimizer does, and float weights elsewhere."""
    graph = state.graph
    if not (nodes := find_nodes(graph, "DequantizeLinear", "MatMulBnb4")):
        return
    for node in nodes:
        if node.op_type == "MatMulBnb4":
            _convert_bnb4_matmul(node)
        elif (tensor := _match_quantized_tensor(node)) and not _fuse_matmul(node, tensor):
            weights = make_lazy_tensor(
                tensor.dequantize, tensor.scales.dtype, tensor.values.shape.numpy()
            )
            replace_value(node.outputs[0], add_constant(graph, weights, "dequantized"))
    graph.opset_imports[MICROSOFT_DOMAIN] = 1
    remove_unused_nodes(state.model)


def _match_quantized_tensor(node: ir.Node) -> _QuantizedTensor | None:
    inputs = [get_optional_input(node, index) for index in range(3)]
    if any(value is not None and value.const_value is None for value in inputs):
        return None
    values, scales, zero_points = (value.const_value if value else None for value in inputs)
    if values is None or scales is None or values.dtype not in _INTEGER_TYPES:
        return None
    if get_attribute(node, "output_dtype", 0) not in {0, scales.dtype}:
        return None
    axis = get_attribute(node, "axis", 1) % max(len(values.shape), 1)
    return _QuantizedTensor(values, scales, zero_points, axis, get_attribute(node, "block_size", 0))


def _fuse_matmul(node: ir.Node, tensor: _QuantizedTensor) -> bool:
    """Replace MatMul(x, `node`) with MatMulNBits. Return False if `tensor` has no such form."""
    axis = get_attribute(node, "axis", 1)  # the optimizer does not match a negative one
    if tensor.block_size:
        is_supported = axis == 0 and tensor.block_size in _BLOCK_SIZES
    else:
        is_supported = axis == 1 or tensor.scales.size == 1
    if not is_supported or len(tensor.values.shape) != 2 or not is_intermediate(node.outputs[0]):
        return False
    [(matmul, input_index)] = node.outputs[0].uses()
    if (matmul.op_type, input_index) != ("MatMul", 1):
        return False

    k, n = tensor.values.shape.numpy()
    bits, block_size = tensor.values.dtype.bitwidth, tensor.block_size or _DEFAULT_BLOCK_SIZE
    block_count = -(-k // block_size)
    offset = 1 << (bits - 1) if tensor.values.dtype.is_signed() else 0

    def read_blocks(parameter: ir.TensorProtocol) -> Array:
        return np.broadcast_to(tensor.reshape_parameter(parameter), (block_count, n)).T

    def pack_rows(rows: Array, length: int) -> Array:
        """Return the integers `rows` as unsigned, padded to `length`, with the low nibble first."""
        padded = np.zeros((n, length + -length % (8 // bits)), np.uint8)
        padded[:, : rows.shape[1]] = rows.astype(np.int16) + offset
        return padded if bits == 8 else padded[:, ::2] | padded[:, 1::2] << 4

    def pack_values() -> Array:
        rows = pack_rows(tensor.values.numpy().T, block_count * block_size)
        return rows.reshape(n, block_count, -1)

    def pack_zero_points() -> Array:
        zero_points = tensor.zero_points
        rows = np.zeros((n, block_count)) if zero_points is None else read_blocks(zero_points)
        return pack_rows(rows, block_count)

    scale_type, byte_type = tensor.scales.dtype, ir.DataType.UINT8
    tensors = [
        make_lazy_tensor(pack_values, byte_type, (n, block_count, block_size * bits // 8)),
        make_lazy_tensor(
            lambda: read_blocks(tensor.scales).astype(scale_type.numpy(), order="C"),
            scale_type,
            (n, block_count),
        ),
    ]
    if tensor.zero_points is not None or not offset:  # MatMulNBits defaults to `offset`
        shape = (n, -(-block_count * bits // 8))
        tensors.append(make_lazy_tensor(pack_zero_points, byte_type, shape))
    output = add_node(
        matmul,
        "MatMulNBits",
        [get_input(matmul), *(add_constant(node.graph, data, "nbits") for data in tensors)],
        MICROSOFT_DOMAIN,
        K=k,
        N=n,
        bits=bits,
        block_size=block_size,
        accuracy_level=_ACCURACY_LEVEL,
    )
    output.meta[COMPUTED_IN_FLOAT32] = True
    replace_value(matmul.outputs[0], output)
    return True


def _convert_bnb4_matmul(node: ir.Node) -> None:
    """Dequantize once. The codes are not evenly spaced, so MatMulNBits cannot represent them."""
    codes, scales = (get_input(node, index).const_value for index in (1, 2))
    if codes is None or scales is None or not get_attribute(node, "transB", 1):
        return
    k, n, block_size, quant_type = (
        get_attribute(node, name) for name in ("K", "N", "block_size", "quant_type")
    )

    def dequantize() -> Array:
        code_values = _read_code_values(quant_type)
        pairs = np.stack(np.meshgrid(code_values, code_values, indexing="ij"), -1).reshape(-1, 2)
        values: Array = pairs[codes.numpy().ravel()].ravel()[: n * k]  # the high nibble is first
        values *= np.repeat(scales.numpy().astype(np.float32), block_size)[: n * k]
        return values.reshape(n, k).T.astype(scales.dtype.numpy(), copy=False)

    weights = add_constant(node.graph, make_lazy_tensor(dequantize, scales.dtype, (k, n)), "bnb4")
    replace_value(node.outputs[0], add_node(node, "MatMul", [get_input(node), weights]))


@functools.cache
def _read_code_values(quant_type: int) -> Array:
    """Return the value of each FP4 or NF4 code, as the stock operator computes it."""
    codes = np.arange(_CODE_COUNT, dtype=np.uint8)
    arrays = {
        "identity": np.eye(_CODE_COUNT, dtype=np.float32),
        "codes": codes[::2] << 4 | codes[1::2],
        "scales": np.ones(1, np.float32),
    }
    inputs = [ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in arrays.items()]
    attributes = {"K": _CODE_COUNT, "N": 1, "block_size": _CODE_COUNT, "quant_type": quant_type}
    output = ir.val("values", ir.DataType.FLOAT)
    node = ir.node("MatMulBnb4", inputs, attributes, domain=MICROSOFT_DOMAIN, outputs=[output])
    opsets = {"": 18, MICROSOFT_DOMAIN: 1}
    graph = ir.Graph(inputs, [output], nodes=[node], opset_imports=opsets, name="codes")
    serialized_model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    session = open_session(serialized_model, create_session_options(1), Provider())
    return np.ravel(session.run(None, arrays)[0])
