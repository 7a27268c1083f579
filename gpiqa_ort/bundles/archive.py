"""The bundle: a ZIP file of models, items and wheels, with a checksum for each."""

import collections
import contextlib
import errno
import hashlib
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated

import msgspec

from gpiqa_ort.benchmark.items import Coverage, Item, ItemSet
from gpiqa_ort.common.cache import ensure_cache_entry
from gpiqa_ort.common.digests import compute_file_digest
from gpiqa_ort.common.errors import GpiqaError, find_storage_error, get_first_line
from gpiqa_ort.common.files import atomic_file
from gpiqa_ort.common.paths import is_path_traversal
from gpiqa_ort.common.serialization import (
    Json,
    decode_json,
    encode_json_line,
    require_format_version,
)
from gpiqa_ort.common.version import __version__
from gpiqa_ort.model.directory import ModelDirectory, open_graph

FORMAT_VERSION = 1
MANIFEST_FILE, ITEMS_FILE, INSTRUCTIONS_FILE, WHEELS_DIRECTORY = (
    "gpiqa-bundle.json",
    "items.jsonl",
    "INSTALL.txt",
    "wheels",
)
MAX_UNPACKED_BYTES = 200 * 10**9
_MAX_MANIFEST_BYTES = 10**7
_BLOCK_BYTES = 1 << 20
_REMEDY = "copy the bundle again"


class FileEntry(msgspec.Struct, frozen=True):
    sha256: str
    size: Annotated[int, msgspec.Meta(ge=0)]


class BundledModel(msgspec.Struct, frozen=True):
    name: str
    graph: str
    origin: Json


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    gpiqa: str
    models: Annotated[list[BundledModel], msgspec.Meta(min_length=1)]
    coverage: Coverage
    files: dict[str, FileEntry]


@dataclass(frozen=True)
class Bundle:
    models: list[ModelDirectory]
    items: ItemSet


def write_bundle(
    path: Path, models: list[BundledModel], items: ItemSet, files: Mapping[str, Path | bytes]
) -> int:
    """Write the archive and return its size in bytes. `files` starts with INSTRUCTIONS_FILE."""
    if not _has_unique_keys(items.items):
        raise GpiqaError("two items have the same source name and index; rename one data file")
    contents: dict[str, Iterable[bytes]] = {
        name: [content] if isinstance(content, bytes) else _read_file_blocks(content)
        for name, content in files.items()
    }
    contents[ITEMS_FILE] = map(encode_json_line, items.items)
    entries = {}
    with atomic_file(path) as temporary_file:
        # ZIP_STORED: weights and wheels compress poorly, and extraction is faster.
        with zipfile.ZipFile(temporary_file, "w") as archive:
            for name, blocks in contents.items():
                with archive.open(_make_zip_info(name), "w", force_zip64=True) as target:
                    entries[name] = _copy_and_hash(blocks, target, MAX_UNPACKED_BYTES)
            manifest = Manifest(FORMAT_VERSION, __version__, models, items.coverage, entries)
            _validate_manifest(manifest, path)
            manifest_json = msgspec.json.format(encode_json_line(manifest))
            if len(manifest_json) > _MAX_MANIFEST_BYTES:
                raise GpiqaError(f"{path} would list too many files or languages; bundle fewer")
            archive.writestr(_make_zip_info(MANIFEST_FILE), manifest_json)
        return temporary_file.stat().st_size


def is_bundle_archive(path: Path) -> bool:
    """Return whether `path` has the first and last member that `write_bundle` writes."""
    with (
        contextlib.suppress(GpiqaError),
        _report_as_corrupt(path),
        zipfile.ZipFile(path) as archive,
    ):
        names = archive.namelist()
        return _has_zip_signature(path) and names[:1] + names[-1:] == [
            INSTRUCTIONS_FILE,
            MANIFEST_FILE,
        ]
    return False


def _has_unique_keys(items: list[Item]) -> bool:
    indices_by_source = collections.defaultdict(set)
    for item in items:
        indices_by_source[item.source].add(item.index)
    return sum(map(len, indices_by_source.values())) == len(items)


def _read_blocks(source: IO[bytes]) -> Iterator[bytes]:
    while block := source.read(_BLOCK_BYTES):
        yield block


def _read_file_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as source:
        yield from _read_blocks(source)


