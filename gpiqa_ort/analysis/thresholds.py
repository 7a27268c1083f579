"""The user's limits: thresholds on quality, and requirements on size, memory and speed."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Literal

from gpiqa_ort.common.errors import GpiqaError, require_at_least
from gpiqa_ort.common.machine import parse_size
from gpiqa_ort.options.verdict import (
    DEFAULT_MARGIN,
    DEFAULT_MAX_DRIFT,
    DEFAULT_MAX_KL,
    DEFAULT_MAX_MARGIN_DRIFT,
)

DivergenceMeasure = Literal["kl", "drift", "margin_drift"]


@dataclass(frozen=True)
class Thresholds:
    margin: float = DEFAULT_MARGIN  # the accuracy difference, in points, that counts as no change
    max_drift: float = DEFAULT_MAX_DRIFT  # nats per byte
    max_margin_drift: float | str = DEFAULT_MAX_MARGIN_DRIFT  # 0.2, "0.2" or "20%"
    max_kl: float = DEFAULT_MAX_KL  # nats per token

    def __post_init__(self) -> None:
        require_at_least("margin", self.margin, 0)
        require_at_least("max-drift", self.max_drift, 0)
        require_at_least("max-kl", self.max_kl, 0)
        _parse_margin_drift(self.max_margin_drift)

    @property
    def max_margin_fraction(self) -> float:
        return _parse_margin_drift(self.max_margin_drift)

    @property
    def divergence_limits(self) -> dict[DivergenceMeasure, float]:
        return {
            "kl": self.max_kl,
            "drift": self.max_drift,
            "margin_drift": self.max_margin_fraction,
        }


@dataclass(frozen=True)
class Requirements:
    """What a run must meet to be recommended. A size is a byte count or text such as "150MB"."""

    max_size: str | int | None = None
    max_peak_memory: str | int | None = None
    min_decode_rate: float | None = None  # tokens per second

    def __post_init__(self) -> None:
        _parse_optional_size("max-size", self.max_size)
        _parse_optional_size("max-peak-memory", self.max_peak_memory)
        require_at_least("min-decode-rate", self.min_decode_rate, 0)

    @property
    def max_size_bytes(self) -> int | None:
        return _parse_optional_size("max-size", self.max_size)

    @property
    def max_peak_memory_bytes(self) -> int | None:
        return _parse_optional_size("max-peak-memory", self.max_peak_memory)

    @property
    def needs_bench(self) -> bool:
        return self.max_peak_memory is not None or self.min_decode_rate is not None


def _parse_optional_size(option: str, size: str | int | None) -> int | None:
    if size is None:
        return None
    with contextlib.suppress(GpiqaError):
        if byte_count := parse_size(size):
            return byte_count
    raise GpiqaError(f"{option} must be a size such as 150MB or 1.5GB; got {size!r}")


def _parse_margin_drift(value: float | str) -> float:
    """Return `value` as a fraction. A bare number above 1 is ambiguous, so it is an error."""
    text = str(value).strip()
    is_percentage = text.endswith("%")
    with contextlib.suppress(ValueError):
        fraction = float(text.removesuffix("%")) / (100 if is_percentage else 1)
        if 0 <= fraction <= (sys.float_info.max if is_percentage else 1):
            return fraction
    raise GpiqaError(
        "max-margin-drift must be a percentage such as 20% or a fraction from 0 to 1 such as 0.2; "
        f"got {value!r}"
    )
