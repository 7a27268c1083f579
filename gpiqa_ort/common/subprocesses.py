"""Running code in a child process that exits with its parent and leaves it no memory or imports.

multiprocessing is unsuitable for a library, because it re-executes the caller's main script.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import runpy
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpiqa_ort.common.errors import GpiqaError, find_storage_error
from gpiqa_ort.common.imports import pause_garbage_collection

_TERMINATE_TIMEOUT_SECONDS = 3
_POLL_INTERVAL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1
_THREADS_DIRECTORY = Path("/proc/self/task")


def run_in_subprocess(function: str, *arguments: object, **options: object) -> Any:
    """Call `function`, given as `module:name`, in a child; return its result or raise its error."""
    with start_subprocess(function, *arguments, **options) as wait_for_result:
        return wait_for_result()


@contextlib.contextmanager
def start_subprocess(
    function: str, *arguments: object, **options: object
) -> Iterator[Callable[[], Any]]:
    """Start `run_in_subprocess`, and yield a function that waits for its result.

    A child that is still running when the block ends is terminated.
    """

    def wait_for_result() -> Any:
        output, _ = child.communicate()
        return _load_result(function, child.returncode, output)

    request = pickle.dumps((arguments, options))
    with _start_child([function], {}, None) as child:
        assert child.stdin is not None
        # If the child has exited, Windows reports EINVAL; wait_for_result reports its status.
        with contextlib.suppress(OSError):
            child.stdin.write(request)
            child.stdin.flush()
        yield wait_for_result


def run_in_worker(function: str, *arguments: object) -> Any:
    """Call `function` as `run_in_subprocess` does, in a child from `start_worker`."""
    with start_worker(function, *arguments) as wait_for_result:
        return wait_for_result()


def start_worker(
    function: str, *arguments: object
) -> contextlib.AbstractContextManager[Callable[[], Any]]:
    """Like `start_subprocess`, but fork if that is safe, so that the child repeats no imports.

    `function` must need no cleanup at exit. A fork is safe on Linux if no other thread, which may
    hold a lock, is running. That also excludes a process that has initialized a GPU.
    """
    can_fork = sys.platform == "linux" and len(list(_THREADS_DIRECTORY.glob("*"))) == 1
    return (_start_fork if can_fork else start_subprocess)(function, *arguments)


@contextlib.contextmanager
def _start_fork(function: str, *arguments: object) -> Iterator[Callable[[], Any]]:
    import psutil

    parent_pid, status = os.getpid(), 1
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as result_pipe:
        try:
            if not (child_pid := os.fork()):
                _exit_with_parent(parent_pid)
                _execute_request(function, lambda: (arguments, {}), write_descriptor)
                status = 0
        except Exception:
            if os.getpid() == parent_pid:
                raise
            traceback.print_exc()
        finally:
            if os.getpid() != parent_pid:
                os._exit(status)  # the child must not run the parent's cleanup code
            os.close(write_descriptor)
        child = psutil.Process(child_pid)

        def wait_for_result() -> Any:
            output = result_pipe.read()
            return _load_result(function, child.wait(), output)

        try:
            yield wait_for_result
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
            child.wait()


def _load_result(function: str, status: int | None, output: bytes) -> Any:
    if status:
        raise GpiqaError(
            f"the process for {function.partition(':')[2]} ended with status {int(status)}; if it "
            "ran out of memory, free some and try again"
        )
    result = pickle.loads(output)
    if isinstance(result, BaseException):
        raise result
    return result


def run_module(
    module: str, arguments: Sequence[str], environment: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    """Run `python -m module` with additional `environment` variables, and capture its output."""
    with _start_child([module, *arguments], environment, subprocess.PIPE) as child:
        output = child.communicate()
    return subprocess.CompletedProcess(child.args, child.returncode, *output)


def exit_on_termination() -> None:
    """Turn the first SIGTERM or SIGHUP into SystemExit, so that cleanup code runs."""

    def raise_exit(signal_number: int, _frame: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        sys.exit(128 + signal_number)

    for name in ("SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, name, None)
        if signal_number and signal.getsignal(signal_number) == signal.SIG_DFL:  # not under nohup
            signal.signal(signal_number, raise_exit)


@contextlib.contextmanager
def _start_child(
    arguments: list[str], environment: Mapping[str, str], stderr: int | None
) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), *arguments]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, env=environment
    ) as child:
        try:
            yield child
        finally:
            try:
                child.terminate()  # has no effect once the child has exited
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_TERMINATE_TIMEOUT_SECONDS)
            finally:
                child.kill()


def _exit_with_parent(parent_pid: int) -> None:
    def watch_parent() -> None:
        if sys.platform == "win32":  # where getppid does not change when the parent exits
            import psutil

            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(parent_pid).wait()
        else:
            while os.getppid() == parent_pid:
                time.sleep(_POLL_INTERVAL_SECONDS)
        os._exit(1)

    if sys.platform == "linux":
        import ctypes

        # The kernel's signal arrives even while native code holds the GIL.
        is_signal_set = (
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) == 0
        )
        if is_signal_set and os.getppid() == parent_pid:
            return
    threading.Thread(target=watch_parent, daemon=True).start()


def _execute_request(
    function: str, load_request: Callable[[], Any], result_descriptor: int
) -> None:
    with os.fdopen(result_descriptor, "wb") as result_pipe:
        os.dup2(2, 1)  # keeps library output out of the pickled result
        try:
            module, _, name = function.partition(":")
            with pause_garbage_collection():
                arguments, options = load_request()
                callee = getattr(importlib.import_module(module), name)
                gc.freeze()
            result = callee(*arguments, **options)
        except GpiqaError as error:
            # The parent may be unable to import or construct another module's subclass.
            is_common_type = type(error).__module__ == GpiqaError.__module__
            result = error if is_common_type else GpiqaError(str(error))
        except (OSError, MemoryError, ImportError, UnicodeError, KeyboardInterrupt) as error:
            result = error
        except Exception as error:
            if not (result := find_storage_error(error)):
                raise
        pickle.dump(result, result_pipe)


if __name__ == "__main__":
    _exit_with_parent(int(sys.argv[1]))
    exit_on_termination()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle BLAS threads would spin
    atexit.register(gc.freeze)  # skips the collection at exit
    del sys.argv[:2]
    if ":" in sys.argv[0]:
        _execute_request(sys.argv[0], lambda: pickle.load(sys.stdin.buffer), os.dup(1))
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
