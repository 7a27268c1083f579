"""Evaluate the token-independent subgraphs of attention: masks, rotary tables and scales.

Their nodes differ between releases of transformers and torch, but their outputs do not, so
evaluating them is more robust than matching them.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from gpiqa_ort.common.errors import get_first_line
from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import (
    EMBEDDING_LOOKUPS,
    GROUP_QUERY_ATTENTION,
    MULTI_HEAD_ATTENTION,
    SWAP_HEAD_AND_SEQUENCE_AXES,
    Array,
    clear_shapes,
    extract_model,
    find_activations,
    find_dependent_values,
    find_nodes,
    get_attribute,
    get_constant,
    get_input,
    get_producer,
    get_signature,
)
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import create_session_options, open_session

_MAX_CONSTANT_SIZE = 1 << 24  # elements; GPT-2 stores its full causal mask as a constant
_Shapes = Mapping[ir.Value, Sequence[int]]


class SubgraphEvaluator:
    """Runs the subgraph that produces one value of `model` in ONNX Runtime."""

    def __init__(self, model: ir.Model, head_size: int | None = None) -> None:
        """`head_size` is used for a KV cache input whose last dimension is symbolic."""
        self._model, self._head_size = model, head_size
        self._embeddings, self._hidden_size = _find_token_embeddings(model.graph)
        self._activations = find_dependent_values(model.graph, [self._embeddings])
        self._signature = get_signature(model.graph)
        self._head_shapes: dict[ir.Value, tuple[int, int, bool]] = {}

    def declare_heads(
        self, value: ir.Value, head_count: int, head_size: int, includes_past: bool = False
    ) -> None:
        """Let subgraphs depend on the shape of `value`: [batch, heads, tokens, head size]."""
        self._head_shapes[value] = head_count, head_size, includes_past

    def evaluate(
        self,
        value: ir.Value,
        past_length: int,
        query_length: int,
    ) -> Array:
        """Compute `value` for one unpadded sequence of `past_length` + `query_length` tokens.

        `value` may depend on the shapes that were declared, but not on the token ids.
        """
        if value in self._activations:
            raise _make_dependency_error(value, "the token ids")
        shapes: dict[ir.Value, Sequence[int]] = {
            heads: (1, head_count, query_length + past_length * includes_past, head_size)
            for heads, (head_count, head_size, includes_past) in self._head_shapes.items()
        }
        # ONNX Runtime's optimizer moves a Shape node ahead of the Transpose that splits the heads.
        for heads, shape in list(shapes.items()):
            transpose = get_producer(heads, "Transpose")
            if transpose and get_attribute(transpose, "perm") == SWAP_HEAD_AND_SEQUENCE_AXES:
                shapes[get_input(transpose)] = [shape[axis] for axis in SWAP_HEAD_AND_SEQUENCE_AXES]
        shapes[self._embeddings] = (1, query_length, self._hidden_size)
        inputs = self._make_inputs(value, past_length, query_length, shapes)
        constant = get_constant(value)
        return self._run_subgraph(value, inputs) if constant is None else constant

    def get_past_shape(self, value: ir.Value, past_length: int) -> tuple[int, ...] | None:
        """Return (1, KV heads, `past_length`, head size) for a KV cache input of static size."""
        state_input = self._signature.state_inputs.get(value.name or "")
        if state_input is None or not state_input.is_kv_cache:
            return None
        shape = state_input.get_shape(past_length, self._head_size)
        return None if shape is None or min(shape) < 0 else (1, *shape)

    def _make_inputs(
        self, output: ir.Value, past_length: int, query_length: int, shapes: _Shapes
    ) -> dict[ir.Value, Array]:
        """Traverse backward from `output`, and create an array for each input of its subgraph."""
        token_ids = np.zeros((1, query_length), np.int64)
        step_inputs = self._signature.make_step_inputs(token_ids, past_length)
        inputs: dict[ir.Value, Array] = {}
        stack, visited = [output], {output}
        while stack:
            value = stack.pop()
            node = value.producer()
            if node is None:
                if value.const_value is not None:
                    if value.const_value.size > _MAX_CONSTANT_SIZE:
                        raise _make_dependency_error(output, f"the weight {value.name!r}")
                elif value.name in step_inputs:
                    inputs[value] = step_inputs[value.name]
                else:
                    raise _make_dependency_error(output, f"the input {value.name!r}")
            elif node.op_type == "Shape" and (
                shape := self.get_past_shape(get_input(node), past_length)
                or shapes.get(get_input(node))
            ):
                axes = slice(get_attribute(node, "start"), get_attribute(node, "end"))
                inputs[value] = np.array(shape[axes], np.int64)
            elif value in shapes:
                inputs[value] = np.zeros(shapes[value], np.float32)
            elif node.op_type in {"Softmax", GROUP_QUERY_ATTENTION, MULTI_HEAD_ATTENTION}:
                raise _make_dependency_error(output, "an earlier attention layer")
            else:
                for node_input in node.inputs:
                    if node_input is not None and node_input not in visited:
                        visited.add(node_input)
                        stack.append(node_input)
        return inputs

    def _run_subgraph(self, output: ir.Value, inputs: dict[ir.Value, Array]) -> Array:
        submodel = extract_model(self._model, list(inputs), [output])
        for graph_input, array in zip(submodel.graph.inputs, inputs.values(), strict=True):
            graph_input.dtype = ir.DataType.from_numpy(array.dtype)
            graph_input.shape = ir.Shape(array.shape)
        clear_shapes(submodel.graph)
        serialized_model = ir.to_proto(submodel).SerializeToString()
        named_inputs = {value.name: array for value, array in inputs.items()}
        try:
            session = open_session(serialized_model, create_session_options(1), Provider())
            return np.asarray(session.run(None, named_inputs)[0])
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise UnsupportedGraphError(
                f"{output.name!r} cannot be evaluated in isolation: {get_first_line(error)}",
                output.producer(),
            ) from error


def _make_dependency_error(output: ir.Value, dependency: str) -> UnsupportedGraphError:
    return UnsupportedGraphError(
        f"attention's mask, scale or rotary table {output.name!r} depends on {dependency}",
        output.producer(),
    )


def _find_token_embeddings(graph: ir.Graph) -> tuple[ir.Value, int]:
    """Return the output of the token embedding lookup, and the hidden size."""
    activations = find_activations(graph)
    for node in find_nodes(graph, *EMBEDDING_LOOKUPS):
        # For a quantized embedding, use its scales: one per block.
        table = get_input(node, 0 if node.op_type == "Gather" else 2)
        if cast := get_producer(table, "Cast"):  # the scales may be stored as float16
            table = get_input(cast)
        tensor = table.const_value
        if get_input(node, 1) in activations and tensor is not None:
            return node.outputs[0], tensor.shape.numpy()[-1] * get_attribute(node, "block_size", 1)
    raise UnsupportedGraphError("the graph has no token embedding lookup")
