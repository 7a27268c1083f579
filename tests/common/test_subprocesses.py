"""A started subprocess runs beside its parent, and never outlives the block that started it."""

import os
import subprocess
import sys

import psutil
import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.common.subprocesses import run_in_subprocess, start_subprocess

# A fork needs a process with one thread, which pytest's is not.
WORKER_SCRIPT = """
import atexit, psutil, sys, threading
from gpiqa_ort import GpiqaError
from gpiqa_ort.common.subprocesses import run_in_worker, start_worker

atexit.register(print, "cleanup")
if sys.argv[1] == "threaded":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
sys.is_inherited = True
print(run_in_worker("builtins:eval", "hasattr(__import__('sys'), 'is_inherited')"))
print(len(run_in_worker("builtins:bytes", 1 << 20)))
run_in_worker("os:write", 1, b"library output")
for call in ("os:_exit", 7), ("builtins:int", "bug"), ("os:stat", "absent"):
    try:
        run_in_worker(*call)
    except (GpiqaError, OSError) as error:
        print(str(error).partition(";")[0])
with start_worker("time:sleep", 600):
    [child] = psutil.Process().children()
print(child.is_running())
"""


@pytest.mark.parametrize("mode", ["single", "threaded"])
def test_worker_forks_only_without_threads_and_behaves_the_same(tmp_path, mode):
    command = [sys.executable, "-c", WORKER_SCRIPT, mode]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert result.stdout.splitlines() == [
        str(mode == "single" and sys.platform == "linux"),
        str(1 << 20),
        "the process for _exit ended with status 7",
        "the process for int ended with status 1",
        "[Errno 2] No such file or directory: 'absent'",
        "False",
        "cleanup",
    ]
    assert "library output" in result.stderr and "ValueError" in result.stderr


def test_unfinished_child_is_terminated_when_the_block_ends():
    previous_children = set(psutil.Process().children())
    with start_subprocess("time:sleep", 600):
        [child] = set(psutil.Process().children()) - previous_children
    assert not child.is_running()


def test_request_larger_than_the_pipe_buffer_is_delivered():
    with start_subprocess("builtins:len", os.urandom(1 << 20)) as wait_for_result:
        assert wait_for_result() == 1 << 20


def test_crashed_child_raises_with_its_status():
    with pytest.raises(GpiqaError, match="status 7"):
        run_in_subprocess("os:_exit", 7)


def test_missing_package_raises_in_the_parent_with_its_name():
    with pytest.raises(ModuleNotFoundError) as raised:
        run_in_subprocess("absent_package:main")
    assert raised.value.name == "absent_package"
