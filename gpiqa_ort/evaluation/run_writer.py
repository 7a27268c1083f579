"""Writes a run directory so that an interrupted run can resume."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.common.errors import GpiqaError, SignatureMismatchError
from gpiqa_ort.common.files import annotate_write_errors, atomic_file, list_entries, write_json
from gpiqa_ort.common.serialization import Json, decode_json, encode_json_line
from gpiqa_ort.common.temporary import is_temporary, remove_orphans
from gpiqa_ort.evaluation.records import ItemKey, Manifest, Record, RunMetrics, get_item_key
from gpiqa_ort.evaluation.run_reader import (
    ITEMS_FILE,
    MANIFEST_FILE,
    RESULTS_FILE,
    describe_differences,
    read_manifest,
)

PROGRESS_FILE = "progress.json"
_LOCK_NAME = ".lock"


@dataclass(frozen=True)
class Progress:
    """The contents of progress.json."""

    spent: RunMetrics = field(default_factory=RunMetrics)
    replies: dict[str, list[int]] = field(default_factory=dict)  # unfinished, by item digest


class RunWriter:
    def __init__(self, run_directory: Path, manifest: Manifest, items: list[Item]) -> None:
        self._run_directory, self._items = run_directory, items
        self.completed_records: dict[ItemKey, Record] = {}
        self.saved_progress = Progress()
        remove_orphans(run_directory)
        (run_directory / RESULTS_FILE).unlink(missing_ok=True)
        self.has_saved_results = (run_directory / MANIFEST_FILE).exists()
        if self.has_saved_results:
            self._load_checkpoint(manifest)
        else:
            write_json(run_directory / MANIFEST_FILE, manifest)

    def _load_checkpoint(self, manifest: Manifest) -> None:
        """Load the saved records and progress.

        A corrupt line is dropped and its item is rescored.
        """
        items_by_key = {get_item_key(item): item for item in self._items}
        with (
            contextlib.suppress(FileNotFoundError),
            (self._run_directory / ITEMS_FILE).open("rb") as lines,
        ):
            for line in lines:
                with contextlib.suppress(GpiqaError):
                    record = decode_json(Record, line, ITEMS_FILE)
                    item = items_by_key.get(get_item_key(record))
                    if (
                        item
                        and item.content == record.content
                        and record.matches_format(manifest.settings)
                    ):
                        self.completed_records[get_item_key(record)] = record
        with contextlib.suppress(FileNotFoundError, GpiqaError):
            self.saved_progress = decode_json(
                Progress, (self._run_directory / PROGRESS_FILE).read_bytes(), PROGRESS_FILE
            )
        write_records(self._run_directory, self.completed_records.values())

    def save(self, records: list[Record], progress: Progress) -> None:
        """Write `progress`, then append `records`.

        In this order, a crash between the two writes cannot inflate the reported throughput.
        """
        if not records and not progress.replies:
            return
        self.has_saved_results = True
        with atomic_file(self._run_directory / PROGRESS_FILE) as temporary_path:
            temporary_path.write_bytes(encode_json_line(progress))
        with (
            annotate_write_errors(self._run_directory / ITEMS_FILE),
            (self._run_directory / ITEMS_FILE).open("ab") as file,
        ):
            file.writelines(map(encode_json_line, records))
            file.flush()
            os.fsync(file.fileno())
        self.completed_records.update((get_item_key(record), record) for record in records)

    def get_records(self) -> list[Record]:
        return [self.completed_records[get_item_key(item)] for item in self._items]

    def write_results(self, results: Json) -> None:
        write_records(self._run_directory, self.get_records())
        write_json(self._run_directory / RESULTS_FILE, results)
        (self._run_directory / PROGRESS_FILE).unlink(missing_ok=True)


def write_records(run_directory: Path, records: Iterable[Record]) -> None:
    with (
        atomic_file(run_directory / ITEMS_FILE) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        file.writelines(map(encode_json_line, records))


def require_run_directory(run_directory: Path, manifest: Manifest | None = None) -> None:
    """Raise unless `run_directory` is absent, is empty or holds a run.

    If `manifest` is given, that run must have its signature and shard.
    """
    if (run_directory / MANIFEST_FILE).exists():
        stored_manifest = read_manifest(run_directory)
        if manifest and (stored_manifest.signature, stored_manifest.shard) != (
            manifest.signature,
            manifest.shard,
        ):
            error = SignatureMismatchError(
                f"{run_directory} holds a run with another signature "
                f"({describe_differences(stored_manifest, manifest)}); "
                "nothing was overwritten. Choose another --out, or remove that directory"
            )
            error.requested_signature = manifest.signature
            raise error
    elif run_directory.exists() and (
        not run_directory.is_dir()
        or any(
            path.name != _LOCK_NAME and not is_temporary(path)
            for path in list_entries(run_directory)
        )
    ):
        raise GpiqaError(
            f"{run_directory} already exists and is not a run directory; choose another --out"
        )


@contextlib.contextmanager
def lock_directory(directory: Path, lock_name: str = _LOCK_NAME) -> Iterator[None]:
    """Create `directory` and lock it; raise if another process holds the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / lock_name).acquire(blocking=False)
    except Timeout as error:
        raise GpiqaError(
            f"another process is writing {directory}; wait for it, or choose another --out"
        ) from error
    with lock:
        yield


@contextlib.contextmanager
def open_run(run_directory: Path, manifest: Manifest, items: list[Item]) -> Iterator[RunWriter]:
    with lock_directory(run_directory):
        require_run_directory(run_directory, manifest)
        writer = RunWriter(run_directory, manifest, items)
        try:
            yield writer
        finally:
            if not writer.has_saved_results:  # lets a corrected command reuse the directory
                (run_directory / MANIFEST_FILE).unlink()
