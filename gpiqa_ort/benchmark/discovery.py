"""Discovery of the item files in a directory. A file that may contain items is never skipped."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpiqa_ort.benchmark import official
from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.official import Release, infer_split
from gpiqa_ort.benchmark.readers import (
    RECORD_SUFFIXES,
    SUPPORTED_SUFFIXES,
    is_unsupported_table,
    read_file,
)
from gpiqa_ort.benchmark.readers.delimited import has_item_header, is_delimited_table
from gpiqa_ort.benchmark.readers.text import detect_encoding
from gpiqa_ort.common.errors import GpiqaError

# Excel's Unicode text has one of these suffixes, and so do licenses and notes.
_TEXT_SUFFIXES = (".txt", ".tab", ".psv", ".dat", "")
_RUN_MANIFEST = "run.json"
_METADATA_NAMES = {"dataset_infos.json", "dataset_info.json"}  # written by `datasets`


def find_item_files(
    directory: Path, split: str | None, version: str | None, resolver: ColumnResolver
) -> tuple[list[Path], Release | None]:
    """Return the files to read, and their release if `gpiqa fetch` wrote `directory`."""
    release = None
    if (directory / official.MANIFEST_NAME).exists():
        release, files = official.open_saved_release(directory)
        if release != Release(split or release.split, version or release.version):
            raise GpiqaError(
                f"{directory} contains the {release.split} split of {release.version}; "
                "fetch the requested split and version"
            )
        _reject_item_files(directory, set(_iter_files(directory)) - set(files), resolver)
    elif splits := set(map(infer_split, directory.glob("data/*parallel_*.tsv"))):  # a clone
        split = split or (splits.pop() if len(splits) == 1 else None)
        files = Release.from_options(split, version).list_files(directory)
        # The repository's other subdirectories contain other versions of the same items.
        other_files = [file for file in _list_files(directory / "data") if not infer_split(file)]
        _reject_item_files(directory, [*_list_files(directory), *other_files], resolver)
    else:
        nested_files = (file for file in _iter_files(directory) if file.parent != directory)
        _reject_item_files(directory, nested_files, resolver)
        files = [file for file in _list_files(directory) if _is_table(file, resolver)]
        has_both_splits = set(map(infer_split, files)) >= set(official.SPLITS)
        if split := split or (official.SPLITS[0] if has_both_splits else None):
            files = [file for file in files if infer_split(file) in {None, split}]
    if not files:
        raise GpiqaError(
            f"{directory} contains no items of that split and version; the supported file types "
            f"are {', '.join(SUPPORTED_SUFFIXES)}"
        )
    return files, release


def is_item_file(path: Path, resolver: ColumnResolver) -> bool:
    """Return whether the file `path` may be a table of multiple-choice items."""
    return _is_table(path, resolver) and _may_contain_items(path, resolver)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))  # "~$" marks Excel's lock files


def _list_files(directory: Path) -> list[Path]:
    """Include broken symbolic links, so that reading them fails."""
    paths = (path for path in directory.iterdir() if not _is_hidden(path.name))
    return sorted(path for path in paths if path.is_file() or not path.exists())


def _iter_files(directory: Path) -> Iterator[Path]:
    """Yield the files in and below `directory`, except those in run directories."""
    visited_directories = set()
    for parent, subdirectory_names, _ in os.walk(directory, followlinks=True):
        visited_directories.add(Path(parent).resolve())
        subdirectory_names[:] = [
            name
            for name in sorted(subdirectory_names)
            if not _is_hidden(name)
            and not Path(parent, name, _RUN_MANIFEST).exists()
            and Path(parent, name).resolve() not in visited_directories
        ]
        yield from _list_files(Path(parent))


def _is_table(path: Path, resolver: ColumnResolver) -> bool:
    if path.name in _METADATA_NAMES:
        return False
    if path.suffix.lower() in _TEXT_SUFFIXES and path.exists():
        with path.open(encoding=detect_encoding(path), errors="replace") as file:
            is_json = file.read(2) in {'{"', "[{"}
        return is_json or is_delimited_table(path, resolver)
    return path.suffix.lower() in SUPPORTED_SUFFIXES or is_unsupported_table(path)


def _reject_item_files(directory: Path, files: Iterable[Path], resolver: ColumnResolver) -> None:
    """Raise if one of `files`, which will not be read as part of `directory`, contains items."""
    for file in sorted(files):
        if file.exists() and is_item_file(file, resolver):
            raise GpiqaError(
                f"{file} may contain items, but is not read as part of {directory}; "
                "give each file or subdirectory as its own --data, or move it elsewhere"
            )


def _may_contain_items(path: Path, resolver: ColumnResolver) -> bool:
    """Return False for configuration files, tables of results and unlabelled text."""
    if is_unsupported_table(path):
        return True
    resolver = ColumnResolver(resolver.mapping, has_labels_file=True)
    with contextlib.suppress(GpiqaError), contextlib.closing(read_file(path, resolver)) as rows:
        row = next(rows, None)
        return row is not None and row.columns.text is None
    # The reader also fails on an item file with a legacy encoding or an invalid row.
    suffix = path.suffix.lower()
    return suffix == ".xlsx" or (suffix not in RECORD_SUFFIXES and has_item_header(path, resolver))
