"""The cache's layout on disk: listing, pinning and removing entries, and the size limit.

An entry is a directory ROOT/KIND/KEY whose digests.json lists the files that gpiqa wrote. That
file's mtime is the time of last use. A process that builds the entry holds KEY.lock, and one that
uses it holds digests.json open, with a shared lock. KEY.size records the size, because every build
lists all entries, and one may have tens of thousands of files.
"""

import contextlib
import functools
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.machine import parse_size
from gpiqa_ort.common.paths import is_path_traversal
from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.common.temporary import remove_orphans, remove_path

if sys.platform != "win32":
    import fcntl

DIGESTS_FILE = "digests.json"
_LIMIT_VARIABLE = "GPIQA_CACHE_LIMIT"
_MAX_DEFAULT_LIMIT_BYTES = 20 * 10**9
_DEFAULT_DISK_FRACTION = 0.25
_DIGEST_PATTERN = re.compile(r"[0-9a-f]{32}")
_KEY_PATTERN = re.compile(r"(?:[0-9a-f]{32}){1,2}")
# The staging directories of release 0.1.0, which have no lock but their entry's.
_LEGACY_STAGING_PATTERN = re.compile(rf"\.({_KEY_PATTERN.pattern})\.[0-9a-f]{{8}}\.draft")


class CacheEntry(msgspec.Struct, frozen=True):
    directory: Path
    size_bytes: int
    last_use_time: float  # seconds since the epoch


def get_cache_root() -> Path:
    if override := os.environ.get("GPIQA_CACHE"):
        return Path(override)
    import platformdirs

    return Path(platformdirs.user_cache_dir("gpiqa"))


def parse_cache_limit() -> int | None:
    """Return the value of GPIQA_CACHE_LIMIT in bytes, or None if it is not set."""
    value = os.environ.get(_LIMIT_VARIABLE)
    return parse_size(value, _LIMIT_VARIABLE) if value else None


def compute_default_limit(root: Path, entries: Sequence[CacheEntry]) -> int:
    """Return a fraction of the disk space that would be free without `entries`."""
    existing_directory = next(filter(Path.exists, (root, *root.absolute().parents)))
    available_bytes = shutil.disk_usage(existing_directory).free + get_total_bytes(entries)
    return min(_MAX_DEFAULT_LIMIT_BYTES, int(_DEFAULT_DISK_FRACTION * available_bytes))


def get_total_bytes(entries: Sequence[CacheEntry]) -> int:
    return sum(entry.size_bytes for entry in entries)


def list_cache_entries(root: Path) -> list[CacheEntry]:
    """Return the entries in `root`, least recently used first. Links are not followed."""
    entries = []
    for kind_directory in _list_subdirectories(root):
        for directory in _list_subdirectories(kind_directory, _KEY_PATTERN):
            with contextlib.suppress(OSError, GpiqaError):  # not an entry, or removed meanwhile
                entries.append(_read_entry(directory))
    return sorted(entries, key=lambda entry: entry.last_use_time)


def _list_subdirectories(directory: Path, pattern: re.Pattern[str] | None = None) -> list[Path]:
    with contextlib.suppress(OSError):
        paths = (
            path for path in directory.iterdir() if not pattern or pattern.fullmatch(path.name)
        )
        return list(filter(_is_real_directory, paths))
    return []


def _is_real_directory(path: Path) -> bool:
    """Return whether `path` is a directory, and not a symbolic link or a Windows junction."""
    with contextlib.suppress(OSError):
        status = path.lstat()
        return stat.S_ISDIR(status.st_mode) and not getattr(status, "st_reparse_tag", 0)
    return False


def _read_entry(directory: Path) -> CacheEntry:
    last_use_time = (directory / DIGESTS_FILE).lstat().st_mtime
    try:
        size_bytes = int(_get_size_path(directory).read_bytes())
    except (OSError, ValueError):  # release 0.1.0 recorded no size
        size_bytes = sum(_list_entry_files(directory).values())
    return CacheEntry(directory, size_bytes, last_use_time)


def record_entry_size(directory: Path) -> None:
    """The caller holds the entry's build lock."""
    size_bytes = sum(_list_entry_files(directory).values())
    remove_path(size_path := _get_size_path(directory))
    with size_path.open("x", encoding="utf-8") as file:
        file.write(str(size_bytes))


