"""Progress output, with and without a terminal."""

import os
import pty
import subprocess
from types import SimpleNamespace

from gpiqa_ort.report import progress
from tests.support.environment import (
    GPIQA,
)


def test_terminal_shows_a_progress_bar_with_the_remaining_time(llama, tmp_path):
    controller_fd, terminal_fd = pty.openpty()
    command = [*GPIQA, "run", llama, "--data", "sample", "--out", tmp_path]
    env = os.environ | {"TERM": "xterm"}
    output = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal_fd, env=env, check=True
    ).stdout
    assert b"56/56 items, 0:00:00 left" in os.read(controller_fd, 1 << 16)
    assert b"not the benchmark" in output and b"left" not in output


def test_progress_lines_are_rate_limited_without_a_terminal(capsys, monkeypatch):
    clock = iter([0, 1, 20])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress.track_progress(2, 10, 400, True) as advance:
        advance(1, 50)
        advance(1, 50)
    assert capsys.readouterr().err == "4/10 items, 0:01:00 left\n"
