"""Resolve a run, given as a path or as a workflow's result, to its directory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.evaluation.run_reader import ITEMS_FILE, MANIFEST_FILE, RESULTS_FILE

RunReference = PathLike | Mapping[str, object]  # a path, or the result of `evaluate` or `merge`


def resolve_run_path(run: RunReference) -> Path:
    path = run.get("folder") if isinstance(run, Mapping) else run
    if not isinstance(path, str | os.PathLike):
        raise GpiqaError(
            f"a run must be a path or the result of evaluate, which has the key 'folder'; "
            f"got {run!r:.60}"
        )
    return Path(path).expanduser()


def resolve_run_paths(runs: RunReference | Sequence[RunReference]) -> list[Path]:
    references = [runs] if isinstance(runs, str | os.PathLike | Mapping) else runs
    return list(map(resolve_run_path, references))


def partition_input_paths(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the paths of runs and the paths of bench files."""
    run_paths: list[Path] = []
    bench_paths: list[Path] = []
    for path in paths:
        if not path.exists():
            raise GpiqaError(f"{path} does not exist; give run directories and bench files")
        is_run = path.is_dir() or path.name in {MANIFEST_FILE, ITEMS_FILE, RESULTS_FILE}
        (run_paths if is_run else bench_paths).append(path)
    return run_paths, bench_paths
