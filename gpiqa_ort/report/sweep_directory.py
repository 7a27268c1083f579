"""A sweep's output directory, with its current and archived results.

`runs/` and `bench/` contain the results of the latest sweep only. Other results are archived in
`previous/`, and restored when a later sweep needs them.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import require_empty, resolve_output_path, write_json
from gpiqa_ort.common.paths import deduplicate_names, sanitize_file_name
from gpiqa_ort.common.serialization import decode_json, read_json
from gpiqa_ort.common.temporary import remove_orphans, temporary_path
from gpiqa_ort.evaluation.bench_file import read_bench_file
from gpiqa_ort.evaluation.run_reader import MANIFEST_FILE, read_manifest
from gpiqa_ort.evaluation.run_writer import lock_directory, require_run_directory
from gpiqa_ort.model.directory import EXPORT_RECORD
from gpiqa_ort.report.output_files import TableDirectory, resolve_page_path

_MANIFEST_NAME = ".gpiqa-sweep.json"
# Model name -> (digest of the inputs, digest of the bench file), or None if not benchmarked.
_BenchDigests = dict[str, tuple[str, str] | None]


class SweepDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.page = resolve_page_path(root / "report.html")
        self.tables = root / "tables"
        self.comparison = root / "comparison.json"
        self.pending_exports = root / "models" / ".gpiqa-pending"
        self._archive_directory = root / "previous"
        self._bench_digests: _BenchDigests = {}
        with contextlib.suppress(FileNotFoundError):
            self._bench_digests = decode_json(
                _BenchDigests, (root / _MANIFEST_NAME).read_bytes(), root / _MANIFEST_NAME
            )

    def get_export_path(self, name: str) -> Path:
        return self.root / "models" / name

    def get_run_path(self, name: str) -> Path:
        return self.root / "runs" / name

    def get_bench_path(self, name: str) -> Path:
        return self.root / "bench" / f"{name}.json"

    def validate_paths(self, names: Collection[str], export_names: Collection[str]) -> None:
        """Raise if a sweep over the models `names` would overwrite a user's file."""
        TableDirectory(self.tables, self.page).validate_paths()
        if len(names) > 1:
            resolve_output_path(self.comparison, _is_comparison, "comparison")
        for name in names:
            require_run_directory(self.get_run_path(name))
            resolve_output_path(self.get_bench_path(name), _is_bench, "bench file")
        for path in map(self.get_export_path, export_names):
            if not _is_export(path):
                require_empty(path)

    def write_comparison(self, comparison: object) -> None:
        write_json(resolve_output_path(self.comparison, _is_comparison, "comparison"), comparison)

    def start_sweep(self, names: Collection[str]) -> None:
        """Remove the generated reports, and archive the results of models not in `names`."""
        TableDirectory(self.tables, self.page).clear()
        if self.page.is_file() and not self.page.is_symlink():
            self.page.unlink()
        if self.comparison.is_file() and _is_comparison(self.comparison):
            self.comparison.resolve().unlink()
        for subdirectory in ("models", "bench"):
            remove_orphans(self.root / subdirectory)
        for name in self._list_model_names().difference(names):
            self.archive_run(name)
            self.archive_bench(name)
        self._bench_digests = {name: self._bench_digests.get(name) for name in names}
        write_json(self.root / _MANIFEST_NAME, self._bench_digests)

    def _list_model_names(self) -> set[str]:
        if (self.root / _MANIFEST_NAME).exists():
            return {Path(name).name for name in self._bench_digests}
        # Without a manifest, a sweep's run is one that has a bench file of the same name.
        return {
            path.stem
            for path in self.root.glob("bench/*.json")
            if (self.get_run_path(path.stem) / MANIFEST_FILE).is_file() and _is_bench(path)
        }

    def archive_run(self, name: str) -> None:
        if ((path := self.get_run_path(name)) / MANIFEST_FILE).is_file():
            with lock_directory(path):
                key = compute_json_digest(read_manifest(path).signature)
            _move_to_unique_path(path, self._archive_directory / "runs" / name / key)

    def restore_run(self, name: str, signature: str | None = None) -> None:
        """If `name` has no run, restore the archived one with `signature`, or any if it is None."""
        pattern = compute_json_digest(signature) if signature else "*"
        archived_path = next((self._archive_directory / "runs" / name).glob(pattern), None)
        if archived_path and not self.get_run_path(name).exists():
            _move_to_unique_path(archived_path, self.get_run_path(name))

    def reuse_bench(self, name: str, key: str) -> bool:
        """Return whether `name` has a bench file for the inputs `key`; archive any other."""
        if self._get_bench_key(name) == key:
            return True
        self.archive_bench(name)
        archived_path = self._archive_directory / "bench" / name / f"{key}.json"
        if self.get_bench_path(name).exists() or not _is_bench(archived_path):
            return False
        _move_to_unique_path(archived_path, self.get_bench_path(name))
        self.record_bench(name, key)
        return True

    def record_bench(self, name: str, key: str) -> None:
        if (path := self.get_bench_path(name)).is_file():
            self._bench_digests[name] = (key, compute_file_digest(path))
            write_json(self.root / _MANIFEST_NAME, self._bench_digests)

    def _get_bench_key(self, name: str) -> str | None:
        key, digest = self._bench_digests.get(name) or (None, None)
        path = self.get_bench_path(name)
        return key if digest and path.is_file() and compute_file_digest(path) == digest else None

    def archive_bench(self, name: str) -> None:
        if _is_bench(path := self.get_bench_path(name)):
            key = sanitize_file_name(self._get_bench_key(name) or compute_file_digest(path))
            _move_to_unique_path(path, self._archive_directory / "bench" / name / f"{key}.json")

    def remove_or_archive_export(self, name: str, source_directory: Path) -> None:
        """Delete the export `name`, or archive it if it may contain the user's changes."""
        if not _is_export(path := self.get_export_path(name)):
            return
        digests = read_json(path / EXPORT_RECORD).get("files", {})

        def is_unmodified(file: Path) -> bool:
            if not file.is_file():
                return False
            digest, source_file = compute_file_digest(file), source_directory / file.name
            return digests.get(file.name) == digest or (
                source_file.is_file() and compute_file_digest(source_file) == digest
            )

        if all(file.name == EXPORT_RECORD or is_unmodified(file) for file in path.iterdir()):
            with temporary_path(path.parent) as deletion_path:
                path.rename(deletion_path)
        else:
            _move_to_unique_path(path, self._archive_directory / "models" / name)


def _move_to_unique_path(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`, with a number appended if that name is taken."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    existing_names = [path.name for path in destination.parent.iterdir()]
    source.rename(destination.with_name(deduplicate_names([*existing_names, destination.name])[-1]))


def _is_bench(path: Path) -> bool:
    with contextlib.suppress(GpiqaError):
        return path.is_file() and bool(read_bench_file(path))
    return False


def _is_comparison(path: Path) -> bool:
    with contextlib.suppress(GpiqaError):
        match read_json(path):
            case {"baseline": {"signature": str()}, "thresholds": dict(), "comparisons": list()}:
                return True
    return False


def _is_export(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, GpiqaError):
        return {"gpiqa", "precision"} <= read_json(path / EXPORT_RECORD).keys()
    return False
