"""The schema of a bench file. Every field name is a stored key; docs/formats.md describes them."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from gpiqa_ort.common.machine import Machine
from gpiqa_ort.common.serialization import decode_json, require_format_version
from gpiqa_ort.model.directory import ModelSummary

BENCH_FORMAT_VERSION = 1
MAX_RELATIVE_IQR = 0.2  # a measurement whose samples vary more is noisy
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]


@dataclass(frozen=True)
class LatencyPercentiles:
    p50: NonNegativeFloat
    p90: NonNegativeFloat
    p99: NonNegativeFloat
    samples: list[NonNegativeFloat]

    @property
    def quartiles(self) -> tuple[float, float]:
        """The 25th and the 75th percentile."""
        if len(self.samples) < 2:
            return self.p50, self.p50
        lower, _, upper = statistics.quantiles(self.samples, method="inclusive")
        return lower, upper

    @property
    def relative_iqr(self) -> float:
        """The interquartile range as a fraction of the median."""
        lower, upper = self.quartiles
        return (upper - lower) / self.p50 if self.p50 else 0


@dataclass(frozen=True)
class LatencyMeasurement:
    """The latency and memory for one thread count and prompt length."""

    threads: int
    prompt_tokens: int
    load_seconds: NonNegativeFloat
    first_token_ms: LatencyPercentiles
    next_token_ms: LatencyPercentiles
    prefill_tokens_per_second: NonNegativeFloat
    decode_tokens_per_second: NonNegativeFloat
    peak_memory_bytes: NonNegativeFloat
    share_of_nodes_on_cpu: NonNegativeFloat

    @property
    def relative_iqr(self) -> float:
        return max(self.first_token_ms.relative_iqr, self.next_token_ms.relative_iqr)

    @property
    def is_noisy(self) -> bool:
        return self.relative_iqr > MAX_RELATIVE_IQR


@dataclass(frozen=True)
class LanguageLatency:
    """The latency of one forward pass over an item's prompt and all of its solutions."""

    language: str
    threads: int
    tokens_per_item: NonNegativeFloat
    tokens_per_byte: NonNegativeFloat
    item_ms: LatencyPercentiles


@dataclass(frozen=True)
class BenchPlan:
    new_tokens: int  # decoded in each iteration
    repeats: int  # timed iterations
    warmup: int  # untimed iterations


@dataclass(frozen=True)
class BenchFile:
    kind: Literal["gpiqa bench"]
    format_version: int
    model: ModelSummary
    provider: str
    onnxruntime: str
    machine: Machine
    plan: BenchPlan
    measurements: Annotated[list[LatencyMeasurement], msgspec.Meta(min_length=1)]
    languages: list[LanguageLatency]


def read_bench_file(path: Path) -> BenchFile:
    require_format_version(content := path.read_bytes(), BENCH_FORMAT_VERSION, path)
    return decode_json(BenchFile, content, path)
