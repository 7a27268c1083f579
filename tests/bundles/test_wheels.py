"""The wheels in a bundle, and offline installation from them on this platform."""

import importlib.metadata
import shutil
import sys

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.bundles.platforms import PLATFORMS, WheelTarget
from tests.support import bundles
from tests.support.environment import TWO_CHOICES, get_error_message, read_records


def test_missing_wheel_fails_and_writes_no_output(llama, tmp_path):
    arguments = ["bundle", llama, "--data", "sample", "--wheels", "--out", tmp_path / "a.zip"]
    assert "No matching distribution" in get_error_message(*arguments, env={"PIP_NO_INDEX": 1})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wheels": True, "platform": "macos-x86_64"}, "ONNX Runtime has no wheel for it"),
        ({"minimal": True}, "--minimal.* need --wheels"),
    ],
)
def test_invalid_wheel_options_raise(llama, tmp_path, options, message):
    with pytest.raises(GpiqaError, match=message):
        gpiqa_ort.bundle(llama, "sample", tmp_path / "a.zip", **options)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_only_windows_arm64_omits_pyarrow_and_datasets(platform):
    requirements = WheelTarget(platform, "3.12").filter_requirements(
        importlib.metadata.requires("gpiqa_ort")
    )
    omitted = {"pyarrow", "datasets", "matplotlib"} - {entry.name for entry in requirements}
    assert omitted == ({"pyarrow", "datasets"} if platform == "windows-arm64" else set())


def test_minimal_and_full_bundles_install_and_run_offline(
    model_factory, llama, evaluate_model, tmp_path, monkeypatch
):
    """The full bundle is installed over the minimal one, so each wheel is installed once."""
    gpiqa_ort.bundle(llama, TWO_CHOICES, tmp_path / "full.zip", wheels=True)
    wheels = bundles.extract_wheels(tmp_path / "full.zip", tmp_path / "full")
    assert bundles.get_glibc_minor(bundles.read_library(wheels["gpiqa-ort"])) <= 28
    for name, value in bundles.get_wheelhouse_env(tmp_path / "full").items():
        monkeypatch.setenv(name, value)
    gpiqa_ort.bundle(llama, TWO_CHOICES, tmp_path / "a board.zip", wheels=True, minimal=True)

    def run_offline(program, *arguments, status=0):
        program = {"python3": sys.executable, "gpiqa": "env/bin/gpiqa"}.get(program, program)
        return bundles.run_offline(tmp_path, program, *arguments, status=status)

    *install_commands, run_command, bench_command, _ = bundles.read_commands(
        tmp_path / "a board.zip"
    )
    for command in install_commands:
        run_offline(*command)
    (tmp_path / "a board.zip").unlink()
    shutil.rmtree(tmp_path / "unpacked/wheels")

    assert "engine: packed" in run_offline(*run_command).stdout
    assert read_records(tmp_path / "run") == read_records(evaluate_model(llama))
    prompted_flags = ["--format", "prompted", "--max-new-tokens", 8, "--out", "prompted"]
    assert "engine: packed" in run_offline("gpiqa", "run", "unpacked", *prompted_flags).stdout
    assert read_records(tmp_path / "prompted") == read_records(
        evaluate_model(llama, format="prompted", max_new_tokens=8)
    )
    run_offline(*bench_command, "--prompt-lengths=4", "--new-tokens=1", "--repeats=1", "--limit=1")
    run_offline("gpiqa", "run", "unpacked", "--engine", "plain", "--out", "plain")
    assert "plain" in run_offline("gpiqa", "compare", "run", "plain", "bench.json").stdout
    assert bundles.get_disk_usage_bytes(tmp_path / "env") <= bundles.MAX_MINIMAL_INSTALL_BYTES
    assert not list(tmp_path.glob("home/.cache/gpiqa/bundles/*"))  # no second copy of the model
    for package, arguments in {
        "matplotlib": ["report", "run", "--out", "page.html"],
        "huggingface_hub": ["fetch", "--out", "data"],
    }.items():
        [line] = run_offline("gpiqa", *arguments, status=1).stderr.splitlines()
        assert f"needs {package}" in line and "--minimal" in line

    # The progress bar, which only a terminal shows, needs none of rich's omitted dependencies.
    run_offline("env/bin/python", "-c", "from rich.progress import track; list(track([0]))")

    shutil.rmtree(tmp_path / "unpacked")
    (tmp_path / "full").rename(tmp_path / "unpacked")
    run_offline(*bundles.read_commands(tmp_path / "full.zip")[2])
    assert "page:" in run_offline("gpiqa", "sweep", "full.zip", "--limit", 1, "--no-bench").stdout
    shutil.copytree(model_factory.get_checkpoint("llama"), tmp_path / "checkpoint")
    for extra, arguments in {
        "export": ["checkpoint", "--data", "sample"],
        "ray": ["full.zip", "--ray", "local"],
    }.items():
        assert f"gpiqa_ort[{extra}]" in run_offline("gpiqa", "run", *arguments, status=1).stderr
