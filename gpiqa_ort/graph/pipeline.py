"""The ordered list of graph passes, and the entry points of the packed engine and the exporter."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.graph.errors import GraphPassError, UnsupportedGraphError
from gpiqa_ort.graph.fusion.attention import fuse_attention
from gpiqa_ort.graph.fusion.branches import inline_branches
from gpiqa_ort.graph.fusion.canonicalization import canonicalize_graph, fold_weight_views
from gpiqa_ort.graph.fusion.dequantization import convert_quantized_weights
from gpiqa_ort.graph.fusion.multi_head_attention import convert_multi_head_attention
from gpiqa_ort.graph.fusion.norms import fuse_rms_norms
from gpiqa_ort.graph.fusion.step_inputs import (
    fold_attention_biases,
    fold_rotary_embeddings,
    remove_logits_slice,
)
from gpiqa_ort.graph.lowering import linear
from gpiqa_ort.graph.lowering.attention import lower_attention
from gpiqa_ort.graph.lowering.float16 import insert_roundings, widen_float16
from gpiqa_ort.graph.lowering.head import split_lm_head
from gpiqa_ort.graph.lowering.preconditions import check_decoder, check_precision
from gpiqa_ort.graph.lowering.recurrent import cancel_transposes, lower_recurrent_layers
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.graph.storage import load_graph, save_graph
from gpiqa_ort.kernels import InstructionSet
from gpiqa_ort.model.config import ModelConfig
from gpiqa_ort.model.decoder import Decoder
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import create_scoring_session_options, open_model_session


@dataclass(frozen=True)
class GraphPass:
    """A function that mutates a `RewriteState`, or raises `UnsupportedGraphError`."""

    apply: Callable[[RewriteState], None]
    in_export: bool = False  # the exporter runs it too
    is_stock: bool = False  # it emits stock operators only, and keeps the graph's types and weights
    requires_gemm: bool = False  # skipped for an instruction set with no GEMM kernel

    @property
    def name(self) -> str:
        return self.apply.__name__


PASSES = (
    GraphPass(inline_branches, is_stock=True),
    GraphPass(check_decoder, is_stock=True),
    GraphPass(canonicalize_graph, in_export=True, is_stock=True),
    GraphPass(convert_quantized_weights),
    GraphPass(widen_float16),
    GraphPass(fold_weight_views, in_export=True),
    GraphPass(fuse_rms_norms, in_export=True, is_stock=True),
    GraphPass(remove_logits_slice, is_stock=True),
    GraphPass(convert_multi_head_attention, is_stock=True),
    GraphPass(fuse_attention, in_export=True, is_stock=True),
    GraphPass(fold_attention_biases, is_stock=True),
    GraphPass(fold_rotary_embeddings, is_stock=True),
    GraphPass(lower_attention),
    GraphPass(lower_recurrent_layers),
    GraphPass(insert_roundings),
    GraphPass(cancel_transposes),
    GraphPass(linear.split_skip_norms, requires_gemm=True),
    GraphPass(linear.lower_matmuls, requires_gemm=True),
    GraphPass(linear.fold_biases, requires_gemm=True),
    GraphPass(linear.merge_qkv_projections, requires_gemm=True),
    GraphPass(linear.fold_roundings, requires_gemm=True),
    GraphPass(linear.fold_silu_gates, requires_gemm=True),
    GraphPass(linear.fold_rms_norms, requires_gemm=True),
    GraphPass(linear.fold_residuals, requires_gemm=True),
    GraphPass(linear.pack_linear_weights, requires_gemm=True),
    GraphPass(split_lm_head),
)
# These reduce every layout to one form, with GroupQueryAttention.
STOCK_PASSES = tuple(graph_pass for graph_pass in PASSES if graph_pass.is_stock)


def run_passes(state: RewriteState, passes: Iterable[GraphPass]) -> None:
    for graph_pass in passes:
        with annotate_errors(graph_pass.name):
            graph_pass.apply(state)


def load_fused_model(graph_path: Path, config: ModelConfig) -> ir.Model:
    """Load a traced graph and run the export passes on it.

    Attention stays unfused if it matches no pattern or the stock operator cannot run it.
    """

    def load_and_rewrite(passes: Iterable[GraphPass]) -> ir.Model:
        state = RewriteState(load_graph(graph_path), config, for_export=True)
        run_passes(state, passes)
        return state.model

    export_passes = [graph_pass for graph_pass in PASSES if graph_pass.in_export]
    with contextlib.suppress(UnsupportedGraphError):
        return load_and_rewrite(export_passes)
    # A pass that raises may leave the model partly rewritten, so the retry reloads it.
    return load_and_rewrite(
        graph_pass for graph_pass in export_passes if graph_pass.apply is not fuse_attention
    )


def write_packed_graphs(
    source: ModelDirectory, output_directory: Path, isa: InstructionSet, thread_count: int = 1
) -> Json:
    """Rewrite `source` for the packed engine, as body.onnx and head.onnx in `output_directory`.

    Return `floats_per_slot`, `vocabulary_size` and `window_sizes` (each layer's sliding window
    size, 0 for full attention). A float16 graph also has `float16_activations` and `cache_dtype`.
    A hybrid graph also has `floats_per_state`. For an unsupported graph, return only
    `fallback_reason`.
    """
    return run_rewrite(
        source, lambda: _rewrite_and_save(source, output_directory, isa, thread_count)
    )


def run_rewrite(source: ModelDirectory, rewrite: Callable[[], Json]) -> Json:
    """Return the result of `rewrite`, or only `fallback_reason` if `source` is unsupported."""
    try:
        return rewrite()
    except UnsupportedGraphError as error:
        return {"fallback_reason": str(error)}
    except GraphPassError as error:
        message = f"{error}; --engine plain runs the graph without rewriting it"
        cause = error.__cause__
    # The passes assume a valid model. For a malformed one, this raises ONNX Runtime's diagnosis.
    session = open_model_session(source, create_scoring_session_options(source, 1), Provider())
    Decoder(session, source.config, Provider())
    raise GraphPassError(message) from cause


def _rewrite_and_save(
    source: ModelDirectory, output_directory: Path, isa: InstructionSet, thread_count: int
) -> Json:
    with annotate_errors(check_precision.__name__):
        check_precision(source.graph_info)
    with annotate_errors(load_graph.__name__):
        model = load_graph(source.graph)
    state = RewriteState(model, source.config, isa=isa)
    run_passes(
        state,
        (graph_pass for graph_pass in PASSES if isa.nr or not graph_pass.requires_gemm),
    )
    with annotate_errors(save_graph.__name__):
        for stem, submodel in state.submodels.items():
            save_graph(submodel, output_directory / f"{stem}.onnx", thread_count)
    metadata: Json = {
        "floats_per_slot": state.floats_per_slot,
        "vocabulary_size": state.vocabulary_size,
        "window_sizes": state.window_sizes,
    }
    if state.floats_per_state:
        metadata["floats_per_state"] = state.floats_per_state
    if state.has_float16_activations:
        metadata |= {"float16_activations": True, "cache_dtype": state.cache_dtype}
    return metadata


@contextlib.contextmanager
def annotate_errors(pass_name: str) -> Iterator[None]:
    """Add `pass_name` to an `UnsupportedGraphError`, and wrap a bug in a `GraphPassError`."""
    try:
        yield
    except UnsupportedGraphError as error:
        error.pass_name = pass_name
        raise
    except (GpiqaError, OSError, MemoryError):
        raise  # caused by the input files or the host, not by the pass
    except Exception as error:
        # The traceback does not cross the subprocess boundary, so the message has its last frame.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise GraphPassError(
            f"internal error in graph pass {pass_name} ({type(error).__name__} at "
            f"{Path(frame.filename).name}:{frame.lineno}: {get_first_line(error)})"
        ) from error
