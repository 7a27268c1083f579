"""The `export` command: convert a checkpoint or an fp32 graph to an ONNX directory."""

import logging
from pathlib import Path
from typing import Unpack

from gpiqa_ort.common.cache import cache_scope
from gpiqa_ort.common.errors import GpiqaError, require_choice
from gpiqa_ort.common.files import atomic_directory
from gpiqa_ort.common.paths import PathLike, require_utf8_path
from gpiqa_ort.common.serialization import Json, read_json
from gpiqa_ort.inputs.export_settings import (
    CALIBRATED_PRECISION,
    PRECISIONS,
    ExportVariant,
    QuantizerSettings,
    apply_activations,
    parse_target_kl,
    parse_target_size,
    validate_calibration_options,
)
from gpiqa_ort.inputs.exports import (
    ExportSource,
    create_export_records,
    require_exporter,
    require_fp32_graph,
    run_exporter,
    seal_export,
)
from gpiqa_ort.model.directory import EXPORT_RECORD, ModelDirectory
from gpiqa_ort.model.sources import open_source
from gpiqa_ort.options.commands import SingleExportKwargs
from gpiqa_ort.options.definition import expand_options

logger = logging.getLogger(__name__)


@expand_options
@cache_scope()
def export(
    model: PathLike,
    out: PathLike,
    precision: str | None = None,
    **options: Unpack[SingleExportKwargs],
) -> Json:
    """Write a standard ONNX directory, validated against `model`, and return its record.

    `model` is a Hub id or a path, of a checkpoint or of an fp32 ONNX model from any exporter.
    `precision` is fp32 by default. `target_size` and `target_kl` choose each matrix's bits instead.
    `activations="fp16"` makes a quantized export for GPUs.
    """
    [variant] = apply_activations([_resolve_variant(precision, options)], options)
    validate_calibration_options(options, [variant])
    output_directory = Path(out).expanduser()
    require_utf8_path(output_directory, "choose another --out")
    with atomic_directory(output_directory) as staging_directory:
        require_exporter()
        settings = QuantizerSettings.from_options(options)
        source = _open_export_source(model, options["onnx_file"])
        [record] = create_export_records(source, [variant], settings)
        run_exporter(source, [(staging_directory, record)], settings.calibration_texts)
        seal_export(staging_directory, settings.calibration_texts)
    size_bytes = sum(path.stat().st_size for path in output_directory.glob("model.onnx*"))
    stored_record = read_json(output_directory / EXPORT_RECORD)
    if reason := stored_record.get("genai_unsupported_reason"):
        logger.warning("onnxruntime-genai cannot run this export, so it has no config: %s", reason)
    return stored_record | {"size_bytes": size_bytes, "folder": str(output_directory)}


def _resolve_variant(precision: str | None, options: SingleExportKwargs) -> ExportVariant:
    size, kl = options["target_size"], options["target_kl"]
    if size is not None and kl is not None:
        raise GpiqaError("--target-size and --target-kl conflict; give only one of them")
    if precision is not None:
        require_choice("precision", precision, PRECISIONS)
    if precision in {None, CALIBRATED_PRECISION}:
        if size is not None:
            return parse_target_size("target-size", size)
        if kl is not None:
            return parse_target_kl(kl)
    elif size is not None or kl is not None:
        flag = "--target-kl" if size is None else "--target-size"
        raise GpiqaError(f"{flag} chooses the bits of each matrix; omit --precision {precision}")
    return ExportVariant(precision or "fp32")


def _open_export_source(model: PathLike, onnx_file: str | None) -> ExportSource:
    source = open_source(model, onnx_file)
    if isinstance(source, ModelDirectory):
        require_fp32_graph(source)
    elif onnx_file:
        raise GpiqaError(f"{source.source} has no ONNX files; omit --onnx-file")
    return source
