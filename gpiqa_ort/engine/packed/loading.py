"""Loads the packed engine, and rewrites the graph for it on first use."""

import functools
from pathlib import Path

from gpiqa_ort.common import machine
from gpiqa_ort.common.digests import compute_file_digest
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.engine.model_cache import get_model_cache_entry
from gpiqa_ort.engine.packed.engine import PackedEngine
from gpiqa_ort.engine.packed.model import PackedModel
from gpiqa_ort.engine.runtime import Runtime
from gpiqa_ort.kernels import InstructionSet, get_library_path
from gpiqa_ort.model.directory import ModelDirectory

_METADATA_FILE = "packed.json"
_SESSION_BYTES = 32 << 20  # the graph structures and their rotary tables
_REWRITE_FUNCTION = "gpiqa_ort.engine.packed.rewriting:rewrite_and_probe"
_PROBE_WEIGHT_COPIES = 3  # stock ONNX Runtime may copy the weights, and the rewrite maps its own


def load_packed_engine(
    model: ModelDirectory, runtime: Runtime, isa: InstructionSet, scratch_directory: Path | None
) -> PackedEngine | str:
    """Return the engine, or the reason why it does not support `model`."""
    build = functools.partial(_rewrite_and_validate, model, isa, runtime)
    if directory := scratch_directory:
        directory.mkdir()
        build(directory)
    else:
        kernels_digest = compute_file_digest(get_library_path())
        directory = get_model_cache_entry("packed", model, build, repr(isa), kernels_digest)
    metadata = read_json(directory / _METADATA_FILE)
    if "fallback_reason" in metadata:
        return str(metadata["fallback_reason"])

    packed_model = PackedModel(directory / "body.onnx", directory / "head.onnx", metadata)
    # The weights are memory-mapped, so they are not resident yet.
    weight_bytes = sum(path.stat().st_size for path in directory.iterdir())
    budget_bytes = (
        runtime.memory_bytes - machine.get_resident_bytes() - weight_bytes - _SESSION_BYTES
    )
    return PackedEngine(packed_model, runtime.threads, budget_bytes)


def _rewrite_and_validate(
    model: ModelDirectory, isa: InstructionSet, runtime: Runtime, directory: Path
) -> None:
    # These modules import onnx, which is slow.
    from gpiqa_ort.engine.rewriting import Rewriter, rewrite_and_validate
    from gpiqa_ort.engine.validation import get_probe_length

    rewriter = Rewriter(_REWRITE_FUNCTION, isa, get_probe_length(model), _PROBE_WEIGHT_COPIES)
    metadata, _ = rewrite_and_validate(rewriter, model, runtime, directory)
    write_json(directory / _METADATA_FILE, metadata)
