"""The packed engine's rewrite, which runs in a subprocess."""

from pathlib import Path

from gpiqa_ort.common.serialization import Json
from gpiqa_ort.engine.interface import Engine
from gpiqa_ort.engine.packed.engine import PackedEngine
from gpiqa_ort.engine.packed.model import PackedModel
from gpiqa_ort.engine.validation import PROBE_MEMORY_BYTES, ProbeResult, get_probe_length, run_probe
from gpiqa_ort.graph.pipeline import write_packed_graphs
from gpiqa_ort.kernels import InstructionSet
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.graph_info import INT8_ACTIVATION_ATTRIBUTES, disable_attributes, read_proto


def rewrite_and_probe(
    source: ModelDirectory, directory: Path, isa: InstructionSet, thread_count: int
) -> tuple[Json, ProbeResult | None]:
    """Return the result of `write_packed_graphs`, and the probe's if the graph is supported."""
    metadata = write_packed_graphs(source, directory, isa, thread_count)
    if "fallback_reason" in metadata:
        return metadata, None
    return metadata, probe_rewrite(source, directory, metadata, thread_count)


def probe_rewrite(
    source: ModelDirectory, directory: Path, metadata: Json, thread_count: int
) -> ProbeResult:
    """Score the probe on the rewritten graphs in `directory`."""
    length = get_probe_length(source, metadata["window_sizes"])
    graphs = {name: read_proto(directory / f"{name}.onnx") for name in ("body", "head")}
    # A probe longer than a large window would be too slow, so those are compared by attribute with
    # the windows that the rewrite measured on the source's masks.
    attributes = (attribute for node in graphs["body"].graph.node for attribute in node.attribute)
    windows = [attribute.i for attribute in attributes if attribute.name == "sliding_window"]
    if windows != metadata["window_sizes"]:
        return ProbeResult(length, error="its sliding windows differ")

    def load_engine() -> Engine:
        packed_model = PackedModel(body_path, head_path, metadata)
        return PackedEngine(packed_model, thread_count, PROBE_MEMORY_BYTES)

    body_path, head_path = paths = [directory / f"{name}.probe.onnx" for name in graphs]
    for graph, path in zip(graphs.values(), paths, strict=True):
        disable_attributes(graph, INT8_ACTIVATION_ATTRIBUTES)
        path.write_bytes(graph.SerializeToString())
    try:
        return run_probe(load_engine, length, bool(metadata.get("float16_activations")))
    finally:
        for path in paths:
            path.unlink()
