"""Temporary files and directories that a later process removes if their owner was killed.

The owner of `.gpiqa.ID.draft` holds a lock on `.gpiqa.ID.draft.lock`. Unlike a process id, a lock
also identifies a live owner that runs in another container or on another host.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LOCK_ATTEMPT_COUNT = 3
_TEMPORARY_NAME_PATTERN = re.compile(r"\..+\.[0-9a-f]{8}\.draft(\.lock)?")


def is_temporary(path: Path) -> bool:
    return bool(_TEMPORARY_NAME_PATTERN.fullmatch(path.name))


def remove_path(path: Path) -> None:
    """Remove the file or directory tree `path`, as far as permissions allow."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def remove_orphans(directory: Path) -> None:
    """Remove the temporary paths in `directory` whose owner has exited."""
    from filelock import FileLock

    for lock_path in directory.glob(".gpiqa.*.draft.lock"):
        if is_temporary(lock_path) and not lock_path.is_symlink():
            # Timeout, an OSError, means that the owner is alive.
            with contextlib.suppress(OSError, NotImplementedError), FileLock(lock_path, timeout=0):
                remove_path(lock_path.with_suffix(""))
                remove_path(lock_path)


@contextlib.contextmanager
def temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory`, and remove that path on exit."""
    from filelock import FileLock

    directory.mkdir(parents=True, exist_ok=True)
    remove_orphans(directory)
    with contextlib.ExitStack() as stack:
        # A file system without locks fails every attempt, here and in remove_orphans alike.
        for _ in range(_LOCK_ATTEMPT_COUNT):
            lock_path = directory / f".gpiqa.{os.urandom(4).hex()}.draft.lock"
            stack.callback(remove_path, lock_path)
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(lock_path, timeout=0))
                if lock_path.exists():  # another process may remove it before it is locked
                    break
        stack.callback(remove_path, path := lock_path.with_suffix(""))
        yield path


@contextlib.contextmanager
def scratch_directory() -> Iterator[Path]:
    """Yield a private, empty directory inside the system's temporary directory."""
    with temporary_path(Path(tempfile.gettempdir())) as directory:
        directory.mkdir(mode=0o700)
        yield directory
