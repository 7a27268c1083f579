"""The export step of `sweep`: one run of the exporter for all the missing exports of a source.

The exporter writes to a directory of pending exports, which outlives a killed sweep. A finished
export is moved from there into place, so an outdated one stays until its replacement is complete.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import annotate_write_errors
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.common.temporary import remove_path
from gpiqa_ort.inputs.export_settings import ExportVariant, QuantizerSettings
from gpiqa_ort.inputs.exports import (
    ExportSource,
    create_export_records,
    get_source_directory,
    is_export_current,
    is_export_finished,
    require_source_unchanged,
    run_exporter,
    seal_export,
    validate_target_sizes,
)
from gpiqa_ort.report.sweep_directory import SweepDirectory

_Records = dict[str, Json]  # by export name


@dataclass(frozen=True)
class PlannedExport:
    name: str
    source: ExportSource
    variant: ExportVariant


def update_exports(
    directory: SweepDirectory, exports: Sequence[PlannedExport], settings: QuantizerSettings
) -> None:
    """Write each of `exports` that is missing or outdated. Those of a source must be adjacent."""
    missing: list[tuple[ExportSource, _Records]] = []
    for source, group in itertools.groupby(exports, lambda export: export.source):
        variants = {export.name: export.variant for export in group}
        source_records = create_export_records(source, list(variants.values()), settings)
        records = dict(zip(variants, source_records, strict=True))
        _install_finished_exports(directory, source, records, settings)
        records = {
            name: record
            for name, record in records.items()
            if not is_export_current(directory.get_export_path(name), record)
        }
        if records:
            missing.append((source, records))
    remove_path(directory.pending_exports)
    for source, records in missing[1:]:  # the first run of the exporter checks its own
        validate_target_sizes(source, list(records.values()))
    for source, records in missing:
        with annotate_write_errors(directory.pending_exports.parent):
            _export_source(directory, source, records, settings)


def _export_source(
    directory: SweepDirectory, source: ExportSource, records: _Records, settings: QuantizerSettings
) -> None:
    jobs = [(directory.pending_exports / name, record) for name, record in records.items()]
    try:
        for path, _ in jobs:
            path.mkdir(parents=True)
        run_exporter(source, jobs, settings.calibration_texts)
    except BaseException:
        with contextlib.suppress(GpiqaError, OSError):
            require_source_unchanged(source, jobs[0][1])
            _install_finished_exports(directory, source, records, settings)
        raise
    else:
        _install_finished_exports(directory, source, records, settings)
    finally:
        remove_path(directory.pending_exports)


def _install_finished_exports(
    directory: SweepDirectory, source: ExportSource, records: _Records, settings: QuantizerSettings
) -> None:
    for name, record in records.items():
        pending_path, path = directory.pending_exports / name, directory.get_export_path(name)
        if is_export_finished(pending_path, record):
            for temporary_directory in list(filter(Path.is_dir, pending_path.iterdir())):
                remove_path(temporary_directory)  # left by an exporter that was killed
            seal_export(pending_path, settings.calibration_texts)
            directory.remove_or_archive_export(name, get_source_directory(source))
            if path.exists():
                path.rmdir()
            pending_path.rename(path)
