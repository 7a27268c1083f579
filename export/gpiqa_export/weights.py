"""Finds the weight matrices of a float graph and the nodes that read them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpiqa_ort.graph.ir_utils import (
    Array,
    add_node,
    find_nodes,
    get_input,
    remove_unused_nodes,
    replace_value,
)


@dataclass(frozen=True)
class Weight:
    """A weight matrix and its consumers. A tied embedding has both a MatMul and a Gather."""

    matmul: ir.Node | None  # input 1 is [k, n]
    gather: ir.Node | None  # input 0 is [n, k]
    is_head: bool = False

    @property
    def is_embedding_or_head(self) -> bool:
        return self.is_head or self.gather is not None

    @property
    def shape(self) -> tuple[int, int]:
        """The shape [n, k] of `read_matrix`."""
        if self.gather is not None:
            n, k = _get_initializer(self.gather, 0).shape.numpy()
        else:
            k, n = _get_initializer(self.matmul, 1).shape.numpy()
        return n, k

    def read_matrix(self) -> Array:
        """Return the matrix as [n, k]: one row per output feature or embedding entry."""
        if self.gather is not None:
            return _read_initializer(self.gather, 0)
        return _read_initializer(self.matmul, 1).T


@dataclass(frozen=True)
class BitWidths:
    """Bits per weight for each kind of matrix. A tied embedding uses `head`."""

    layers: int
    embedding: int
    head: int

    def get_bits(self, weight: Weight) -> int:
        if weight.is_head:
            return self.head
        return self.embedding if weight.matmul is None else self.layers


def _get_initializer(node: ir.Node | None, input_index: int) -> ir.TensorProtocol:
    assert node is not None
    tensor = get_input(node, input_index).const_value
    assert tensor is not None
    return tensor


def _read_initializer(node: ir.Node | None, input_index: int) -> Array:
    return _get_initializer(node, input_index).numpy()


def _is_float_matrix(node: ir.Node, input_index: int) -> bool:
    tensor = get_input(node, input_index).const_value
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype.is_floating_point()


def find_lookups(graph: ir.Graph) -> list[ir.Node]:
    """Return the Gather nodes that read a float embedding."""
    return [node for node in find_nodes(graph, "Gather") if _is_float_matrix(node, 0)]


def find_weights(graph: ir.Graph) -> list[Weight]:
    """Return the untied embeddings, then the layers' matrices in graph order, then the head."""
    *matmuls, head = (node for node in find_nodes(graph, "MatMul") if _is_float_matrix(node, 1))
    gathers = find_lookups(graph)
    head_matrix = _read_initializer(head, 1).T
    tied_gather = next(
        (node for node in gathers if np.array_equal(_read_initializer(node, 0), head_matrix)), None
    )
    return [
        *(Weight(None, gather) for gather in gathers if gather is not tied_gather),
        *(Weight(matmul, None) for matmul in matmuls),
        Weight(head, tied_gather, is_head=True),
    ]


def deduplicate_tied_embedding(model: ir.Model) -> None:
    """Replace a tied head's initializer with a Transpose of the embedding."""
    head = find_weights(model.graph)[-1]
    if head.matmul is not None and head.gather is not None:
        transposed = add_node(head.matmul, "Transpose", [get_input(head.gather)], perm=[1, 0])
        replace_value(get_input(head.matmul, 1), transposed)
        remove_unused_nodes(model)
