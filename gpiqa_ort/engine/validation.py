"""Comparison of a rewritten graph, or another provider, with the source graph on the CPU provider.

The source and rewritten graphs run with float activations, because int8 rounding would mask a
small error.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnxruntime import GraphOptimizationLevel

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.common.subprocesses import run_in_worker
from gpiqa_ort.engine.interface import Engine, Request, RequestGroup
from gpiqa_ort.engine.model_cache import get_model_cache_entry
from gpiqa_ort.engine.plain import PlainEngine
from gpiqa_ort.engine.weight_check import require_finite_weights
from gpiqa_ort.model.decoder import Decoder
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import create_session_options, open_model_session

PROBE_MEMORY_BYTES = 128 << 20
_SCORED_PROBE_TOKENS = 12
_MAX_PROBED_WINDOW = 128
_REFERENCE_PROBE_TOKENS = 48
_REWRITE_TOLERANCE_NATS = 1e-3  # for each token
_FLOAT16_TOLERANCE_NATS = 0.1  # one float16 step of a logit is 0.016 nats
_PROVIDER_TOLERANCE = 0.15  # in standard deviations of the reference log-probs
_INT8_ACCURACY_LEVEL = 4
_FAILURE_PREFIX = "the rewritten graph failed validation"


@dataclass(frozen=True)
class ProbeResult:
    """The log-probs of the probe of `length` tokens, or the reason why there are none."""

    length: int
    logprobs: list[float] = field(default_factory=list)
    error: str | None = None
    is_float16: bool = False  # a rewritten graph has float16 activations

    @property
    def is_valid(self) -> bool:
        return not self.error and bool(np.isfinite(self.logprobs).all())


def get_probe_length(source: ModelDirectory, window_sizes: Sequence[int] = ()) -> int:
    probed_window = max((size for size in window_sizes if size <= _MAX_PROBED_WINDOW), default=0)
    return min(probed_window + _SCORED_PROBE_TOKENS, source.config.context_limit)


def get_reference_length(source: ModelDirectory) -> int:
    """Return the length of the probe on which a provider is validated."""
    return min(_REFERENCE_PROBE_TOKENS, source.config.context_limit)


def probe_source(source: ModelDirectory, length: int, thread_count: int) -> ProbeResult:
    """Score the probe on the unmodified graph. Raise GpiqaError if a weight is not finite."""
    require_finite_weights(source)
    return run_probe(lambda: _load_reference_engine(source, thread_count), length)


def run_probe(
    load_engine: Callable[[], Engine], length: int, is_float16: bool = False
) -> ProbeResult:
    try:
        return ProbeResult(length, _score_probe(load_engine(), length), is_float16=is_float16)
    except GpiqaError as error:
        return ProbeResult(length, error=str(error))
    finally:
        gc.collect()  # unmaps the weights


def compare_probes(expected: ProbeResult, actual: ProbeResult) -> str | None:
    """Return the reason why the rewrite's `actual` does not match `expected`, or None."""
    if error := expected.error or actual.error:
        return f"{_FAILURE_PREFIX}: {error}"
    if not expected.is_valid:
        return "the source graph outputs NaN or infinity on a test input"
    max_error = np.abs(np.subtract(actual.logprobs, expected.logprobs)).max()
    if max_error <= (_FLOAT16_TOLERANCE_NATS if actual.is_float16 else _REWRITE_TOLERANCE_NATS):
        return None
    return f"{_FAILURE_PREFIX}: a log-prob differs by {max_error:.2g} nats"


def validate_weights(source: ModelDirectory, thread_count: int) -> None:
    """Raise GpiqaError if the weights of `source` produce NaN that quantization could mask."""
    get_model_cache_entry("weight_checks", source, lambda _: require_finite_weights(source))
    if _INT8_ACCURACY_LEVEL in source.graph_info.accuracy_levels:
        get_reference_scores(source, thread_count)  # finite weights can produce NaN too


def validate_provider(
    source: ModelDirectory, engine: Engine, provider_name: str, expected: list[float]
) -> None:
    """Raise GpiqaError if the log-probs of `engine` are far from the reference scores `expected`.

    Providers round differently, so the tolerance detects only an incorrect kernel. One example is
    WebGPU attention on a software driver, for sequences of 32 or more tokens.
    """
    if not expected:
        return
    actual = _score_probe(engine, get_reference_length(source))
    mean_error = np.abs(np.subtract(actual, expected)).mean()
    if mean_error > _PROVIDER_TOLERANCE * np.std(expected):
        raise GpiqaError(
            f"{provider_name} computes this model wrongly: log-probs differ from the CPU "
            f"provider's by {mean_error:.2g} nats per token; update the provider and its driver, "
            "select a higher precision with --provider-option, or use --provider cpu"
        )


def to_reference_scores(source: ModelDirectory, probe: ProbeResult) -> list[float]:
    """Return the log-probs of `probe`, which the CPU provider computed on `source`.

    Return an empty list if that provider cannot run the graph, or if a float graph outputs NaN,
    which scoring then reports for each affected item.
    """
    if probe.is_valid:
        return probe.logprobs
    if probe.error or source.graph_info.is_float:
        return []
    raise GpiqaError(
        f"{source.name}: the model's output is NaN or infinite on a test input; check the "
        "checkpoint and export it again"
    )


def get_reference_scores(source: ModelDirectory, thread_count: int) -> list[float]:
    def write_scores(directory: Path) -> None:
        length = get_reference_length(source)
        probe = run_in_worker(f"{__name__}:probe_source", source, length, thread_count)
        write_json(directory / "scores.json", {"scores": to_reference_scores(source, probe)})

    directory = get_model_cache_entry("probes", source, write_scores)
    return list(read_json(directory / "scores.json")["scores"])


def _make_probe(length: int, vocabulary_size: int) -> RequestGroup:
    """Return requests for two random sequences with a common prefix.

    Each request scores one token, so that errors cannot cancel in a sum.
    """
    first = np.random.default_rng(0).integers(vocabulary_size, size=length + 1).astype(np.int32)
    second = np.concatenate([first[: length // 2], first[::-1][:4]])[: length + 1]
    return [
        Request(tokens[:end], end - 1)
        for tokens in (first, second)
        for end in range(len(tokens), max(len(tokens) - _SCORED_PROBE_TOKENS, 1), -1)
    ]


def _score_probe(engine: Engine, length: int) -> list[float]:
    [batch] = engine.score([_make_probe(length, engine.vocabulary_size)])
    return [float(score.logprob) for score in batch[0]]


def _load_reference_engine(source: ModelDirectory, thread_count: int) -> Engine:
    options = create_session_options(thread_count)
    # Either setting prevents ONNX Runtime from making a second copy of the weights.
    if source.graph_info.is_float:
        options.add_session_config_entry("session.disable_prepacking", "1")
    else:
        options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    if source.graph_info.precision == "fp32":
        # A tied head's Transpose then fuses into its MatMul, instead of copying the embedding.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "ConstantFolding"
        )
    session = open_model_session(source, options, Provider(), float_activations=True)
    decoder = Decoder(session, source.config, Provider())
    return PlainEngine(decoder, Provider(), source.graph_info, PROBE_MEMORY_BYTES)
