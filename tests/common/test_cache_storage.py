"""The size limit and pruning: the order of removal, and what must never be removed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.common.cache import cache_scope, ensure_cache_entry, pin_enclosing_entry
from gpiqa_ort.common.cache_storage import list_cache_entries, prune_cache
from gpiqa_ort.common.digests import compute_bytes_digest
from gpiqa_ort.common.temporary import temporary_path

ENTRY_BYTES = 10_000


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def get_key(index):
    return f"{index:032x}"


def write_content(directory, byte_count=ENTRY_BYTES):
    (directory / "sub").mkdir(parents=True)
    (directory / "sub/data").write_bytes(bytes(byte_count))


def use_entry(index):
    return ensure_cache_entry("packed", get_key(index), write_content)


def write_entry(directory, last_use_time=0, byte_count=ENTRY_BYTES):
    """Write an entry as release 0.1.0 did."""
    write_content(directory, byte_count)
    digests = {"sub/data": compute_bytes_digest(bytes(byte_count))}
    (directory / "digests.json").write_text(json.dumps(digests), encoding="utf-8")
    os.utime(directory / "digests.json", (last_use_time, last_use_time))
    directory.with_suffix(".lock").touch()
    return directory


def list_indices(root):
    return sorted(int(entry.directory.name, 16) for entry in list_cache_entries(root))


def test_build_removes_least_recently_used_entry(root, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE_LIMIT", "35kB")
    for index in range(3):
        write_entry(root / "packed" / get_key(index), last_use_time=index)
    for index in (0, 3):
        with cache_scope():
            use_entry(index)
    assert list_indices(root) == [0, 2, 3]
    assert not list(root.glob(f"packed/{get_key(1)}*"))


def test_build_does_not_inspect_the_files_of_other_entries(root, monkeypatch):
    other_directory = use_entry(0)
    inspected_paths, lstat = [], Path.lstat
    monkeypatch.setattr(Path, "lstat", lambda path: inspected_paths.append(path) or lstat(path))
    directory = use_entry(1)
    assert directory / "sub/data" in inspected_paths
    assert other_directory / "sub/data" not in inspected_paths
    expected_bytes = ENTRY_BYTES + (directory / "digests.json").stat().st_size
    assert [entry.size_bytes for entry in list_cache_entries(root)] == [expected_bytes] * 2


@given(st.lists(st.integers(0, 5000), max_size=6), st.integers(0, 20_000), st.randoms())
def test_prune_keeps_the_most_recent_entries_that_fit(tmp_path_factory, sizes, limit, random):
    root = tmp_path_factory.mktemp("cache")
    indices = random.sample(range(len(sizes)), len(sizes))
    expected, total_bytes = [], 0
    for age, (index, size) in enumerate(zip(indices, sizes, strict=True)):
        directory = write_entry(root / f"kind{index % 2}" / get_key(index), 100 - age, size)
        total_bytes += size + (directory / "digests.json").stat().st_size
        expected += [index] * (total_bytes <= limit)
    prune_cache(root, limit)
    assert list_indices(root) == sorted(expected)


def test_entries_over_the_limit_stay_until_their_scope_ends(root, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE_LIMIT", "1")
    with cache_scope():
        use_entry(0)
        with cache_scope():
            use_entry(0), use_entry(1)
        assert list_indices(root) == [0, 1]
        use_entry(2)
        assert list_indices(root) == [0, 2]
    assert gpiqa_ort.cache(prune=True)["entries"] == []


def test_path_inside_an_entry_pins_it(root, tmp_path):
    (tmp_path / "link").symlink_to(write_entry(root / "exports" / get_key(0)))
    write_entry(root / "exports" / get_key(1))
    with cache_scope():
        for path in (tmp_path / "link/sub", root / "exports", root / "exports/absent", tmp_path):
            pin_enclosing_entry(path)
        prune_cache(root, 0)
    assert list_indices(root) == [0]


def test_entry_of_another_process_stays_until_it_is_killed(root):
    write_entry(root / "packed" / get_key(0))
    script = (
        "from gpiqa_ort.common.cache import ensure_cache_entry;"
        f"print(ensure_cache_entry('packed', '{get_key(0)}', None), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline()
        assert prune_cache(root, 0) == []
        process.kill()
    assert len(prune_cache(root, 0)) == 1


def test_builds_are_removed_only_once_abandoned(root):
    entry_directory = write_entry(root / "graphs" / (get_key(0) + get_key(1)))
    legacy_staging = root / "graphs" / f".{entry_directory.name}.0123abcd.draft"
    write_content(legacy_staging)
    write_content(root / "graphs/.gpiqa.0123abcd.draft")
    (root / "graphs/.gpiqa.0123abcd.draft.lock").touch()
    with FileLock(f"{entry_directory}.lock"), temporary_path(root / "graphs") as staging:
        write_content(staging)
        prune_cache(root, 0)
        remaining = set(filter(os.path.isdir, (root / "graphs").iterdir()))
        assert remaining == {entry_directory, legacy_staging, staging}
    prune_cache(root, 0)
    assert list((root / "graphs").iterdir()) == []


def test_prune_removes_no_user_file_and_follows_no_link(root, tmp_path):
    outside_entry = write_entry(tmp_path / "outside" / get_key(0))
    write_entry(root / "exports/my-copy")
    write_content(root / "photos" / get_key(1))
    (write_entry(root / "photos" / get_key(2)) / "digests.json").write_bytes(b'{"sub/data": 1}')
    (root / "linked").symlink_to(outside_entry.parent)
    (root / "exports" / get_key(3)).symlink_to(outside_entry)
    digests = {str(outside_entry / "sub/data"): get_key(0)}
    (write_entry(root / "exports" / get_key(4)) / "digests.json").write_text(
        json.dumps(digests), encoding="utf-8"
    )
    expected = set(tmp_path.rglob("*"))

    annotated, relinked = (write_entry(root / "exports" / get_key(index)) for index in (5, 6))
    (annotated / "sub/notes.txt").touch()
    shutil.rmtree(relinked / "sub")
    (relinked / "sub").symlink_to(outside_entry / "sub")
    expected |= {annotated, annotated / "sub", annotated / "sub/notes.txt"}
    expected |= {relinked, relinked / "sub"}
    assert len(prune_cache(root, 0)) == 2
    assert set(tmp_path.rglob("*")) == expected


@pytest.mark.parametrize(("free_bytes", "expected"), [(4 * 10**9, 10**9), (10**12, 20 * 10**9)])
def test_default_limit_follows_the_free_space(root, monkeypatch, free_bytes, expected):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    assert gpiqa_ort.cache()["limit_bytes"] == expected
    assert not root.exists()


def test_invalid_limit_raises_before_building(root, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE_LIMIT", "large")
    with pytest.raises(GpiqaError, match=r"GPIQA_CACHE_LIMIT must be a size.*'large'"):
        use_entry(0)
    assert list_indices(root) == []
