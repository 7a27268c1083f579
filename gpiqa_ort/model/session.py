"""Creates ONNX Runtime sessions and their options."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import onnxruntime as ort

from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.graph_info import (
    INT8_ACTIVATION_ATTRIBUTES,
    WINDOWED_CACHE_ATTRIBUTE,
    disable_attributes,
    iter_data_locations,
    read_proto,
)
from gpiqa_ort.model.provider import CPU, Provider

ORT_VERSION = tuple(map(int, ort.__version__.split(".")[:2]))

Session = Any  # onnxruntime.InferenceSession, which ships no type annotations

_EXPENSIVE_OP = re.compile("Attention|MatMul|Gemm")
# The messages of ONNX Runtime's arena, the C++ runtime, CUDA's libraries and DirectML.
_ALLOCATION_FAILURE = re.compile(
    "failed to allocate|available memory of|bad.alloc|out.?of.?memory|alloc(ation)?_failed",
    re.IGNORECASE,
)


def is_allocation_failure(error: BaseException | None) -> bool:
    """Return whether `error` or its cause is a lack of memory, which a smaller input may avoid."""
    return error is not None and (
        isinstance(error, MemoryError)
        or bool(_ALLOCATION_FAILURE.search(str(error)))
        or is_allocation_failure(error.__cause__)
    )


def create_session_options(thread_count: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # errors are raised as exceptions; do not log them too
    return options


def create_alternating_session_options(thread_count: int) -> Any:
    """Return options for one of several sessions that run in turn on the same cores."""
    options = create_session_options(thread_count)
    # The threads of an idle session must not spin.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # a pattern is planned and kept for each input shape
    return options


def create_scoring_session_options(model: ModelDirectory, thread_count: int) -> Any:
    options = create_session_options(thread_count)
    # Exact u8 x s8 matmuls on x86 without VNNI, where the default kernel saturates. It is not set
    # for other graphs, because it fails on quantized weights that have no zero point.
    if model.graph_info.has_integer_matmuls:
        options.add_session_config_entry("session.x64quantprecision", "1")
    # ONNX Runtime 1.24's QDQ optimizations give incorrect logits; 1.32's are verified.
    if model.graph_info.precision == "qdq" and ORT_VERSION < (1, 32):
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


def open_session(graph: Path | bytes, options: Any, provider: Provider) -> Session:
    providers = provider.configure_session(options)
    if provider.name != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no base class
        graph_name = graph if isinstance(graph, Path) else "the graph"
        raise GpiqaError(
            f"{provider.name} could not load {graph_name}: {get_first_line(error)}"
        ) from error
    if provider.name not in session.get_providers():
        raise GpiqaError(
            f"{provider.name} is installed but failed to load; check its driver and libraries, "
            "or use --provider cpu"
        )
    return session


def open_text_session(graph: str, provider: Provider, thread_count: int = 1) -> Session:
    """Open a session on `graph`, which is in ONNX's textual syntax and uses opset 18."""
    import onnx.parser

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    options = create_alternating_session_options(thread_count)
    return open_session(model.SerializeToString(), options, provider)


def open_model_session(
    model: ModelDirectory,
    options: Any,
    provider: Provider,
    float_activations: bool = False,
    rewritten_graph: Path | None = None,
) -> Session:
    """Open a session on the graph of `model`, or on a `rewritten_graph` that uses its data files.

    `float_activations` selects accuracy level 0.
    """
    # A growing KV cache gives the same attention output as a sliding-window cache.
    disabled_attributes = [WINDOWED_CACHE_ATTRIBUTE] * model.graph_info.has_windowed_cache
    if float_activations and any(model.graph_info.accuracy_levels):
        disabled_attributes += INT8_ACTIVATION_ATTRIBUTES
    data_files = model.weight_files[1:]
    has_links = bool(data_files) and any(path.is_symlink() for path in model.weight_files)
    if not (disabled_attributes or has_links or rewritten_graph or model.graph_info.embedding_file):
        return open_session(model.graph, options, provider)

    proto = read_proto(rewritten_graph or model.graph)
    disable_attributes(proto, disabled_attributes)
    if data_files:
        # ONNX Runtime rejects symlinked external data (as in the Hub cache), so resolve the links.
        resolved_paths = dict(
            zip(model.graph_info.data_files, map(Path.resolve, data_files), strict=True)
        )
        data_directory = os.path.commonpath([file.parent for file in resolved_paths.values()])
        for entry in iter_data_locations(proto):
            entry.value = resolved_paths[entry.value].relative_to(data_directory).as_posix()
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", data_directory
        )
    return open_session(proto.SerializeToString(), options, provider)


def create_shrinking_run_options(provider: Provider) -> Any:
    """Return options for a run after which the session's arena releases its unused memory."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", provider.arena_name)
    return options


def run_bound_session(session: Session, binding: Any, run_options: Any = None) -> Any:
    """Run `session`, and return the outputs in the order in which they were bound."""
    try:
        session.run_with_iobinding(binding, run_options)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise GpiqaError(
            f"ONNX Runtime could not run the model: {get_first_line(error)}"
        ) from error
    binding.synchronize_outputs()
    return binding.get_outputs()


class NodePlacement(msgspec.Struct, frozen=True):
    """The part of a model that a provider left to the CPU provider."""

    cpu_node_fraction: float = 1.0
    expensive_cpu_ops: tuple[str, ...] = ()  # the types of its attention and matmul nodes

    def describe_cpu_ops(self, provider_name: str) -> str | None:
        if not self.expensive_cpu_ops:
            return None
        return (
            f"{provider_name} left {' and '.join(self.expensive_cpu_ops)} on the CPU, which is "
            "slow; an export with fp16 activations avoids this on most GPUs (docs/gpu.md)"
        )


def get_node_placement(sessions: Sequence[Session], provider: Provider) -> NodePlacement:
    """Raise GpiqaError if `provider` took no node of `sessions`."""
    if provider.name == CPU:
        return NodePlacement()
    nodes = [
        (subgraph.ep_name, node.op_type)
        for session in sessions
        for subgraph in session.get_provider_graph_assignment_info()
        for node in subgraph.get_nodes()
    ]
    cpu_ops = [op_type for provider_name, op_type in nodes if provider_name == CPU]
    if len(cpu_ops) == len(nodes):
        raise GpiqaError(
            f"{provider.name} took none of the graph, so all of it would run on the CPU; use "
            "another provider or another export, or --provider cpu"
        )
    expensive_ops = sorted(set(filter(_EXPENSIVE_OP.search, cpu_ops)))
    return NodePlacement(len(cpu_ops) / len(nodes), tuple(expensive_ops))
