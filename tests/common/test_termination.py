"""A terminated command leaves no child process, and the next one removes its temporary files."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import gpiqa_ort
from tests.support.directories import list_names
from tests.support.environment import GPIQA, ROOT, TWO_CHOICES

FORMAT_V1 = ROOT / "tests/data/format_v1"
SHARDS = [FORMAT_V1 / "shard1", FORMAT_V1 / "shard2"]
# Blocks each process that is about to rename a path to $BLOCKED_NAME, after writing its pid.
SITECUSTOMIZE = """
import os, sys, time

def block_rename(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == os.environ["BLOCKED_NAME"]:
        with open(os.environ["PID_FILE"], "w") as file:
            print(os.getpid(), file=file)
        time.sleep(600)

sys.addaudithook(block_rename)
"""


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def start_blocked(tmp_path):
    """Start a command; return it and the process that is blocked before it commits a file."""
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE, "utf-8")
    (tmp_path / "tmp").mkdir()
    (pid_file := tmp_path / "pid").touch()
    processes = []

    def start_command(blocked_name, *arguments):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
            "BLOCKED_NAME": blocked_name,
            "PID_FILE": str(pid_file),
            "TMPDIR": str(tmp_path / "tmp"),
        }
        processes.append(parent := subprocess.Popen([*GPIQA, *arguments], env=environment))
        wait_until(lambda: pid_file.read_bytes().endswith(b"\n") or parent.poll() is not None)
        processes.append(blocked := psutil.Process(int(pid_file.read_bytes())))
        return parent, blocked

    yield start_command
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_sweep_subprocess_exits_with_parent(llama, tmp_path, start_blocked, signal_number):
    output_path = tmp_path / "out"
    arguments = ["sweep", llama, "--data", TWO_CHOICES, "--out", output_path]
    parent, child = start_blocked("results.json", *arguments)
    assert child.ppid() == parent.pid
    parent.send_signal(signal_number)
    parent.wait()
    wait_until(lambda: has_exited(child), 10)
    assert bool(list(output_path.rglob("*.draft*"))) == (signal_number == signal.SIGKILL)
    gpiqa_ort.evaluate(llama, TWO_CHOICES, output_path / "runs" / llama.name)
    assert not list(output_path.rglob("*.draft*"))


def test_temporary_files_are_removed_only_after_owner_exits(tmp_path, start_blocked, monkeypatch):
    source, output_path = FORMAT_V1 / "bundle.zip", tmp_path / "out/a.zip"
    parent, _ = start_blocked("a.zip", "bundle", source, "--out", output_path)
    temporary_paths = [*output_path.parent.iterdir(), *tmp_path.glob("tmp/*")]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    gpiqa_ort.bundle(source, None, output_path)
    assert temporary_paths and all(path.exists() for path in temporary_paths)
    parent.kill()
    parent.wait()
    gpiqa_ort.bundle(source, None, output_path)
    assert list_names(output_path.parent) == ["a.zip"] and not list_names(tmp_path / "tmp")


@pytest.mark.parametrize("output_exists", [False, True])
def test_killed_directory_output_is_cleaned_up(tmp_path, start_blocked, output_exists):
    """`merge` commits its directory as `export` and `fetch` do, without importing torch."""
    output_path = tmp_path / "parent/out"
    (output_path if output_exists else output_path.parent).mkdir(parents=True)
    parent, _ = start_blocked("results.json", "merge", *SHARDS, "--out", output_path)
    parent.kill()
    parent.wait()
    gpiqa_ort.merge(SHARDS, output_path)
    names = sorted(path.name for path in output_path.parent.rglob("*"))
    assert names == ["items.jsonl", "out", "results.json", "run.json"]
