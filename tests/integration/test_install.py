"""The built wheel, its bundle for an ARM board, and the minimum supported ONNX Runtime version."""

import json
import os
import re
import shutil
import sys
import tomllib
import zipfile

import numpy as np
import pytest

from tests.support import aarch64, bundles
from tests.support.environment import (
    ROOT,
    TWO_CHOICES,
    read_logprobs,
    read_records,
    require_overlay,
    run_command,
)

uses_wheel = pytest.mark.xdist_group("built wheel")

# Runs the installed program once per argument list. Emulated imports take seconds, so everything,
# including the graph rewrite, shares one process.
RUN_COMMANDS_SCRIPT = """
import json, pkgutil, runpy, sys
from gpiqa_ort.common import subprocesses

subprocesses.run_in_subprocess = lambda name, *arguments: pkgutil.resolve_name(name)(*arguments)
subprocesses.run_in_worker = subprocesses.run_in_subprocess
for sys.argv in json.loads(sys.argv[1]):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        if error.code:
            raise
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    env = {"CFLAGS": "-Dalways_inline=noinline -w"}  # the kernels compile several times faster
    run_command([sys.executable, "-m", "build", "--outdir", directory, ROOT], env=env)
    [path] = directory.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def run_installed(wheel, tmp_path_factory):
    """A function that runs the gpiqa of `wheel`, outside the checkout."""
    site_directory = tmp_path_factory.mktemp("installed") / "site"
    shutil.unpack_archive(wheel, site_directory, "zip")
    search_paths = [site_directory, *(path for path in sys.path if path.endswith("site-packages"))]

    def run(*arguments, env=None):
        env = {"PYTHONPATH": os.pathsep.join(map(str, search_paths))} | (env or {})
        # -S disables the site module, so the editable install is not importable.
        command = [sys.executable, "-S", "-m", "gpiqa_ort", *arguments]
        return run_command(command, env=env, cwd=site_directory.parent)

    return run


@pytest.fixture(scope="module")
def create_board_bundle(run_installed, model_factory):
    models = [model_factory.get_export("llama", precision) for precision in ("fp32", "int4")]

    def create(path, *flags, env=None):
        flags += ("--platform", "linux-aarch64", "--python-version", aarch64.PYTHON_VERSION)
        flags += ("--wheels", "--data", TWO_CHOICES, "--out", path)
        assert "warning" not in run_installed("bundle", *models, *flags, env=env).stderr
        return bundles.extract_wheels(path, path.with_name("unpacked"))

    return create


@pytest.fixture(scope="module")
def board_wheels(create_board_bundle, tmp_path_factory):
    return create_board_bundle(tmp_path_factory.mktemp("full") / "board.zip")


@pytest.fixture(scope="module")
def board_directory(create_board_bundle, board_wheels, tmp_path_factory):
    """A directory in which the aarch64 Python has installed a minimal bundle, with no network."""
    python, directory = aarch64.require_python(), tmp_path_factory.mktemp("board")
    env = bundles.get_wheelhouse_env(board_wheels["numpy"].parents[1])
    create_board_bundle(directory / "board.zip", "--minimal", env=env)
    _, venv_command, pip_command, *_ = bundles.read_commands(directory / "board.zip")
    bundles.run_offline(directory, python, *venv_command[1:])
    # Unlike the bundle's pip, the base interpreter's has bytecode, which qemu is slow to compile.
    [pip] = python.parent.glob("conda/lib/python3.[0-9][0-9]/site-packages/pip/__pip-runner__.py")
    bundles.run_offline(directory, "env/bin/python", pip, *pip_command[2:])
    assert bundles.get_disk_usage_bytes(directory / "env") <= bundles.MAX_MINIMAL_INSTALL_BYTES
    aarch64.compile_bytecode(directory / "env")
    return directory


@uses_wheel
def test_wheel_built_from_sdist_runs_outside_checkout(wheel, run_installed, llama):
    assert "-py3-none-" in wheel.name
    sources = {
        file.relative_to(package.parent).as_posix()
        for package in (ROOT / "gpiqa_ort", ROOT / "export/gpiqa_export")
        for file in package.rglob("*.*")
        if file.suffix != ".pyc"
    }
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
    assert "engine: packed" in run_installed("run", llama, "--data", "sample").stdout


@uses_wheel
def test_aarch64_bundle_contains_all_dependencies_and_the_library(board_wheels):
    markers = ("posix", "linux", "Linux", "aarch64")
    bundles.assert_dependencies_complete(board_wheels, "aarch64", markers, aarch64.PYTHON_VERSION)
    assert "colorama" not in board_wheels
    assert bundles.get_glibc_minor(bundles.read_library(board_wheels["gpiqa-ort"])) <= 28


@uses_wheel
@pytest.mark.parametrize("cpu_model", aarch64.CPU_MODELS)
def test_aarch64_bundle_runs_both_formats_under_qemu(
    board_directory, model_factory, evaluate_model, cpu_model
):
    runs = {
        "completion": {"precision": "fp32"},
        "prompted": {"precision": "fp32", "format": "prompted", "max_new_tokens": 4},
        "int4": {"precision": "int4"},
    }
    commands = [
        ["env/bin/gpiqa", "run", "unpacked", "--limit=1", f"--out={cpu_model}/{name}"]
        + [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        for name, options in runs.items()
    ]
    emulated_python = [f"QEMU_CPU={cpu_model}", f"GPIQA_CACHE={cpu_model}/cache", "env/bin/python"]
    bundles.run_offline(
        board_directory, *emulated_python, "-c", RUN_COMMANDS_SCRIPT, json.dumps(commands)
    )
    for name, options in runs.items():
        directory = board_directory / cpu_model / name
        setup = json.loads((directory / "run.json").read_bytes())["setup"]
        assert setup["engine"] == "packed"
        assert setup["instruction_set"] == ("neon" if cpu_model == "cortex-a53" else "neondot")
        model = model_factory.get_export("llama", options["precision"])
        expected = evaluate_model(model, limit=1, **options)
        if name == "prompted":
            assert read_records(directory) == read_records(expected)
        else:
            tolerance = 0.5 if name == "int4" else 1e-3  # int4 arithmetic depends on the CPU
            np.testing.assert_allclose(
                read_logprobs(directory), read_logprobs(expected), atol=tolerance
            )


def test_kernel_library_works_with_minimum_onnxruntime_version():
    """Run a subset of the tests; `make test-oldest` runs all of them."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
        "dependencies"
    ]
    [minimum_version] = re.findall(r"onnxruntime>=([\d.]+)", " ".join(requirements))
    env = {"PYTHONPATH": require_overlay("oldest")}
    assert (
        run_command(
            [sys.executable, "-c", "import onnxruntime as o; print(o.__version__)"], env=env
        ).stdout.strip()
        == minimum_version
    )
    # Node ids, unlike a -k expression, fail if a test is renamed.
    matrix = "tests/integration/test_model_matrix.py"
    node_ids = [
        f"{matrix}::test_both_formats_on_both_engines_match_transformers[gemma2-get_export]",
        f"{matrix}::test_quantized_export_matches_between_engines[llama-int8]",
        f"{matrix}::test_quantized_export_matches_between_engines[llama-int4]",
        "tests/engine/test_loading.py::test_qdq_graph_matches_dequantized_weights",
    ]
    run_command(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *node_ids],
        env=env,
        cwd=ROOT,
    )
