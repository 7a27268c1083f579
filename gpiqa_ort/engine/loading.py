"""Engine selection."""

from pathlib import Path

import msgspec

from gpiqa_ort.common import machine
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.engine.interface import Engine
from gpiqa_ort.engine.model_cache import verify_weights_unchanged
from gpiqa_ort.engine.packed.loading import load_packed_engine
from gpiqa_ort.engine.runtime import Runtime
from gpiqa_ort.kernels import (
    KernelLibraryError,
    choose_instruction_set,
)
from gpiqa_ort.model.decoder import Decoder
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.provider import CPU
from gpiqa_ort.model.session import (
    NodePlacement,
    create_scoring_session_options,
    get_node_placement,
    open_model_session,
)


class LoadedEngine(msgspec.Struct, frozen=True):
    engine: Engine
    instruction_set: str | None = None
    fallback_reason: str | None = None  # set if the plain engine replaces a faster engine
    placement: NodePlacement = NodePlacement()
    target: str | None = None  # the device whose arithmetic the packed engine computes


def load_engine(
    model: ModelDirectory, runtime: Runtime, scratch_directory: Path | None = None
) -> LoadedEngine:
    """Load the engine of `runtime` if it supports `model`, or else the plain engine.

    The default is the packed engine on the CPU provider, and the batched engine on any other.

    If `scratch_directory` is given, create it and write the packed graphs there, not to the cache.
    """
    if runtime.engine == "plain":
        return _load_plain_engine(model, runtime, None)
    if runtime.engine == "batched" or runtime.provider.name != CPU:
        return _load_batched_engine(model, runtime)
    try:
        isa = choose_instruction_set(runtime.instruction_set, runtime.target)
    except KernelLibraryError as error:
        return _load_plain_engine(model, runtime, str(error))

    engine = load_packed_engine(model, runtime, isa, scratch_directory)
    if isinstance(engine, str):
        return _load_plain_engine(model, runtime, engine)
    return LoadedEngine(engine, isa.name, target=isa.target)


def _load_batched_engine(model: ModelDirectory, runtime: Runtime) -> LoadedEngine:
    from gpiqa_ort.engine.batched.loading import load_batched_engine  # imports onnx

    _require_host_arithmetic(runtime, None)
    result = load_batched_engine(model, runtime)
    if isinstance(result, str):
        return _load_plain_engine(model, runtime, result)
    engine, placement = result
    return LoadedEngine(engine, placement=placement)


def _load_plain_engine(
    model: ModelDirectory, runtime: Runtime, fallback_reason: str | None
) -> LoadedEngine:
    # These modules import onnx, which is slow.
    from gpiqa_ort.engine.plain import PlainEngine
    from gpiqa_ort.engine.validation import (
        get_reference_scores,
        validate_provider,
        validate_weights,
    )

    _require_host_arithmetic(runtime, fallback_reason)
    provider = runtime.provider.without_cudnn_attention()
    with verify_weights_unchanged(model):
        validate_weights(model, runtime.threads)
        session = open_model_session(
            model, create_scoring_session_options(model, runtime.threads), provider
        )
        placement = get_node_placement([session], provider)
        decoder = Decoder(session, model.config, provider)
    budget_bytes = runtime.memory_bytes - machine.get_resident_bytes()
    engine = PlainEngine(decoder, provider, model.graph_info, budget_bytes)
    if provider.name != CPU:
        expected = get_reference_scores(model, runtime.threads)
        validate_provider(model, engine, provider.name, expected)
        engine.processed_token_count = 0
    return LoadedEngine(engine, None, fallback_reason, placement)


def _require_host_arithmetic(runtime: Runtime, fallback_reason: str | None) -> None:
    """Raise GpiqaError if --target is set: stock operators compute the host's arithmetic."""
    if runtime.target:
        cause = fallback_reason or "--engine or --provider selects another engine"
        raise GpiqaError(
            f"--target {runtime.target} needs the packed engine, but {cause}; omit --target"
        )
