"""The batched engine's rewrite, which runs in a subprocess."""

from pathlib import Path

from gpiqa_ort.common.serialization import Json
from gpiqa_ort.engine.batched.engine import BatchedEngine
from gpiqa_ort.engine.batched.limits import HOST_LIMITS
from gpiqa_ort.engine.batched.loading import open_batched_model
from gpiqa_ort.engine.interface import Engine
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.validation import ProbeResult, get_reference_length, run_probe
from gpiqa_ort.graph.batching.pipeline import write_batched_graphs
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.provider import Provider

_PROBE_BUDGET_BYTES = 1 << 30


def rewrite_and_probe(
    source: ModelDirectory, directory: Path, fused_dtypes: tuple[str, ...], thread_count: int
) -> tuple[Json, ProbeResult | None]:
    """Return the result of `write_batched_graphs`, and the probe's on the CPU provider."""
    metadata = write_batched_graphs(source, directory, fused_dtypes)
    if "fallback_reason" in metadata:
        return metadata, None

    def load_engine() -> Engine:
        model = open_batched_model(source, directory, metadata, Provider(), thread_count, True)
        return BatchedEngine(model, LogitsReducer(Provider()), HOST_LIMITS, _PROBE_BUDGET_BYTES)

    is_float16 = metadata["cache_dtype"] == "float16"
    return metadata, run_probe(load_engine, get_reference_length(source), is_float16)