def _get_size_path(entry_directory: Path) -> Path:
    return Path(f"{entry_directory}.size")


def _list_entry_files(directory: Path) -> dict[Path, int]:
    """Return the size of each file that gpiqa wrote. digests.json is last."""
    status = (directory / DIGESTS_FILE).lstat()
    digests = read_json(directory / DIGESTS_FILE) if stat.S_ISREG(status.st_mode) else None
    if digests is None or not all(
        _DIGEST_PATTERN.fullmatch(str(digest)) and not is_path_traversal(name)
        for name, digest in digests.items()
    ):
        raise GpiqaError(f"{directory} is not a cache entry")

    @functools.cache
    def has_no_link(parent: Path) -> bool:
        return parent == directory or (_is_real_directory(parent) and has_no_link(parent.parent))

    sizes = {}
    for path in map(directory.joinpath, digests):
        with contextlib.suppress(FileNotFoundError):
            if has_no_link(path.parent) and stat.S_ISREG((file_status := path.lstat()).st_mode):
                sizes[path] = file_status.st_size
    return sizes | {directory / DIGESTS_FILE: status.st_size}


def pin_entry(directory: Path) -> IO[bytes]:
    """Record a use of the entry. No process removes it until the returned file is closed.

    Raise OSError if the entry does not exist.
    """
    path = directory / DIGESTS_FILE
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(path.open("rb"))
        if sys.platform != "win32":  # where an open file cannot be removed
            with contextlib.suppress(OSError):  # without locks, _remove_entry fails too
                fcntl.flock(file, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise FileNotFoundError(f"{path} was replaced before it was locked")
        with contextlib.suppress(OSError):  # another user may own it
            os.utime(path)
        on_error.pop_all()
    return file


def prune_cache(root: Path, limit_bytes: int | None) -> list[CacheEntry]:
    """Remove the least recently used entries until the rest fit `limit_bytes`, and return them.

    None selects the default limit. Entries that are pinned or being built are skipped.
    """
    for kind_directory in _list_subdirectories(root):
        _remove_abandoned_builds(kind_directory)
    entries = list_cache_entries(root)
    if limit_bytes is None:
        limit_bytes = compute_default_limit(root, entries)
    excess_bytes = get_total_bytes(entries) - limit_bytes
    removed_entries = []
    for entry in entries:
        if excess_bytes <= 0:
            break
        with (
            contextlib.suppress(OSError, GpiqaError, NotImplementedError),
            _exclude_builders(entry.directory),
        ):
            _remove_entry(entry)
            removed_entries.append(entry)
            excess_bytes -= entry.size_bytes
    return removed_entries


def _remove_abandoned_builds(kind_directory: Path) -> None:
    with contextlib.suppress(OSError):
        remove_orphans(kind_directory)
    for path in _list_subdirectories(kind_directory, _LEGACY_STAGING_PATTERN):
        entry_directory = kind_directory / path.name.split(".")[1]
        with contextlib.suppress(OSError, NotImplementedError), _exclude_builders(entry_directory):
            remove_path(path)


def get_lock_path(entry_directory: Path) -> Path:
    return Path(f"{entry_directory}.lock")


@contextlib.contextmanager
def _exclude_builders(entry_directory: Path) -> Iterator[None]:
    """Hold the entry's build lock, or raise OSError if a process is building it."""
    from filelock import FileLock

    if (lock_path := get_lock_path(entry_directory)).is_symlink():
        raise OSError(f"{lock_path} is a symbolic link")
    with FileLock(lock_path, timeout=0):
        yield
        remove_path(lock_path)


def _remove_entry(entry: CacheEntry) -> None:
    """Remove the files of `entry` and its empty directories, or raise OSError if it is pinned."""
    digests_path, files = entry.directory / DIGESTS_FILE, _list_entry_files(entry.directory)
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            digests_path.unlink()
        else:
            file = stack.enter_context(digests_path.open("rb+"))  # NFS locks need write access
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # digests.json is last, so that an interrupted removal leaves a recognizable entry.
        for path in (_get_size_path(entry.directory), *files):
            path.unlink(missing_ok=True)
    parents = {parent for path in files for parent in path.parents}
    for directory in sorted(parents - {*entry.directory.parents}, reverse=True):
        with contextlib.suppress(OSError):  # it holds a file that gpiqa did not write
            directory.rmdir()
