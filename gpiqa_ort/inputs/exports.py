"""Run the exporter on a checkpoint or an fp32 graph, and identify what an export was built from."""

import logging
from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from gpiqa_ort.benchmark.overlap import TextHashes
from gpiqa_ort.common.cache import compute_code_digest
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, require_extra
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.paths import require_utf8_path
from gpiqa_ort.common.serialization import Json, read_json, read_optional_json
from gpiqa_ort.common.subprocesses import run_in_subprocess
from gpiqa_ort.common.version import __version__
from gpiqa_ort.inputs.export_settings import OPTIONAL_RECORD_KEYS, ExportVariant, QuantizerSettings
from gpiqa_ort.model.checkpoint import Checkpoint
from gpiqa_ort.model.directory import CALIBRATION_HASHES, EXPORT_RECORD, ModelDirectory, open_graph

ExportSource = Checkpoint | ModelDirectory
ExportJob = tuple[Path, Json]  # an empty output directory, and the record of its export

_EXPORT_LIBRARIES = ("torch", "transformers", "optimum-onnx", "onnx", "onnx-ir")
logger = logging.getLogger(__name__)


def create_export_records(
    source: ExportSource, variants: Sequence[ExportVariant], settings: QuantizerSettings
) -> list[Json]:
    """Describe everything that each export is built from. This is also its cache key."""
    import importlib.metadata  # slow, and every run imports this module

    require_exporter()
    exporter_versions = [
        compute_code_digest("**/*.py", "**/*.txt", package="gpiqa_export"),
        compute_code_digest("model/**/*.py", "graph/**/*.py", "engine/**/*.py"),
        onnxruntime.__version__,  # its distribution has several names, such as onnxruntime-gpu
        *map(importlib.metadata.version, _EXPORT_LIBRARIES),
    ]
    source_fields = _describe_source(source)
    exporter_fields = {"gpiqa": __version__, "exporter": compute_json_digest(exporter_versions)}
    return [
        source_fields | settings.build_record_fields(variant) | exporter_fields
        for variant in variants
    ]


def _describe_source(source: ExportSource) -> Json:
    if isinstance(source, Checkpoint):
        digest = source.compute_digest()
        return {"source": source.source, "commit": source.commit, "checkpoint": digest}
    summary = source.build_summary()
    # `compare` reads an equal `commit` or `checkpoint` as the same trained weights.
    is_unmodified = not summary.modified_since_export
    return {
        "source": summary.source or summary.name,
        "commit": summary.commit if is_unmodified else None,
        "checkpoint": summary.checkpoint if is_unmodified else None,
        "source_files": source.compute_file_digests(),
    }


def require_fp32_graph(model: ModelDirectory) -> None:
    graph_info = model.graph_info
    if graph_info.precision == "fp16":
        raise GpiqaError(f"{model.graph} has fp16 weights; give the fp32 graph or the checkpoint")
    if not graph_info.is_unquantized_fp32:
        raise GpiqaError(
            f"{model.graph} is already quantized; give the fp32 graph or the checkpoint"
        )
    model.require_valid_export()


def get_source_directory(source: ExportSource) -> Path:
    return source.directory if isinstance(source, Checkpoint) else source.root


def _get_exporter_argument(source: ExportSource) -> Path | ModelDirectory:
    require_utf8_path(get_source_directory(source))
    return source.directory if isinstance(source, Checkpoint) else source


def validate_target_sizes(source: ExportSource, records: Sequence[Json]) -> None:
    """Raise if a size in `records` is unreachable. `run_exporter` starts with the same check."""
    if sizes := [
        record["target_size_bytes"] for record in records if "target_size_bytes" in record
    ]:
        run_in_subprocess(
            "gpiqa_export.size_check:validate_target_size",
            _get_exporter_argument(source),
            min(sizes),
        )


def run_exporter(
    source: ExportSource, jobs: Sequence[ExportJob], calibration_texts: Sequence[str] = ()
) -> None:
    """Export `source` for each of `jobs`, with one trace and one calibration.

    A job's record file appears once it is complete. Progress is shown if INFO messages are logged.
    """
    records = [record for _, record in jobs]
    variants = ", ".join(str(ExportVariant.from_record(record)) for record in records)
    is_calibrated = any(record["rounding"] == "calibrated" for record in records)
    note = "; calibrating takes some minutes" * is_calibrated
    logger.info("exporting %s at %s%s", records[0]["source"], variants, note)
    run_in_subprocess(
        "gpiqa_export.pipeline:export_variants",
        _get_exporter_argument(source),
        list(jobs),
        list(calibration_texts),
        logger.isEnabledFor(logging.INFO),
    )
    require_source_unchanged(source, records[0])


def require_source_unchanged(source: ExportSource, record: Json) -> None:
    if isinstance(source, ModelDirectory):
        source.require_unchanged()  # it caches the digests of its weights
    if not _describe_source(source).items() <= record.items():
        raise GpiqaError(
            f"{get_source_directory(source)} changed during the export; run the command again"
        )


def seal_export(directory: Path, calibration_texts: Sequence[str] = ()) -> None:
    """Add the hashes of its calibration text to a finished export, and record its file digests."""
    record = read_json(directory / EXPORT_RECORD)
    if "calibration" in record:
        hashes = TextHashes.from_texts(calibration_texts)
        (directory / CALIBRATION_HASHES).write_bytes(hashes.to_bytes())
    digests = open_graph(directory / "model.onnx").compute_file_digests()
    write_json(directory / EXPORT_RECORD, record | {"files": digests})


def is_export_finished(directory: Path, record: Json) -> bool:
    """Return True if the exporter wrote an export of `record` to `directory`."""
    try:
        stored_record = read_optional_json(directory / EXPORT_RECORD)
    except GpiqaError:
        return False
    return all(
        stored_record.get(key) == record.get(key) for key in (*record, *OPTIONAL_RECORD_KEYS)
    )


def is_export_current(directory: Path, record: Json) -> bool:
    """Return True if `directory` contains an unmodified export that was built from `record`."""
    try:
        return (
            is_export_finished(directory, record)
            and not open_graph(directory / "model.onnx").build_summary().modified_since_export
        )
    except (GpiqaError, FileNotFoundError):
        return False


def require_exporter() -> None:
    require_extra("export", "exporting a checkpoint to ONNX", "torch", "optimum", "gpiqa_export")
