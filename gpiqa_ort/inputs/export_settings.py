"""Validate the export options of `export` and `sweep`, and resolve them into settings."""

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpiqa_ort.benchmark.calibration_text import load_calibration_texts
from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, require_choice
from gpiqa_ort.common.machine import parse_size
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.model.provider import get_device_type
from gpiqa_ort.options.model import EFFORTS, ExportKwargs

PRECISIONS = ("fp32", "fp16", "int8", "int4")
ACTIVATIONS = ("fp32", "fp16")  # each is also the precision whose weights are of that type
CALIBRATED_PRECISION = "int4"
OPTIONAL_RECORD_KEYS = ("activations", "target_size_bytes", "target_kl", "calibration")
_SIZES_PER_RANGE = 5
_RANGE_SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class ExportVariant:
    """One of the exports of a source."""

    precision: str
    target_size_bytes: int | None = None
    target_kl: float | None = None
    activations: str | None = None  # "fp16" for a quantized export with those, else None

    @staticmethod
    def from_record(record: Json) -> "ExportVariant":
        return ExportVariant(
            record["precision"],
            record.get("target_size_bytes"),
            record.get("target_kl"),
            record.get("activations"),
        )

    def __str__(self) -> str:
        name = f"kl{self.target_kl:g}" if self.target_kl else self.precision
        if self.target_size_bytes:
            name = f"{self.target_size_bytes / 1e6:.10g}MB"
        return f"{name}-{self.activations}" if self.activations else name


@dataclass(frozen=True)
class QuantizerSettings:
    """The settings that all the calibrated exports of a command share."""

    quick: bool = False
    effort: str | None = None
    calibration_texts: Sequence[str] = field(default=(), repr=False)

    @staticmethod
    def from_options(
        options: ExportKwargs, scored_items: Sequence[Item] = ()
    ) -> "QuantizerSettings":
        """Read the calibration files, which must not contain `scored_items`."""
        paths = options["calibration"] or ()
        paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise GpiqaError("calibration takes file paths; write the text to a file")
        texts = load_calibration_texts(paths, scored_items)
        return QuantizerSettings(options["quick"], options["effort"], texts)

    def build_record_fields(self, variant: ExportVariant) -> Json:
        fields: Json = {
            "precision": variant.precision,
            "activations": variant.activations,
            "rounding": "nearest",
        }
        if variant.precision == CALIBRATED_PRECISION and not self.quick:
            fields |= {
                "rounding": "calibrated",
                "effort": self.effort or EFFORTS[0],
                "target_size_bytes": variant.target_size_bytes,
                "target_kl": variant.target_kl,
                "calibration": compute_json_digest(list(self.calibration_texts))
                if self.calibration_texts
                else None,
            }
        return {key: value for key, value in fields.items() if value is not None}


def apply_activations(
    variants: Sequence[ExportVariant], options: Mapping[str, object]
) -> list[ExportVariant]:
    """Give the quantized `variants` the activations in `options`, or the provider's default.

    That is fp16 on a GPU, because CUDA has no fp32 GroupQueryAttention.
    """
    activations = options.get("activations")
    precisions = [variant.precision for variant in variants]
    if activations is None:
        is_gpu = get_device_type(str(options.get("provider", "cpu"))) != "cpu"
        activations = "fp16" if is_gpu else "fp32"
    else:
        require_choice("activations", activations, ACTIVATIONS)
        if activations not in precisions and set(precisions) <= set(ACTIVATIONS):
            raise GpiqaError(
                f"--activations {activations} applies to int8 and int4, not to {precisions[0]}; "
                f"use --precision int8 or int4 with it, or --precision {activations} alone"
            )
    return [
        replace(variant, activations="fp16")
        if activations == "fp16" and variant.precision not in ACTIVATIONS
        else variant
        for variant in variants
    ]


def list_calibration_flags(options: Mapping[str, object]) -> list[str]:
    """Return the flags of those given `options` that only a calibrated export can apply."""
    return [
        f"--{name.replace('_', '-')}"
        for name in ("target_size", "sizes", "target_kl", "effort", "calibration")
        if options.get(name) not in (None, (), [])
    ]


def validate_calibration_options(options: ExportKwargs, variants: Sequence[ExportVariant]) -> None:
    """Raise if `options` are invalid, or would have no effect on `variants`."""
    if options["effort"] is not None:
        require_choice("effort", options["effort"], EFFORTS)
    if not (flags := list_calibration_flags(options)):
        return
    if options["quick"]:
        raise GpiqaError(f"{flags[0]} needs calibration, which --quick skips; omit one of them")
    if all(variant.precision != CALIBRATED_PRECISION for variant in variants):
        precisions = " or ".join(variant.precision for variant in variants)
        raise GpiqaError(
            f"{flags[0]} applies to {CALIBRATED_PRECISION}, not to {precisions}; omit it, or use "
            f"--precision {CALIBRATED_PRECISION}"
        )


def parse_target_size(option: str, size: str | int) -> ExportVariant:
    with contextlib.suppress(GpiqaError, OverflowError):
        if byte_count := parse_size(size):
            return ExportVariant(CALIBRATED_PRECISION, target_size_bytes=byte_count)
    raise GpiqaError(f"{option} must be a size such as 110MB or 1.5GB; got {size!r}")


def parse_target_kl(kl: float) -> ExportVariant:
    if isinstance(kl, bool) or not isinstance(kl, int | float) or not 0 < kl < math.inf:
        raise GpiqaError(f"target-kl must be above 0, in nats per token, such as 0.05; got {kl!r}")
    return ExportVariant(CALIBRATED_PRECISION, target_kl=float(kl))


def parse_target_sizes(sizes: str | int | Sequence[str | int]) -> list[ExportVariant]:
    """Parse comma-separated sizes and ranges. Return each size once, the largest first."""
    entries = [sizes] if isinstance(sizes, str | int | float) else sizes
    byte_counts = {
        byte_count
        for entry in entries
        for text in str(entry).split(",")
        for byte_count in _expand_size_range(text.strip())
    }
    return [parse_target_size("sizes", count) for count in sorted(byte_counts, reverse=True)]


def _expand_size_range(text: str) -> list[int]:
    """Space the sizes geometrically, because KL falls fastest at the small end."""
    # In 90-150MB, the unit applies to both bounds.
    bounds = re.sub(r"^([\d.]+)\s*-\s*([\d.]+\s*(\D+))$", r"\1\3-\2", text).split("-", 1)
    try:
        lower, upper = (parse_size(bound) for bound in (bounds[0], bounds[-1]))
    except (GpiqaError, OverflowError):
        lower = upper = 0
    if not 0 < lower <= upper:
        raise GpiqaError(
            f"sizes must be a list such as 92MB,106MB or a rising range such as 90MB-150MB; "
            f"got {text!r}"
        )
    fractions = (step / (_SIZES_PER_RANGE - 1) for step in range(1, _SIZES_PER_RANGE - 1))
    rounded_sizes = (
        int(float(f"{lower * (upper / lower) ** fraction:.{_RANGE_SIGNIFICANT_DIGITS}g}"))
        for fraction in fractions
    )
    return [lower, *(size for size in rounded_sizes if lower < size < upper), upper]
