"""Loads the batched engine, and rewrites and validates the graph for it on first use."""

import functools
from pathlib import Path

from gpiqa_ort.common import machine
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.serialization import Json, read_json
from gpiqa_ort.engine import validation
from gpiqa_ort.engine.batched.engine import BatchedEngine
from gpiqa_ort.engine.batched.limits import DEVICE_LIMITS, HOST_LIMITS
from gpiqa_ort.engine.batched.model import BatchedModel
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.model_cache import get_model_cache_entry, verify_weights_unchanged
from gpiqa_ort.engine.rewriting import Rewriter, rewrite_and_validate
from gpiqa_ort.engine.runtime import Runtime
from gpiqa_ort.graph.batching.layout import BODY_FILE, HEAD_FILE, BatchedLayout
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.provider import CPU, Provider
from gpiqa_ort.model.session import (
    NodePlacement,
    Session,
    create_alternating_session_options,
    get_node_placement,
    open_model_session,
)

_METADATA_FILE = "batched.json"
_DEVICE_MEMORY_FRACTION = 0.9  # of the free memory; libraries allocate workspaces on first use
_REWRITE_FUNCTION = "gpiqa_ort.engine.batched.rewriting:rewrite_and_probe"
_PROBE_WEIGHT_COPIES = 16  # in two processes, which may widen the weights to float32


def load_batched_engine(
    model: ModelDirectory, runtime: Runtime
) -> tuple[BatchedEngine, NodePlacement] | str:
    """Return the engine, or the reason why it does not support `model`."""
    provider, thread_count = runtime.provider.without_cudnn_attention(), runtime.threads
    build = functools.partial(_rewrite_and_validate, model, runtime)
    directory = get_model_cache_entry("batched", model, build, *provider.fused_attention_dtypes)
    metadata = read_json(directory / _METADATA_FILE)
    if "fallback_reason" in metadata:
        return str(metadata["fallback_reason"])
    reference_scores = metadata.pop("reference_scores")

    with verify_weights_unchanged(model):
        batched_model = open_batched_model(model, directory, metadata, provider, thread_count)
    placement = get_node_placement(batched_model.sessions, provider)
    if (free_bytes := provider.get_free_device_bytes()) is None:
        limits, budget_bytes = HOST_LIMITS, runtime.memory_bytes - machine.get_resident_bytes()
    else:
        limits, budget_bytes = DEVICE_LIMITS, int(_DEVICE_MEMORY_FRACTION * free_bytes)
    reducer = LogitsReducer(provider, thread_count if provider.device[0] == "cpu" else 1)
    engine = BatchedEngine(batched_model, reducer, limits, budget_bytes)
    if provider.name != CPU:
        validation.validate_provider(model, engine, provider.name, reference_scores)
        batched_model.processed_token_count = 0
    return engine, placement


def _rewrite_and_validate(model: ModelDirectory, runtime: Runtime, directory: Path) -> None:
    rewriter = Rewriter(
        _REWRITE_FUNCTION,
        runtime.provider.fused_attention_dtypes,
        validation.get_reference_length(model),
        _PROBE_WEIGHT_COPIES,
        requires_reference=False,  # another provider may run a graph that the CPU provider cannot
    )
    metadata, source_probe = rewrite_and_validate(rewriter, model, runtime, directory)
    if source_probe:
        metadata["reference_scores"] = validation.to_reference_scores(model, source_probe)
    write_json(directory / _METADATA_FILE, metadata)


def open_batched_model(
    model: ModelDirectory,
    directory: Path,
    metadata: Json,
    provider: Provider,
    thread_count: int,
    is_probe: bool = False,
) -> BatchedModel:
    """A probe runs with float activations, and is too short to gain from prepacked weights."""

    def open_file(file_name: str) -> Session:
        options = create_alternating_session_options(thread_count)
        if is_probe and model.graph_info.is_float:
            options.add_session_config_entry("session.disable_prepacking", "1")
        return open_model_session(model, options, provider, is_probe, directory / file_name)

    body, head = open_file(BODY_FILE), open_file(HEAD_FILE)
    return BatchedModel(body, head, BatchedLayout(**metadata), provider, model.config.context_limit)
