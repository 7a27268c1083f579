"""Test data paths, dependency checks, and helpers that run the CLI and read its output."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
TWO_CHOICES = ROOT / "tests/data/two_choices.tsv"
FOUR_CHOICES = ROOT / "tests/data/four_choices.tsv"
GPIQA = [sys.executable, "-m", "gpiqa_ort"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")


def require_dependency(dependency, description):
    """Return `dependency` if truthy. Otherwise skip, or fail if GPIQA_ALL_TESTS is set (CI)."""
    if not dependency:
        (pytest.fail if os.environ.get("GPIQA_ALL_TESTS") else pytest.skip)(f"needs {description}")
    return dependency


def require_program(name):
    return require_dependency(shutil.which(name), name)


def require_overlay(name):
    """Return the directory where the Makefile installs packages that conflict with the venv."""
    directory = Path(sys.prefix, "overlays", name)
    return require_dependency(
        directory.is_dir() and directory, f"the {name} overlay, which `make test` installs"
    )


def wrap_without_network(command):
    """Return `command` wrapped to run in a network namespace with only a loopback interface."""
    unshare = [require_program("unshare"), "--net"] + ["--map-root-user"] * bool(os.geteuid())
    require_dependency(subprocess.run([*unshare, "true"]).returncode == 0, "network namespaces")
    return [
        *unshare,
        "sh",
        "-c",
        f'{require_program("ip")} link set lo up && exec "$@"',
        "sh",
        *command,
    ]


def run_command(command, status=0, env=None, **options):
    process = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        **options,
    )
    assert process.returncode == status, process.stdout[-3000:] + process.stderr[-3000:]
    return process


def run_gpiqa(*arguments, **options):
    return run_command([*GPIQA, *arguments], **options)


def get_error_message(*arguments, **options):
    """Run a gpiqa command that must fail, and return its one-line error message."""
    process = run_gpiqa(*arguments, status=1, **options)
    assert not process.stdout and "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1].startswith("error: ")
    return process.stderr.splitlines()[-1]


def read_records(run):
    directory = Path(run["folder"] if isinstance(run, dict) else run)
    return list(map(json.loads, (directory / "items.jsonl").read_bytes().splitlines()))


def read_logprobs(run):
    return [record["logprobs"] for record in read_records(run)]


def edit_json(path, **changes):
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(content | changes), encoding="utf-8")


def make_item(prompt, *solutions, label=0, **extra_fields):
    solution_fields = {f"solution{index}": text for index, text in enumerate(solutions)}
    return {"prompt": prompt, **solution_fields, "label": label, **extra_fields}
