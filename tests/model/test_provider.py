"""Execution providers other than the CPU provider."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.engine.batched import loading
from gpiqa_ort.engine.batched.model import BatchedModel
from gpiqa_ort.model.session import NodePlacement
from tests.support.environment import (
    FOUR_CHOICES,
    ROOT,
    TWO_CHOICES,
    get_error_message,
    read_logprobs,
    require_dependency,
    require_overlay,
    run_command,
    run_gpiqa,
)
from tests.support.oracle import compute_logprobs

CHROMIUM_DIRECTORY = Path("/usr/lib/chromium")  # contains a software Vulkan driver


def assert_provider_matches(model, checkpoint, output_directory, provider, environment, *options):
    arguments = ["--data", FOUR_CHOICES, "--provider", provider, *options]
    arguments += ["--json", "--out", output_directory]
    result = json.loads(run_gpiqa("run", model, *arguments, env=environment).stdout)
    assert (result["provider"], result["engine"]) == (f"{provider}ExecutionProvider", "batched")
    assert result["share_of_nodes_on_cpu"] < 1
    np.testing.assert_allclose(
        read_logprobs(result), compute_logprobs(checkpoint, FOUR_CHOICES), atol=0.02
    )


def test_openvino_scores_match_reference(model_factory, tmp_path):
    environment = {"PYTHONPATH": require_overlay("openvino")}
    fp32_arguments = [
        "--provider-option",
        'load_config={"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}',
    ]
    assert_provider_matches(
        model_factory.get_optimum_export("llama"),
        model_factory.get_checkpoint("llama"),
        tmp_path,
        "OpenVINO",
        environment,
        *fp32_arguments,
    )


def test_webgpu_plugin_is_discovered_and_scores_match_reference(model_factory, tmp_path):
    driver = CHROMIUM_DIRECTORY / "vk_swiftshader_icd.json"
    require_dependency(driver.exists(), "Chromium's software Vulkan driver")
    environment = {
        "PYTHONPATH": require_overlay("webgpu"),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": 1,
    }
    environment |= {"VK_ICD_FILENAMES": driver, "LD_LIBRARY_PATH": CHROMIUM_DIRECTORY}
    assert_provider_matches(
        model_factory.get_optimum_export("llama"),
        model_factory.get_checkpoint("llama"),
        tmp_path,
        "WebGpu",
        environment,
    )


def test_check_provider_script_passes_on_openvino(llama):
    command = [sys.executable, "-m", "tests.support.check_provider", "openvino", TWO_CHOICES, llama]
    process = run_command(command, env={"PYTHONPATH": require_overlay("openvino")}, cwd=ROOT)
    assert "replies match" in process.stdout


def test_available_provider_that_fails_to_load_raises(llama, evaluate_model, monkeypatch):
    available_providers = onnxruntime.get_available_providers()
    monkeypatch.setattr(
        onnxruntime,
        "get_available_providers",
        lambda: ["CUDAExecutionProvider", *available_providers],
    )
    with pytest.raises(GpiqaError, match="CUDAExecutionProvider"), pytest.warns(UserWarning):
        evaluate_model(llama, provider="cuda")


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_provider_that_takes_no_node_raises(llama, evaluate_model, engine):
    # The Azure provider is always installed, and assigns every node to the CPU provider.
    with pytest.raises(GpiqaError, match="AzureExecutionProvider took none of the graph"):
        evaluate_model(llama, provider="azure", engine=engine)


def test_attention_and_matmuls_on_the_cpu_are_named(llama, evaluate_model, monkeypatch):
    assignments = {
        "AzureExecutionProvider": ["MatMulNBits", "Add", "Add", "Mul"],
        "CPUExecutionProvider": ["GroupQueryAttention", "Shape", "GroupQueryAttention", "MatMul"],
    }
    subgraphs = [
        SimpleNamespace(ep_name=name, get_nodes=[SimpleNamespace(op_type=op) for op in ops].copy)
        for name, ops in assignments.items()
    ]
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "get_provider_graph_assignment_info", lambda _: subgraphs
    )
    result = evaluate_model(llama, provider="azure", limit=1)
    assert (result["engine"], result["share_of_nodes_on_cpu"]) == ("batched", 0.5)
    assert "left GroupQueryAttention and MatMul on the CPU" in result["warnings"][0]


def test_provider_with_incorrect_output_raises(llama, evaluate_model, monkeypatch):
    monkeypatch.setattr(loading, "get_node_placement", lambda *_: NodePlacement(0.5))
    assert not evaluate_model(llama, provider="azure", limit=1)["warnings"]
    run_head = BatchedModel.run_head
    monkeypatch.setattr(
        BatchedModel,
        "run_head",
        lambda self, hidden, rows, limits: run_head(self, hidden, np.roll(rows, 1), limits),
    )
    with pytest.raises(GpiqaError, match="AzureExecutionProvider computes this model wrongly"):
        evaluate_model(llama, provider="azure")


def test_invalid_plugin_library_raises(llama, tmp_path):
    (library := tmp_path / "plugin.so").write_bytes(b"not a library")
    assert "could not load" in get_error_message(
        "run", llama, "--provider", "webgpu", "--provider-library", library
    )


@pytest.mark.parametrize(("options", "expected"), [({}, "0"), ({"use_tf32": 1}, "1")])
def test_cuda_disables_tf32_unless_requested(llama, evaluate_model, monkeypatch, options, expected):
    requested_providers, create_session = [], onnxruntime.InferenceSession

    def record_providers(graph, session_options, providers, **options):
        if providers == [("CPUExecutionProvider", {})]:  # validation, if it is not cached yet
            return create_session(graph, session_options, providers=providers, **options)
        requested_providers.extend(providers)
        raise RuntimeError("no GPU")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", record_providers)
    with pytest.raises(GpiqaError, match="no GPU"):
        evaluate_model(llama, provider="cuda", provider_options=options)
    expected_options = {"use_tf32": expected, "sdpa_kernel": "19"}
    assert requested_providers == [("CUDAExecutionProvider", expected_options)]
