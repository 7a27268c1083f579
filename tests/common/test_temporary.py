"""Temporary paths on file systems with and without locks."""

import errno
import os

import pytest

from gpiqa_ort.common.temporary import remove_orphans, temporary_path
from tests.support.directories import list_names


@pytest.mark.filterwarnings("ignore:flock")
@pytest.mark.parametrize("flock_errno", [None, errno.ENOSYS, errno.ENOLCK])
def test_path_in_use_is_not_removed(tmp_path, monkeypatch, flock_errno):
    def fail_to_lock(*arguments):
        raise OSError(flock_errno, os.strerror(flock_errno))

    if flock_errno:
        monkeypatch.setattr("fcntl.flock", fail_to_lock)
    with temporary_path(tmp_path) as path:
        path.write_bytes(b"in use")
        remove_orphans(tmp_path)
        assert path.read_bytes() == b"in use"
    assert list_names(tmp_path) == []
