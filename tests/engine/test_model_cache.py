"""A cache entry or a loaded engine holds the weights that the model's digest names."""

import os
import shutil
from pathlib import Path

import onnxruntime
import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.engine import loading, rewriting, validation
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.model.directory import open_graph

# The result of the subprocess that builds each kind of entry.
MOCK_RESULTS = {
    "packed": ({"fallback_reason": "mock"}, None, None),
    "batched": ({"fallback_reason": "mock"}, None, None),
    "probes": validation.ProbeResult(0),
}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def list_entries(directory):
    return [path for path in directory.glob("*") if path.is_dir()]


def load_model(model, **options):
    return loading.load_engine(model, RuntimeOptions(**options).resolve_defaults())


def build_entry(kind, model):
    if kind == "probes":
        validation.get_reference_scores(model, 1)
    else:
        load_model(model, engine="auto" if kind == "packed" else kind)


def replace_weights(directory):
    """Overwrite the external data in place, keeping its size and mtime. Return an undo function."""
    path = directory / "model.onnx.data"
    original, stat = path.read_bytes(), path.stat()

    def write_content(content):
        with path.open("r+b") as file:
            file.write(content)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    write_content(bytes(4096) + original[4096:])
    return lambda: write_content(original)


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize(
    ("kind", "module"), [("packed", rewriting), ("batched", rewriting), ("probes", validation)]
)
def test_weights_replaced_during_build_commit_no_entry(
    llama_copy, cache_directory, monkeypatch, kind, module, is_restored
):
    def call_with_other_weights(function_path, *arguments):
        restore_weights = replace_weights(llama_copy)
        if is_restored:
            restore_weights()
        return MOCK_RESULTS[kind]

    monkeypatch.setattr(module, "run_in_worker", call_with_other_weights)
    with pytest.raises(GpiqaError, match="changed"):
        build_entry(kind, open_graph(llama_copy / "model.onnx"))
    assert list_entries(cache_directory / kind) == []


@pytest.mark.parametrize("is_restored", [False, True])
def test_weights_replaced_during_plain_load_raise(llama_copy, monkeypatch, is_restored):
    open_session = loading.open_model_session

    def open_with_other_weights(*arguments):
        restore_weights = replace_weights(llama_copy)
        session = open_session(*arguments)
        if is_restored:
            restore_weights()
        return session

    monkeypatch.setattr(loading, "open_model_session", open_with_other_weights)
    with pytest.raises(GpiqaError, match="changed"):
        load_model(open_graph(llama_copy / "model.onnx"), engine="plain")


def test_weights_replaced_between_hashing_and_plain_load_raise(llama_copy):
    model = open_graph(llama_copy / "model.onnx")
    load_model(model, engine="plain")
    assert model.weights_digest
    replace_weights(llama_copy)
    with pytest.raises(GpiqaError, match="changed"):
        load_model(model, engine="plain")


@pytest.mark.parametrize(("kind", "module"), [("packed", rewriting), ("probes", validation)])
def test_cache_key_covers_source_and_library_versions(
    llama, tmp_path, cache_directory, monkeypatch, kind, module
):
    package = shutil.copytree(Path(gpiqa_ort.__file__).parent, tmp_path / "gpiqa_ort")
    monkeypatch.setattr(gpiqa_ort.__spec__, "submodule_search_locations", [str(package)])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(module, "run_in_worker", lambda *arguments: MOCK_RESULTS[kind])
    model = open_graph(llama / "model.onnx")

    def load_and_count_entries():
        build_entry(kind, model)
        return len(list_entries(cache_directory / kind))

    counts = [load_and_count_entries(), load_and_count_entries()]
    for name in ("model/session.py", "engine/plain.py", "graph/__init__.py"):
        (package / name).write_text("# edited\n", encoding="utf-8")
        counts.append(load_and_count_entries())
    for name in ("onnx-99.0.dist-info", "onnx_ir-99.0.dist-info"):
        (tmp_path / name).mkdir()
        counts.append(load_and_count_entries())
    monkeypatch.setattr(onnxruntime, "__version__", "1.99.0")
    assert [*counts, load_and_count_entries()] == [1, 1, 2, 3, 4, 5, 6, 7]
