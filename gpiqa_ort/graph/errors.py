"""The two ways in which a graph pass fails: an unsupported graph, or a bug in the pass."""

import onnx_ir as ir

from gpiqa_ort.common.errors import GpiqaError


class UnsupportedGraphError(Exception):
    """A pass cannot preserve the graph's semantics, so the caller uses the original graph.

    `node` is the node that was rejected, or None if `reason` concerns the graph's inputs, outputs
    or config. The pipeline sets `pass_name`.
    """

    def __init__(self, reason: str, node: ir.Node | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node
        self.pass_name: str | None = None

    def __str__(self) -> str:
        location = [f"pass {self.pass_name}"] if self.pass_name else []
        if self.node is not None:
            location.append(f"{self.node.op_type} node {self.node.name!r}")
        return f"{self.reason} ({', '.join(location)})" if location else self.reason


class GraphPassError(GpiqaError):
    """A pass raised an unexpected exception. It is never cached or treated as a fallback."""
