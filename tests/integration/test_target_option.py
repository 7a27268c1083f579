"""--target in Python, `run` and `sweep`. test_aarch64_kernels.py tests the arithmetic itself."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.common import machine
from gpiqa_ort.kernels import choose_instruction_set, get_host_target
from gpiqa_ort.model.graph_info import INT8_ACTIVATION_ATTRIBUTES, disable_attributes
from gpiqa_ort.options.runtime import TARGETS
from tests.support.environment import TWO_CHOICES, read_logprobs, run_gpiqa
from tests.support.graphs import edit_model
from tests.support.subprocesses import run_in_process

pytestmark = pytest.mark.skipif(not choose_instruction_set().nr, reason="needs a GEMM kernel")
OTHER_TARGET = next(target for target in TARGETS if target != get_host_target())


@pytest.fixture(scope="module")
def int4_model(model_factory):
    """It has no zero points, so each target computes it differently."""
    return model_factory.get_genai_export("llama", "int4")


def read_signature(run_directory):
    return json.loads(Path(run_directory, "results.json").read_bytes())["signature"]


def test_targets_differ_and_the_default_is_the_host(int4_model, evaluate_model):
    runs = {target: evaluate_model(int4_model, target=target) for target in TARGETS}
    for first, second in itertools.combinations(runs.values(), 2):
        assert read_logprobs(first) != read_logprobs(second)
    for target, run in runs.items():
        assert run["engine"] == "packed"
        assert f"target:{target}" in run["signature"]
        assert f"architecture:{machine.get_architecture()}" in run["signature"]
    default_run, host_run = evaluate_model(int4_model), runs[get_host_target()]
    assert default_run["signature"] == host_run["signature"]
    assert read_logprobs(default_run) == read_logprobs(host_run)


def test_arm_neon_equals_stock_operators_with_float_activations(
    int4_model, evaluate_model, tmp_path
):
    float_model = shutil.copytree(int4_model, tmp_path / "float")
    with edit_model(float_model) as model:
        disable_attributes(model, INT8_ACTIVATION_ATTRIBUTES)
    np.testing.assert_allclose(
        read_logprobs(evaluate_model(int4_model, target="arm-neon")),
        read_logprobs(evaluate_model(float_model, engine="plain")),
        atol=1e-3,
    )


def test_run_command_takes_a_target(int4_model, evaluate_model, tmp_path):
    expected = read_logprobs(evaluate_model(int4_model, target=OTHER_TARGET))
    out = tmp_path / "command"
    run_gpiqa("run", int4_model, "--data", TWO_CHOICES, "--out", out, "--target", OTHER_TARGET)
    assert read_logprobs(out) == expected


def test_sweep_does_not_reuse_the_run_of_another_target(int4_model, tmp_path, monkeypatch):
    monkeypatch.setattr("gpiqa_ort.workflows.sweep.run_in_subprocess", run_in_process)
    logprobs = []
    for target in ("x86", "arm-dotprod", "x86"):
        [run] = gpiqa_ort.sweep(int4_model, TWO_CHOICES, tmp_path, target=target, bench=False)[
            "runs"
        ]
        assert f"target:{target}" in read_signature(run)
        logprobs.append(read_logprobs(run))
    assert logprobs[0] == logprobs[2] != logprobs[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "plain"}, "needs the packed engine"),
        ({"kernels": "portable"}, "can't compute --target .*; omit --target, or use --kernels"),
        ({"target": "arm"}, "x86, arm-dotprod"),
    ],
)
def test_target_that_cannot_be_computed_is_refused(int4_model, evaluate_model, options, message):
    with pytest.raises(GpiqaError, match=message):
        evaluate_model(int4_model, **{"target": OTHER_TARGET} | options)


def test_portable_kernels_accept_the_host_target():
    isa = choose_instruction_set("portable", get_host_target())
    assert isa == choose_instruction_set("portable")
