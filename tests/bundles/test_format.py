"""Bundle round trips, and compatibility with format version 1."""

import json
import tracemalloc
import zipfile

import numpy as np

import gpiqa_ort
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.bundles.archive import open_bundle
from tests.support.environment import ROOT, TWO_CHOICES, make_item, read_logprobs, read_records

FORMAT_V1 = ROOT / "tests/data/format_v1"


def test_format_v1_bundle_opens_and_reproduces_its_run(evaluate_model):
    path = FORMAT_V1 / "bundle.zip"
    manifest = json.loads(zipfile.Path(path, "gpiqa-bundle.json").read_bytes())
    bundle = open_bundle(path)
    assert {f"models/{model.name}/{name}" for model in bundle.models for name in model.files} == {
        name for name in manifest["files"] if name.startswith("models/")
    }
    assert manifest["coverage"].items() <= vars(bundle.items.coverage).items()
    stored_items = zipfile.Path(path, "items.jsonl").read_bytes().splitlines()
    for precision, tolerance in (("fp32", 1e-3), ("int4", 0.5)):  # int4 depends on the CPU
        result = evaluate_model(path, None, bundled=f"tiny-{precision}")
        for line, record in zip(stored_items, read_records(result), strict=True):
            assert json.loads(line).items() <= record.items()
        expected = np.concatenate(read_logprobs(FORMAT_V1 / precision))
        np.testing.assert_allclose(np.concatenate(read_logprobs(result)), expected, atol=tolerance)


def test_items_larger_than_file_size_limit_as_json_round_trip(
    llama, evaluate_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("gpiqa_ort.benchmark.tables.MAX_FILE_BYTES", TWO_CHOICES.stat().st_size)
    gpiqa_ort.bundle(llama, TWO_CHOICES, path := tmp_path / "a.zip")
    assert len(zipfile.Path(path, "items.jsonl").read_bytes()) > TWO_CHOICES.stat().st_size
    assert read_records(evaluate_model(path, None)) == read_records(evaluate_model(llama))


def test_writing_items_streams_without_copying(llama, tmp_path):
    rows = [make_item(f"{index} " + "word " * 4000, "a", "b") for index in range(1000)]
    items = load_items(rows, Selection())
    gpiqa_ort.bundle(llama, TWO_CHOICES, tmp_path / "imports.zip")
    tracemalloc.start()
    try:
        size_bytes = gpiqa_ort.bundle(llama, items, tmp_path / "a.zip")["size_bytes"]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size_bytes > 20e6 and peak_bytes < size_bytes / 4
    assert open_bundle(tmp_path / "a.zip").items == items


def test_graph_in_subdirectory_of_tokenizer_runs_from_bundle(
    llama, llama_copy, evaluate_model, tmp_path
):
    (nested := llama_copy / "cpu/fp32").mkdir(parents=True)
    for path in list(llama_copy.glob("model.onnx*")):
        path.rename(nested / path.name)
    gpiqa_ort.bundle(llama_copy, TWO_CHOICES, tmp_path / "a.zip")
    assert read_records(evaluate_model(tmp_path / "a.zip", None)) == read_records(
        evaluate_model(llama)
    )
