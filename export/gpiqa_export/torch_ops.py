"""Differentiable torch implementations of the ONNX operators that decoders apply to activations.

Each takes the node and its inputs. It need only cover the usual variant of its operator, because
`GraphInterpreter` compares it with ONNX Runtime before relying on it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from gpiqa_ort.graph.ir_utils import GROUP_QUERY_ATTENTION, RMS_NORM, get_attribute

# Returns the first outputs of the node; the others must be KV cache outputs or unused.
Operator = Callable[..., Tensor | tuple[Tensor | None, ...]]


def _wrap_function(function: Callable[..., Tensor]) -> Operator:
    return lambda _node, *inputs: function(*inputs)


def _run_reshape(_node: ir.Node, data: Tensor, shape: Tensor) -> Tensor:
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(shape.tolist())])


def _run_slice(
    _node: ir.Node,
    data: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    slices = [slice(None)] * data.ndim
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        step = 1 if steps is None else int(steps[index])
        slices[index if axes is None else int(axes[index])] = slice(start, end, step)
    return data[tuple(slices)]


def _run_split(node: ir.Node, data: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = get_attribute(node, "axis", 0)
    if sizes is None:
        return data.chunk(len(node.outputs), axis)
    return torch.split(data, sizes.tolist(), axis)


def _run_gather(node: ir.Node, data: Tensor, indices: Tensor) -> Tensor:
    return data[(slice(None),) * (get_attribute(node, "axis", 0) % data.ndim) + (indices,)]


def _run_reduce_mean(node: ir.Node, data: Tensor, axes: Tensor | None = None) -> Tensor:
    dimensions = get_attribute(node, "axes") if axes is None else axes.tolist()
    return data.mean(dimensions, keepdim=bool(get_attribute(node, "keepdims", 1)))


def _run_conv(node: ir.Node, data: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    padded = functional.pad(data, get_attribute(node, "pads", (0, 0)))
    return functional.conv1d(padded, kernel, bias, groups=get_attribute(node, "group", 1))


def _run_causal_conv(
    _node: ir.Node, data: Tensor, kernel: Tensor, bias: Tensor | None, state: Tensor
) -> Tensor:
    return functional.conv1d(torch.cat([state, data], -1), kernel, bias, groups=len(kernel))


def _run_gelu(node: ir.Node, data: Tensor, bias: Tensor | None = None) -> Tensor:
    default = "tanh" if node.op_type == "FastGelu" else "none"
    approximation = get_attribute(node, "approximate", default)
    return functional.gelu(data if bias is None else data + bias, approximate=approximation)


def _run_norm(node: ir.Node, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    epsilon = get_attribute(node, "epsilon", 1e-5)
    if "Simplified" in node.op_type:
        return data * torch.rsqrt(data.square().mean(-1, keepdim=True) + epsilon) * weight
    return functional.layer_norm(data, weight.shape, weight, bias, epsilon)


def _run_skip_norm(
    node: ir.Node, data: Tensor, skip: Tensor, *parameters: Tensor
) -> tuple[Tensor | None, ...]:
    skip_sum = data + skip
    return _run_norm(node, skip_sum, *parameters), None, None, skip_sum


def _split_heads(data: Tensor, head_count: int) -> Tensor:
    return data.reshape(*data.shape[:2], head_count, -1).transpose(1, 2)


def _apply_rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `heads` [batch, heads, sequence, head size], whose positions start at 0."""
    length, pair_count = heads.shape[2], cos.shape[1]
    cos, sin = cos[:length], sin[:length]
    first, second, rest = heads.tensor_split([pair_count, 2 * pair_count], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _run_rotary_embedding(
    node: ir.Node, data: Tensor, _positions: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    head_count = get_attribute(node, "num_heads") or data.shape[-1] // (2 * cos.shape[1])
    return _apply_rotary(_split_heads(data, head_count), cos, sin).transpose(1, 2).flatten(2)


def _run_attention(node: ir.Node, query: Tensor, key: Any, value: Any, *inputs: Any) -> Tensor:
    """GroupQueryAttention with an empty KV cache and no padding."""
    head_count, kv_head_count = (
        get_attribute(node, name) for name in ("num_heads", "kv_num_heads")
    )
    if key is None:
        packed = _split_heads(query, head_count + 2 * kv_head_count)
        query, key, value = torch.split(packed, [head_count, kv_head_count, kv_head_count], 1)
    else:
        query = _split_heads(query, head_count)
        key, value = _split_heads(key, kv_head_count), _split_heads(value, kv_head_count)
    if get_attribute(node, "do_rotary"):
        query, key = (_apply_rotary(heads, *inputs[4:6]) for heads in (query, key))
    key, value = (heads.repeat_interleave(head_count // kv_head_count, 1) for heads in (key, value))
    length, head_size = query.shape[2:]
    scores = (query * (get_attribute(node, "scale") or head_size**-0.5)) @ key.mT
    if softcap := get_attribute(node, "softcap"):
        scores = (scores / softcap).tanh() * softcap
    is_visible = torch.ones(length, length, dtype=torch.bool).tril()
    if (window_size := get_attribute(node, "local_window_size", -1)) > 0:
        is_visible = is_visible.triu(1 - window_size)
    probabilities = (scores + torch.where(is_visible, 0.0, -torch.inf)).softmax(-1)
    return torch.matmul(probabilities, value).transpose(1, 2).flatten(2)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Div": torch.div,
    "Erf": torch.erf,
    "Expand": lambda data, shape: data.expand(np.broadcast_shapes(data.shape, shape.tolist())),
    "IsNaN": torch.isnan,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pow": lambda data, exponent: data ** exponent.item(),
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda data, axes: data.squeeze(axes.reshape(-1).tolist()),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Unsqueeze": lambda data, axes: data.unsqueeze(axes.item()),
    "Where": torch.where,
}
OPERATORS: dict[str, Operator] = {
    **{op_type: _wrap_function(function) for op_type, function in _FUNCTIONS.items()},
    "CausalConvWithState": _run_causal_conv,
    "Concat": lambda node, *inputs: torch.cat(inputs, get_attribute(node, "axis")),
    "Conv": _run_conv,
    "FastGelu": _run_gelu,
    "Gather": _run_gather,
    "Gelu": _run_gelu,
    GROUP_QUERY_ATTENTION: _run_attention,
    "LayerNormalization": _run_norm,
    "QuickGelu": lambda node, data: data * (data * get_attribute(node, "alpha", 1.702)).sigmoid(),
    "ReduceMean": _run_reduce_mean,
    "Reshape": _run_reshape,
    RMS_NORM: _run_norm,
    "RotaryEmbedding": _run_rotary_embedding,
    "SkipLayerNormalization": _run_skip_norm,
    "SkipSimplifiedLayerNormalization": _run_skip_norm,
    "Slice": _run_slice,
    "Softmax": lambda node, data: data.softmax(get_attribute(node, "axis", -1)),
    "Split": _run_split,
    "Transpose": lambda node, data: data.permute(get_attribute(node, "perm")),
}
