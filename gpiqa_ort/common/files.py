"""Atomic writes of files and directories, and validation of output paths."""

import contextlib
import errno
import functools
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import msgspec

from gpiqa_ort.common.errors import GpiqaError, find_storage_error
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.common.temporary import (
    is_temporary,
    remove_orphans,
    remove_path,
    scratch_directory,
    temporary_path,
)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(msgspec.to_builtins(value), indent=1, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as temporary_file:
        temporary_file.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def resolve_output_path(path: PathLike, marker: bytes | Callable[[Path], bool], kind: str) -> Path:
    """Return the path to write for the output `path`; raise if that would replace a user's file.

    `marker` recognizes gpiqa's own output of this `kind`. It is a predicate, or the first key (or
    the value of a first key "kind") of an object from `write_json`. A symbolic link is followed.
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise GpiqaError(f"{target} is a directory; name a file for the {kind}")
    if is_stream(target):
        return target
    is_gpiqa_output = marker if callable(marker) else functools.partial(_starts_with_member, marker)
    with contextlib.suppress(FileNotFoundError):
        if target.stat().st_size and not is_gpiqa_output(target):
            raise GpiqaError(f"{target} exists and is not a {kind}; remove it or choose another")
    return target.resolve() if target.is_symlink() else target


def _starts_with_member(marker: bytes, path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(1024)
    with contextlib.suppress(GpiqaError):
        pattern = rb'\{\r?\n (%b:|"kind": %b,)' % (re.escape(marker), re.escape(marker))
        return bool(re.match(pattern, header) and read_json(path))
    return False


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe or a link to stdout or stderr."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) or bool(_find_descriptor(path))


def _find_descriptor(path: Path) -> int | None:
    """Return 1 or 2 if `path` links to that descriptor's file, as /dev/stdout does."""
    for descriptor in (1, 2) if path.is_symlink() else ():
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _open_stream(path: Path) -> IO[bytes]:
    descriptor = _find_descriptor(path)  # opening it again would truncate a redirected stream
    return os.fdopen(os.dup(descriptor), "wb") if descriptor else path.open("wb")


@contextlib.contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise a write error with `path` as its file name.

    This applies to an OSError that names a temporary path, and to a storage error with no name.
    """
    try:
        yield
    except Exception as error:
        storage_error = find_storage_error(error)
        cause = storage_error or error
        if not isinstance(cause, OSError):
            raise
        names = [name for name in (cause.filename, cause.filename2) if isinstance(name, str)]
        if any(is_temporary(Path(part)) for name in names for part in Path(name).parts) or (
            storage_error and not names
        ):
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete and on disk.

    If `path` is a device or a pipe, the complete content is written to it.
    """
    if is_stream(path):
        with scratch_directory() as directory:
            with annotate_write_errors(directory.parent):
                yield directory / "output"
            with (
                annotate_write_errors(path),
                (directory / "output").open("rb") as source,
                _open_stream(path) as stream,
            ):
                shutil.copyfileobj(source, stream)
        return
    with annotate_write_errors(path), temporary_path(path.parent) as temporary_file:
        yield temporary_file
        with temporary_file.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # `path` is absent, or modes are unsupported
            shutil.copymode(path, temporary_file)
        try:
            temporary_file.replace(path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(
                temporary_file, path
            )  # `path` is a bind mount, which rename cannot replace


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, except lost+found."""
    return [path for path in directory.iterdir() if path.name != "lost+found"]


def require_empty(directory: Path) -> None:
    if directory.is_dir():
        remove_orphans(directory)
    if directory.exists() and (not directory.is_dir() or list_entries(directory)):
        raise GpiqaError(
            f"{directory} already exists and is not empty; remove it or choose another"
        )


@contextlib.contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a staging directory whose content is moved to `path` on success.

    An existing `path` is populated, not replaced: it may be a mount point or a working directory.
    """
    require_empty(path)
    path = path.resolve()
    with (
        annotate_write_errors(path),
        temporary_path(path if path.exists() else path.parent) as staging_directory,
    ):
        staging_directory.mkdir()
        yield staging_directory
        if path.exists():
            _move_content(staging_directory, path)
        else:
            staging_directory.rename(path)


def _move_content(source: Path, destination: Path) -> None:
    names = [path.name for path in source.iterdir()]
    if existing_names := [name for name in names if os.path.lexists(destination / name)]:
        raise GpiqaError(
            f"another process created {destination / existing_names[0]}; choose another --out"
        )
    with contextlib.ExitStack() as rollback:
        for name in names:
            rollback.callback(remove_path, destination / name)
            (source / name).rename(destination / name)
        rollback.pop_all()
