"""Run pip with the user's configuration, and report its failure in one line."""

import re
from pathlib import Path

from gpiqa_ort.common.subprocesses import run_module


class PipError(Exception):
    """pip failed. The message is the line of its output that states the cause."""


def run_pip(command: str, arguments: list[str], temporary_directory: Path) -> None:
    """Run `pip command` on wheels only, with its temporary files in `temporary_directory`.

    The caller removes that directory, so no file remains even if pip is killed.
    """
    options = ["--quiet", "--retries=1", "--timeout=15", "--only-binary=:all:"]
    options += ["--disable-pip-version-check"]
    process = run_module(
        "pip", [command, *options, *arguments], {"TMPDIR": str(temporary_directory)}
    )
    if process.returncode:
        lines = process.stderr.decode(errors="replace").strip().splitlines() or ["no error output"]
        error_lines = (line for line in lines if re.search("No matching|Cannot install", line))
        raise PipError(next(error_lines, lines[-1])[:200])
