"""Rewrites a graph for an engine, and validates the result against the source graph.

The work runs in subprocesses, so that the first run has the peak memory of later runs.
"""

import contextlib
import pkgutil
from dataclasses import dataclass
from pathlib import Path

from gpiqa_ort.common import machine
from gpiqa_ort.common.imports import defer_imports, pause_garbage_collection
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.common.subprocesses import run_in_worker, start_worker
from gpiqa_ort.engine import validation
from gpiqa_ort.engine.runtime import Runtime
from gpiqa_ort.engine.validation import ProbeResult
from gpiqa_ort.model.directory import ModelDirectory

_MIN_CONCURRENT_MODEL_BYTES = 16 << 20  # a smaller model's probe is faster than a process's start
_SUBPROCESS_BYTES = 400 << 20  # two interpreters, and the activations of the probes
# onnx-ir imports these for arithmetic on symbolic dimensions, which no pass uses.
_UNUSED_MODULES = ("sympy", "onnx_ir._symbolic_shapes")


@dataclass(frozen=True)
class Rewriter:
    """An engine's rewrite.

    `function`, given as `module:name`, is called with (source, directory, `target`, thread count).
    It returns its metadata and the probe of its graphs, or only `fallback_reason` and None.
    """

    function: str
    target: object
    probe_length: int  # the function may choose another, such as for a sliding window
    weight_copy_count: int  # in memory, while both graphs are probed at once
    requires_reference: bool = True  # if False, a source that gives no log-probs is not compared


def rewrite_and_validate(
    rewriter: Rewriter, source: ModelDirectory, runtime: Runtime, directory: Path
) -> tuple[Json, ProbeResult | None]:
    """Write the graphs to `directory`. Return their metadata, and the probe of `source`.

    If they cannot replace `source`, leave `directory` empty and return `fallback_reason` and None.
    """
    is_concurrent = _can_probe_concurrently(rewriter, source, runtime)
    with contextlib.ExitStack() as stack:
        if is_concurrent:
            arguments = source, rewriter.probe_length, runtime.threads - 1
            wait_for_expected = stack.enter_context(
                start_worker(f"{validation.__name__}:probe_source", *arguments)
            )
        metadata, actual, expected = run_in_worker(
            f"{__name__}:run_rewriter", rewriter, source, directory, runtime.threads, is_concurrent
        )
        if actual and not expected:
            expected = wait_for_expected()
    reason = metadata.get("fallback_reason")
    if not reason and (expected.is_valid or rewriter.requires_reference):
        reason = validation.compare_probes(expected, actual)
    if not reason:
        return metadata, expected
    for path in directory.iterdir():
        path.unlink()
    return {"fallback_reason": reason}, None


def run_rewriter(
    rewriter: Rewriter,
    source: ModelDirectory,
    directory: Path,
    thread_count: int,
    has_concurrent_probe: bool,
) -> tuple[Json, ProbeResult | None, ProbeResult | None]:
    """Return the result of `rewriter.function`, and the probe of `source` if it is needed."""
    with pause_garbage_collection(), defer_imports(*_UNUSED_MODULES):
        rewrite_and_probe = pkgutil.resolve_name(rewriter.function)
    metadata, actual = rewrite_and_probe(source, directory, rewriter.target, thread_count)
    if actual is None or (has_concurrent_probe and actual.length == rewriter.probe_length):
        return metadata, actual, None
    return metadata, actual, validation.probe_source(source, actual.length, thread_count)


def _can_probe_concurrently(rewriter: Rewriter, source: ModelDirectory, runtime: Runtime) -> bool:
    size_bytes = source.size_bytes
    required_bytes = rewriter.weight_copy_count * size_bytes + _SUBPROCESS_BYTES
    return (
        size_bytes >= _MIN_CONCURRENT_MODEL_BYTES
        and runtime.threads > 1
        and runtime.memory_bytes >= machine.get_resident_bytes() + required_bytes
    )
