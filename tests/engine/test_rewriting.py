"""A large model's source graph is probed in a second process, with the same verdicts."""

import contextlib
import functools
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper

from gpiqa_ort import GpiqaError
from gpiqa_ort.engine import rewriting, validation
from gpiqa_ort.engine.loading import load_engine
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.model.directory import open_graph
from tests.support import graphs
from tests.support.subprocesses import run_in_process

# Rewrites in its own process, and then uses the deferred module.
REWRITE_SCRIPT = """
import pkgutil, sys, tempfile
from pathlib import Path
from gpiqa_ort.engine import loading, rewriting, runtime
from gpiqa_ort.model.directory import open_graph
rewriting.run_in_worker = lambda name, *arguments: pkgutil.resolve_name(name)(*arguments)
with tempfile.TemporaryDirectory() as directory:
    model, options = open_graph(Path(sys.argv[1], "model.onnx")), runtime.RuntimeOptions()
    loading.load_engine(model, options.resolve_defaults(), Path(directory, "packed"))
print("sympy" in sys.modules, sys.modules["onnx_ir"].SymbolicDim("n") * 2)
"""


@pytest.fixture(params=["packed", "batched"])
def engine_name(request):
    return request.param


@pytest.fixture
def load_as_large(monkeypatch, tmp_path):
    monkeypatch.setattr(rewriting, "_MIN_CONCURRENT_MODEL_BYTES", 0)
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))

    def load(directory, engine_name="packed", **options):
        engine = "auto" if engine_name == "packed" else engine_name
        options = {"engine": engine, "threads": 2, "memory": "100GB"} | options
        runtime = RuntimeOptions(**options).resolve_defaults()
        return load_engine(open_graph(directory / "model.onnx"), runtime)

    return load


@pytest.fixture
def concurrent_calls(monkeypatch):
    calls = []

    def start_in_process(*arguments):
        calls.append(arguments)
        return contextlib.nullcontext(functools.partial(run_in_process, *arguments))

    monkeypatch.setattr(rewriting, "start_worker", start_in_process)
    return calls


def test_concurrent_subprocess_validates_the_rewrite(llama, load_as_large):
    assert load_as_large(llama).engine.name == "packed"


@pytest.mark.parametrize(
    ("options", "expected_count"), [({}, 1), ({"threads": 1}, 0), ({"memory": "400MB"}, 0)]
)
def test_probe_is_concurrent_only_with_threads_and_memory(
    llama, load_as_large, concurrent_calls, options, expected_count
):
    assert load_as_large(llama, **options).engine.name == "packed"
    assert len(concurrent_calls) == expected_count


def test_sliding_window_repeats_the_probe_at_its_length(
    model_factory, load_as_large, concurrent_calls
):
    assert load_as_large(model_factory.get_optimum_export("gemma2")).engine.name == "packed"


@pytest.mark.parametrize("threads", [1, 2])
def test_incorrect_rewrite_is_rejected(
    llama, load_as_large, concurrent_calls, monkeypatch, tmp_path, engine_name, threads
):
    def run_with_error(function, *arguments):
        result = run_in_process(function, *arguments)
        result[1].logprobs[-1] += 0.01
        return result

    monkeypatch.setattr(rewriting, "run_in_worker", run_with_error)
    reason = load_as_large(llama, engine_name, threads=threads).fallback_reason
    assert "differs by 0.01 nats" in reason
    assert {path.suffix for path in tmp_path.glob(f"cache/{engine_name}/*/*")} == {".json"}


@pytest.mark.parametrize(("engine_name", "expected"), [("packed", "plain"), ("batched", "batched")])
def test_only_batched_engine_loads_without_a_reference(
    llama, load_as_large, concurrent_calls, monkeypatch, engine_name, expected
):
    def fail_to_load(*arguments):
        raise GpiqaError("no CPU kernel")

    monkeypatch.setattr(validation, "_load_reference_engine", fail_to_load)
    assert load_as_large(llama, engine_name).engine.name == expected


def test_non_finite_weight_raises(llama_copy, load_as_large, concurrent_calls, engine_name):
    with graphs.edit_model(llama_copy) as model:
        norm = next(node for node in model.graph.node if "Normalization" in node.op_type)
        [tensor] = (tensor for tensor in model.graph.initializer if tensor.name == norm.input[1])
        tensor.CopyFrom(numpy_helper.from_array(np.full(tensor.dims, np.nan, "f4"), tensor.name))
    with pytest.raises(GpiqaError, match="NaN or infinite, because tensor"):
        load_as_large(llama_copy, engine_name)


def test_rewrite_does_not_import_sympy(llama):
    arguments = [sys.executable, "-c", REWRITE_SCRIPT, llama]
    assert subprocess.check_output(arguments, text=True).split() == ["False", "2*n"]
