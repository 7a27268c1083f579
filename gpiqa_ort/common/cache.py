"""Cache entries: directories that are built once, verified on each use and rebuilt if corrupt."""

import atexit
import contextlib
import functools
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from gpiqa_ort.common.cache_storage import (
    DIGESTS_FILE,
    get_cache_root,
    get_lock_path,
    parse_cache_limit,
    pin_entry,
    prune_cache,
    record_entry_size,
)
from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, find_storage_error
from gpiqa_ort.common.files import atomic_directory, write_json
from gpiqa_ort.common.paths import require_utf8_path
from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.common.temporary import scratch_directory
from gpiqa_ort.common.version import __version__

_Pins = dict[Path, IO[bytes]]  # by entry directory
_PROCESS_PINS: _Pins = {}
_scope_pins: ContextVar[_Pins] = ContextVar("scope_pins")


def ensure_cache_entry(namespace: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the directory of the cache entry `key` in `namespace`.

    If the entry is missing or corrupt, `build` is called with an empty directory to populate, and
    the cache is then pruned to its size limit. The entry is pinned until the enclosing
    `cache_scope` ends, or else until the process exits.
    """
    entry_directory = get_cache_directory(namespace) / key
    limit_bytes = parse_cache_limit()
    if _pin_if_valid(entry_directory):
        return entry_directory
    from filelock import FileLock

    with FileLock(get_lock_path(entry_directory)):
        # Another process may have built it before the lock was acquired.
        if not _pin_if_valid(entry_directory):
            _build_entry(entry_directory, build)
            _keep_pin(entry_directory, pin_entry(entry_directory))
            record_entry_size(entry_directory)
    prune_cache(entry_directory.parents[1], limit_bytes)
    return entry_directory


def pin_enclosing_entry(path: Path) -> None:
    """If `path` is inside a cache entry, pin that entry as `ensure_cache_entry` does."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # a link loop, or another path
        root = get_cache_root().resolve()
        namespace, key, *_ = path.resolve().relative_to(root).parts
        _keep_pin(root / namespace / key, pin_entry(root / namespace / key))


@contextlib.contextmanager
def cache_scope() -> Iterator[None]:
    """Unpin the entries that the block uses when it ends, so that they can be pruned."""
    pins: _Pins = {}
    token = _scope_pins.set(pins)
    try:
        yield
    finally:
        _scope_pins.reset(token)
        _release_pins(pins)


def _release_pins(pins: _Pins) -> None:
    while pins:
        pins.popitem()[1].close()


atexit.register(_release_pins, _PROCESS_PINS)


def _keep_pin(entry_directory: Path, pin: IO[bytes]) -> None:
    pins = _scope_pins.get(_PROCESS_PINS)
    if previous_pin := pins.get(entry_directory):
        previous_pin.close()
    pins[entry_directory] = pin


def _pin_if_valid(entry_directory: Path) -> bool:
    with contextlib.suppress(OSError, GpiqaError):
        _keep_pin(entry_directory, pin_entry(entry_directory))
        if read_json(entry_directory / DIGESTS_FILE) == _compute_entry_digests(entry_directory):
            return True
    if pin := _scope_pins.get(_PROCESS_PINS).pop(entry_directory, None):
        pin.close()
    return False


def _build_entry(entry_directory: Path, build: Callable[[Path], object]) -> None:
    shutil.rmtree(entry_directory, ignore_errors=True)
    try:
        with atomic_directory(entry_directory) as staging_directory:
            build(staging_directory)
            write_json(staging_directory / DIGESTS_FILE, _compute_entry_digests(staging_directory))
    except OSError as error:
        if find_storage_error(error) and error.filename == str(entry_directory.resolve()):
            remedy = "`gpiqa cache --clear` frees space, and GPIQA_CACHE sets the cache directory"
            error.strerror = f"{error.strerror} ({remedy})"
            error.args = (error.errno, error.strerror)
        raise


def compute_code_digest(*patterns: str, package: str = "gpiqa_ort") -> str:
    """Digest the names and content of the files in `package` that match the glob `patterns`.

    The top-level `package` is located without being imported. A pattern that matches no file is an
    error, since a cache key built from it would not change with the source.
    """
    spec = importlib.util.find_spec(package)
    roots = [Path(root) for root in (spec and spec.submodule_search_locations) or ()]
    digests: dict[str, str] = {}
    for pattern in patterns:
        matches = {
            path.relative_to(root).as_posix(): compute_file_digest(path)
            for root in roots
            for path in root.glob(pattern)
            if path.is_file()
        }
        if not matches:
            raise GpiqaError(f"no file of package {package} matches {pattern}; reinstall gpiqa_ort")
        digests |= matches
    return compute_json_digest([__version__, digests])


def _compute_entry_digests(directory: Path) -> dict[str, str]:
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != DIGESTS_FILE)
    return {path.relative_to(directory).as_posix(): compute_file_digest(path) for path in files}


@functools.cache
def _get_temporary_cache_directory() -> Path:
    stack = contextlib.ExitStack()
    directory = stack.enter_context(scratch_directory())
    atexit.register(stack.close)
    return directory


def get_cache_directory(namespace: str) -> Path:
    """Return a writable cache directory for `namespace`.

    If the user's cache is read-only, return a temporary directory that is removed at exit.
    """
    directory = get_cache_root() / namespace
    require_utf8_path(directory.parent, "set GPIQA_CACHE to another directory")
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    directory = _get_temporary_cache_directory() / namespace
    directory.mkdir(exist_ok=True)
    return directory
