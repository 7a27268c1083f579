"""Latency of the unmodified graph on stock ONNX Runtime at batch size 1.

A timed interval covers the session's calls and token selection, and excludes tokenization.
"""

import time
from collections.abc import Sequence

import numpy as np

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.common import machine
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.iterables import group_by
from gpiqa_ort.engine.interface import SamplingParams
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation.bench_file import (
    BenchPlan,
    LanguageLatency,
    LatencyMeasurement,
    LatencyPercentiles,
)
from gpiqa_ort.model.decoder import Decoder
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.model.provider import CPU
from gpiqa_ort.model.session import (
    create_session_options,
    get_node_placement,
    open_model_session,
)


class _TimedDecoder:
    def __init__(self, model: ModelDirectory, runtime_options: RuntimeOptions) -> None:
        runtime = runtime_options.resolve_defaults()
        provider, self.thread_count = runtime.provider, runtime.threads
        start_time = time.perf_counter()
        session = open_model_session(model, create_session_options(self.thread_count), provider)
        self.load_seconds = time.perf_counter() - start_time
        placement = get_node_placement([session], provider)
        self.cpu_node_fraction = placement.cpu_node_fraction
        self.warning = placement.describe_cpu_ops(provider.name)
        # On CUDA, the first pass at each sequence length also builds kernels for that shape.
        self.warms_each_shape = provider.name != CPU
        self._decoder = Decoder(session, model.config, provider)
        self._reducer = LogitsReducer(provider)
        self.vocabulary_size = self._decoder.vocabulary_size

    def time_generation(self, prompt: Sequence[int], new_token_count: int) -> list[float]:
        """Return the latency in ms of each greedy token. The first includes the prefill."""
        token_ids, kv_cache, latencies_ms = list(prompt), None, []
        for _ in range(new_token_count):
            start_time = time.perf_counter()
            input_ids = np.array([token_ids[kv_cache.length if kv_cache else 0 :]])
            logits, present = self._decoder.forward(input_ids, kv_cache)
            kv_cache = present if self._decoder.has_cache else None
            token_ids.append(self._reducer.sample_token(logits, SamplingParams(), 0))
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
            if token_ids[-1] < 0:
                raise GpiqaError("the model's output is NaN or infinite; use another precision")
        return latencies_ms


def _compute_percentiles(samples: list[float]) -> LatencyPercentiles:
    p50, p90, p99 = np.percentile(samples, [50, 90, 99]).tolist()
    return LatencyPercentiles(p50, p90, p99, samples)


def measure_latency(
    model: ModelDirectory, runtime_options: RuntimeOptions, prompt_length: int, plan: BenchPlan
) -> LatencyMeasurement:
    """Time generation after a random prompt. Peak memory is per process, so use a new one.

    A noisy measurement is repeated once, and the one whose samples vary less is returned.
    """
    decoder = _TimedDecoder(model, runtime_options)
    prompt = np.random.default_rng(0).integers(decoder.vocabulary_size, size=prompt_length).tolist()
    for _ in range(plan.warmup):
        decoder.time_generation(prompt, plan.new_tokens + 1)
    attempts = [_measure_iterations(decoder, prompt, plan)]
    if attempts[0].is_noisy:
        attempts.append(_measure_iterations(decoder, prompt, plan))
    return min(attempts, key=lambda measurement: measurement.relative_iqr)


def _measure_iterations(
    decoder: _TimedDecoder, prompt: Sequence[int], plan: BenchPlan
) -> LatencyMeasurement:
    iterations = [decoder.time_generation(prompt, plan.new_tokens + 1) for _ in range(plan.repeats)]
    first_token_ms = _compute_percentiles([latencies[0] for latencies in iterations])
    next_token_ms = _compute_percentiles(
        [latency for latencies in iterations for latency in latencies[1:]]
    )
    return LatencyMeasurement(
        threads=decoder.thread_count,
        prompt_tokens=len(prompt),
        load_seconds=decoder.load_seconds,
        first_token_ms=first_token_ms,
        next_token_ms=next_token_ms,
        prefill_tokens_per_second=1000 * len(prompt) / first_token_ms.p50,
        decode_tokens_per_second=1000 / next_token_ms.p50,
        peak_memory_bytes=machine.get_peak_memory_bytes(),
        share_of_nodes_on_cpu=decoder.cpu_node_fraction,
    )


def measure_language_latencies(
    model: ModelDirectory, runtime_options: RuntimeOptions, items: Sequence[Item], plan: BenchPlan
) -> tuple[list[LanguageLatency], str | None]:
    """Time one forward pass over each of `items`, and aggregate by language.

    Also return a warning if the provider left expensive nodes on the CPU.
    """
    decoder = _TimedDecoder(model, runtime_options)
    tokenizer = model.load_tokenizer()
    results: list[LanguageLatency] = []
    warm_lengths: set[int] = set()
    for language, language_items in group_by(items, lambda item: item.language).items():
        texts = [item.text for item in language_items]
        encodings = list(tokenizer.encode(texts))
        prompts = [token_ids[-model.config.context_limit :] for token_ids in encodings]
        for _ in range(0 if results else plan.warmup):
            decoder.time_generation(prompts[0], 1)
        latencies_ms = []
        for prompt in prompts:
            if plan.warmup and decoder.warms_each_shape and len(prompt) not in warm_lengths:
                decoder.time_generation(prompt, 1)
                warm_lengths.add(len(prompt))
            latencies_ms.append(decoder.time_generation(prompt, 1)[0])
        token_count = sum(map(len, encodings))
        results.append(
            LanguageLatency(
                language=language,
                threads=decoder.thread_count,
                tokens_per_item=token_count / len(texts),
                tokens_per_byte=token_count / len("".join(texts).encode()),
                item_ms=_compute_percentiles(latencies_ms),
            )
        )
    return results, decoder.warning