def _make_zip_info(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o100644 << 16  # a regular, world-readable file
    return member


def _copy_and_hash(blocks: Iterable[bytes], target: IO[bytes] | None, max_bytes: int) -> FileEntry:
    """Hash `blocks` and write them to `target`, if any. Stop once they exceed `max_bytes`."""
    digest, size = hashlib.sha256(), 0
    for block in blocks:
        digest.update(block)
        size += len(block)
        if size > max_bytes:
            break
        if target:
            target.write(block)
    return FileEntry(digest.hexdigest(), size)


def open_bundle(path: Path) -> Bundle | None:
    """Open a bundle archive or an extracted bundle. Return None if `path` is neither."""
    if (path / MANIFEST_FILE).is_file():
        directory = path
        _verify_files(path, lambda name: (path / name).open("rb"), None)
    elif path.is_file() and (path.suffix.lower() == ".zip" or _has_zip_signature(path)):
        directory = ensure_cache_entry(
            "bundles",
            compute_file_digest(path),
            lambda staging_directory: _extract_archive(path, staging_directory),
        )
    else:
        return None
    manifest = decode_json(Manifest, (directory / MANIFEST_FILE).read_bytes(), path)
    with (directory / ITEMS_FILE).open("rb") as lines:
        location = f"{ITEMS_FILE} in {path}"
        items = [decode_json(Item, line, location) for line in lines]
    if not items or not _has_unique_keys(items):
        raise GpiqaError(f"{ITEMS_FILE} in {path} is empty or repeats an item; {_REMEDY}")
    models = [
        # The tokenizer and the config are in models/NAME, which may be above the graph's directory.
        open_graph(
            directory / model.graph,
            directory.absolute().joinpath(*Path(model.graph).parts[:-1][:2]),
            model.name,
            model.origin,
        )
        for model in manifest.models
    ]
    return Bundle(models, ItemSet(items, manifest.coverage))


def _has_zip_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _extract_archive(path: Path, directory: Path) -> None:
    with _report_as_corrupt(path):
        archive = zipfile.ZipFile(path)
    with archive:
        if MANIFEST_FILE not in archive.namelist():
            raise GpiqaError(
                f"{path} has no {MANIFEST_FILE}, so it is not a bundle; check the path"
            )
        _verify_files(path, archive.open, directory)


def _verify_files(
    path: Path, open_file: Callable[[str], IO[bytes]], output_directory: Path | None
) -> None:
    """Verify each file in the manifest, and extract it to `output_directory` unless that is None.

    Unlisted files are not read, and a listed file is read only up to its declared size. Wheels are
    never extracted. An extracted bundle's are not read either, so they can be deleted once pip has
    verified and installed them.
    """
    with _report_as_corrupt(f"{MANIFEST_FILE} in {path}"), open_file(MANIFEST_FILE) as source:
        manifest_json = source.read(_MAX_MANIFEST_BYTES)
    require_format_version(manifest_json, FORMAT_VERSION, f"{MANIFEST_FILE} in {path}")
    manifest = decode_json(Manifest, manifest_json, f"{MANIFEST_FILE} in {path}")
    total_bytes = _validate_manifest(manifest, path)
    if output_directory:
        if total_bytes > shutil.disk_usage(output_directory).free:
            raise GpiqaError(
                f"{path} needs {total_bytes / 1e6:,.0f} MB to unpack in "
                f"{output_directory.parent}; free some space, or set GPIQA_CACHE to another "
                "directory"
            )
        (output_directory / MANIFEST_FILE).write_bytes(manifest_json)
    for name, entry in manifest.files.items():
        if _is_in_wheels_directory(name) and not output_directory:
            continue
        with (
            _report_as_corrupt(f"{name} in {path}"),
            open_file(name) as source,
            contextlib.ExitStack() as stack,
        ):
            target = None
            if output_directory and not _is_in_wheels_directory(name):
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                target = stack.enter_context((output_directory / name).open("xb"))
            if _copy_and_hash(_read_blocks(source), target, entry.size) != entry:
                raise ValueError("its checksum differs")


def _is_in_wheels_directory(name: str) -> bool:
    return name.startswith(f"{WHEELS_DIRECTORY}/")


def _validate_manifest(manifest: Manifest, path: Path) -> int:
    """Validate the paths and sizes in `manifest`, and return the total size in bytes."""
    for name in manifest.files:
        if is_path_traversal(name):
            raise GpiqaError(f"{path} names a file outside the bundle ({name}); do not use it")
    for name in (ITEMS_FILE, *(model.graph for model in manifest.models)):
        if name not in manifest.files or _is_in_wheels_directory(name):
            raise GpiqaError(f"{path} lacks {name}; {_REMEDY}")
    if (total_bytes := sum(entry.size for entry in manifest.files.values())) > MAX_UNPACKED_BYTES:
        raise GpiqaError(
            f"{path} exceeds the size limit of {MAX_UNPACKED_BYTES // 10**9} GB; "
            "bundle fewer models"
        )
    return total_bytes


@contextlib.contextmanager
def _report_as_corrupt(location: object) -> Iterator[None]:
    """Re-raise a read failure as a GpiqaError that reports `location` as corrupt."""
    try:
        yield
    except Exception as error:  # zipfile propagates any exception from its decompressors
        if isinstance(error, OSError) and (
            error.errno == errno.EACCES or find_storage_error(error)
        ):
            raise
        raise GpiqaError(f"{location} is corrupt ({get_first_line(error)}); {_REMEDY}") from error
