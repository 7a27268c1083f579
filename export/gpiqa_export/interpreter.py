"""Runs a decoder graph node by node in torch, so that autograd gives its gradients.

A node runs in ONNX Runtime instead, and passes no gradient, if `torch_ops` lacks its operator or
gives another result. A graph from any exporter therefore computes the right activations.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from gpiqa_export.torch_ops import OPERATORS
from gpiqa_ort.graph.ir_utils import Array, find_activations, get_signature
from gpiqa_ort.model.graph_info import WINDOWED_CACHE_ATTRIBUTE, disable_attributes
from gpiqa_ort.model.session import create_session_options
from gpiqa_ort.model.signature import LOGITS

# Computes the output of a MatMul or Gather node from its input that is not the weight matrix.
WeightFunction = Callable[[Tensor], Tensor]
_Values = list[Tensor | None]
_RELATIVE_TOLERANCE = 1e-3


def convert_to_tensor(array: Array) -> Tensor:
    """Share the memory of `array`, which may be a read-only mapping of a file."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


class GraphInterpreter:
    def __init__(self, model: ir.Model, default_head_size: int | None) -> None:
        self._model = model
        self._default_head_size = default_head_size
        self._activations = find_activations(model.graph)
        self._is_operator_valid: dict[str, bool] = {}
        self._sessions: dict[ir.Node, Any] = {}
        # Masks, shapes and rotary tables, by node and by the shape of `input_ids`.
        self._static_outputs: dict[tuple[ir.Node, tuple[int, ...]], _Values] = {}

    def compute_logits(
        self, input_ids: Array, weight_functions: Mapping[ir.Node, WeightFunction]
    ) -> Tensor:
        """Run `input_ids` [batch, sequence] with an empty KV cache."""
        graph = self._model.graph
        values: dict[ir.Value, Tensor | None] = dict(self._make_inputs(input_ids))
        last_consumers = {value: node for node in graph for value in _list_inputs(node)}

        def read_value(value: ir.Value | None) -> Tensor | None:
            if value is not None and value.const_value is not None:
                return convert_to_tensor(value.const_value.numpy())
            return None if value is None else values[value]

        for node in graph:
            outputs: _Values
            static_key = node, input_ids.shape
            if node in weight_functions:
                source = read_value(node.inputs[node.op_type == "Gather"])
                assert source is not None
                outputs = [weight_functions[node](source)]
            elif not self._activations.isdisjoint(node.outputs):
                outputs = self._run_node(node, list(map(read_value, _list_inputs(node))))
            elif not (outputs := self._static_outputs.get(static_key, [])):
                inputs = list(map(read_value, _list_inputs(node)))
                outputs = self._static_outputs[static_key] = self._run_in_onnxruntime(node, inputs)
                del self._sessions[node]
            values.update(zip(node.outputs, outputs, strict=False))
            for value in _list_inputs(node):
                if value is not None and last_consumers[value] is node and value.name != LOGITS:
                    values.pop(value, None)
        logits = next(values[value] for value in graph.outputs if value.name == LOGITS)
        assert logits is not None
        return logits

    def _make_inputs(self, input_ids: Array) -> dict[ir.Value, Tensor]:
        signature = get_signature(self._model.graph)
        arrays = signature.make_step_inputs(input_ids, 0)
        for name, state in signature.state_inputs.items():
            shape = state.get_shape(0, self._default_head_size)
            assert shape is not None
            arrays[name] = np.zeros((len(input_ids), *shape), state.numpy_dtype)
        return {
            value: convert_to_tensor(arrays[str(value.name)]) for value in self._model.graph.inputs
        }

    def _run_node(self, node: ir.Node, inputs: _Values) -> _Values:
        shapes = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs]
        variant = repr((node.op_type, list(node.attributes.values()), shapes))
        if variant not in self._is_operator_valid:
            self._is_operator_valid[variant] = self._validate_operator(node, inputs)
        if self._is_operator_valid[variant]:
            return _run_in_torch(node, inputs)
        return self._run_in_onnxruntime(node, inputs)

    def _validate_operator(self, node: ir.Node, inputs: _Values) -> bool:
        """Return whether torch gives ONNX Runtime's value for each output that has a consumer."""
        expected_outputs = self._run_in_onnxruntime(node, inputs)
        try:
            outputs = _run_in_torch(node, inputs)
        except (LookupError, RuntimeError, TypeError, ValueError):  # another operator or variant
            return False
        outputs += [None] * (len(node.outputs) - len(outputs))
        return all(
            _is_close(actual, expected)
            for value, actual, expected in zip(
                node.outputs, outputs, expected_outputs, strict=False
            )
            if value.uses() or value.name == LOGITS
        )

    def _run_in_onnxruntime(self, node: ir.Node, inputs: _Values) -> _Values:
        arrays = {
            str(value.name): tensor.detach().contiguous().numpy()
            for value, tensor in zip(_list_inputs(node), inputs, strict=True)
            if value is not None and tensor is not None
        }
        if node not in self._sessions:
            self._sessions[node] = self._create_session(node, arrays)
        results = iter(self._sessions[node].run(None, arrays))
        return [torch.from_numpy(next(results)) if value.name else None for value in node.outputs]

    def _create_session(self, node: ir.Node, arrays: dict[str, Array]) -> Any:
        helper = onnx.helper
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name]
        proto = helper.make_model(
            helper.make_graph([ir.serde.serialize_node(node)], "node", inputs, outputs),
            opset_imports=[
                helper.make_opsetid(*item) for item in self._model.opset_imports.items()
            ],
            ir_version=self._model.ir_version,
        )
        disable_attributes(proto, [WINDOWED_CACHE_ATTRIBUTE])  # it needs a preallocated cache
        return onnxruntime.InferenceSession(
            proto.SerializeToString(), create_session_options(1), ["CPUExecutionProvider"]
        )


def _list_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs of `node`, then the outer values that its subgraphs read."""
    subgraphs = [item.value for item in node.attributes.values() if item.type.name == "GRAPH"]
    inner_nodes = (inner for subgraph in subgraphs for inner in subgraph.all_nodes())
    inner_inputs = (value for inner in inner_nodes for value in inner.inputs)
    return [*node.inputs, *(value for value in inner_inputs if value and value.graph is node.graph)]


def _run_in_torch(node: ir.Node, inputs: _Values) -> _Values:
    result = OPERATORS[node.op_type](node, *inputs)
    return list(result) if isinstance(result, tuple) else [result]


def _is_close(actual: Tensor | None, expected: Tensor | None) -> bool:
    if actual is None or expected is None:
        return False
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    # The mean, because masked attention scores are infinite or at the limit of float32.
    tolerance = _RELATIVE_TOLERANCE * float(expected.abs().clamp_max(1e4).mean())
    return torch.allclose(actual, expected, _RELATIVE_TOLERANCE, tolerance)
