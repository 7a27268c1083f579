"""Cache keys, rebuilding of corrupt entries, and errors from a full cache disk."""

import errno
import sys

import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.common.cache import compute_code_digest, ensure_cache_entry
from gpiqa_ort.common.subprocesses import run_in_subprocess
from tests.support.directories import build_mount_command
from tests.support.environment import (
    GPIQA,
    TWO_CHOICES,
    read_records,
    run_command,
)


def test_pattern_without_a_match_raises():
    with pytest.raises(GpiqaError, match=r"matches renamed/\*\.py"):
        compute_code_digest("graph/*.py", "renamed/*.py")


def test_code_digest_covers_names_and_content_without_importing(tmp_path, monkeypatch):
    (package := tmp_path / "digested").mkdir()
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for modify_package in (
        lambda: (package / "a.py").write_bytes(b"1"),
        lambda: (package / "a.py").write_bytes(b"2"),
        lambda: (package / "a.py").rename(package / "b.py"),
    ):
        modify_package()
        digests.add(compute_code_digest("*.py", package="digested"))
    assert len(digests) == 3 and "digested" not in sys.modules


@pytest.mark.parametrize(
    "statement",
    [
        "raise OSError('4096 requested and 0 written')",
        "raise RuntimeError('write failed: No space left on device (os error 28)')",
    ],
)
def test_failed_write_in_subprocess_reports_entry_and_cause(tmp_path, monkeypatch, statement):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=r"No space left on device.*GPIQA_CACHE") as raised:
        ensure_cache_entry("kind", "key", lambda _: run_in_subprocess("builtins:exec", statement))
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(tmp_path / "kind/key"))
    assert not list(tmp_path.glob("kind/.*"))


def test_full_cache_disk_prints_one_line_with_path_and_cause(llama, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    script = 'mount -t tmpfs -o size=128k tmpfs "$GPIQA_CACHE" || exit 9; exec "$@"'
    command = [*GPIQA, "run", llama, "--data", TWO_CHOICES, "--out", tmp_path / "run"]
    process = run_command([*build_mount_command(script), *command], 1, {"GPIQA_CACHE": cache})
    [line] = process.stderr.splitlines()
    assert line.startswith(f"error: {cache}/packed/") and "No space left on device" in line


def test_corrupt_cache_entry_is_rebuilt(llama, evaluate_model, tmp_path, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))
    expected = read_records(evaluate_model(llama))
    [data_path], [graph_info_path] = (
        list(tmp_path.glob(f"cache/*/*/{name}")) for name in ("body.onnx.data", "graph_info.json")
    )
    data_path.write_bytes(bytes(data_path.stat().st_size))
    graph_info_path.write_bytes(b"{")
    result = evaluate_model(llama)
    assert result["engine"] == "packed" and read_records(result) == expected
