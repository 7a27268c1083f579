"""Exports for a size or a KL, several of which share one calibration."""

import collections
import json
import logging
import re

import numpy as np
import onnx
import pytest
from gpiqa_export import allocation, calibration, calibration_text, pipeline, torch_ops
from gpiqa_export.quantizers import calibrated

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.directory import open_graph
from tests.support.environment import read_logprobs
from tests.support.model_factory import VOCABULARY
from tests.support.oracle import compute_logprobs

CALIBRATED = {"precision": "int4", "rounding": "calibrated"}


@pytest.fixture
def export_variants(tmp_path_factory, fast_exports):
    """Export calibrated variants, and return the directory, size and record of each."""

    def export(source, *records, texts=()):
        if (source / "model.onnx").exists():
            source = open_graph(source / "model.onnx")
        jobs = [(tmp_path_factory.mktemp("variant"), CALIBRATED | record) for record in records]
        try:
            pipeline.export_variants(source, jobs, texts)
        finally:
            logging.disable(logging.NOTSET)
        return [
            json.loads((directory / "gpiqa_export.json").read_bytes())
            | {
                "directory": directory,
                "size_bytes": sum(path.stat().st_size for path in directory.glob("model.onnx*")),
            }
            for directory, _ in jobs
        ]

    return export


def count_calls(monkeypatch, module, name):
    function, calls = getattr(module, name), []
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_variants_meet_their_targets_from_one_trace_and_calibration(
    model_factory, export_variants, monkeypatch
):
    traces = count_calls(monkeypatch, pipeline, "trace_model")
    calibrations = count_calls(monkeypatch, calibration, "compute_hessians")
    *sized, by_kl, fp32 = export_variants(
        model_factory.get_checkpoint("llama"),
        *({"target_size_bytes": size} for size in (118_000, 132_000, 10**9)),
        {"target_kl": 0.03},
        {"precision": "fp32", "rounding": "nearest"},
    )
    assert (len(traces), len(calibrations)) == (1, 1)
    for record in sized[:2]:
        assert 0.96 < record["size_bytes"] / record["target_size_bytes"] <= 1
    small_kl, medium_kl, large_kl = (record["held_out_kl"] for record in sized)
    assert small_kl > 1.5 * medium_kl and medium_kl > 5 * large_kl > 0
    assert all(name.startswith("8-bit") for name in sized[2]["allocation"])
    assert 0.02 < by_kl["held_out_kl"] <= 0.03
    assert fp32["drift_nats_per_token"] < 1e-4  # the other variants left its graph unchanged
    assert {path.name for path in sized[0]["directory"].iterdir()} == {
        path.name for path in fp32["directory"].iterdir()
    }


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "neox"])
def test_equalization_keeps_the_function(model_factory, export_variants, name):
    [record] = export_variants(model_factory.get_export(name), {"target_size_bytes": 10**9})
    assert record["held_out_kl"] < 0.003


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_smallest_size_is_reported_before_tracing_and_is_reachable(
    model_factory, export_variants, monkeypatch, name
):
    sources = model_factory.get_checkpoint(name), model_factory.get_export(name)
    traces = count_calls(monkeypatch, pipeline, "trace_model")
    messages = set()
    for source in sources:
        with pytest.raises(GpiqaError, match="smallest size") as error:
            export_variants(source, {"target_size_bytes": 1000})
        messages.add(str(error.value))
    assert not traces
    size_bytes = min(round(1e6 * float(re.findall(r"([\d.]+) MB", item)[-1])) for item in messages)
    [record] = export_variants(source, {"target_size_bytes": size_bytes})
    assert record["size_bytes"] <= size_bytes


def test_matrices_of_one_input_share_a_format(llama, export_variants):
    default, sized = export_variants(llama, {}, {"target_size_bytes": 125_000})
    for record, keys in ((default, ["K"]), (sized, ["K", "N"])):
        formats_by_group = collections.defaultdict(set)
        for node in onnx.load(record["directory"] / "model.onnx").graph.node:
            if node.op_type == "MatMulNBits":
                values = {attribute.name: attribute.i for attribute in node.attribute}
                group = node.input[0], *map(values.get, keys)
                formats_by_group[group].add((values["bits"], values["block_size"]))
        assert all(len(formats) == 1 for formats in formats_by_group.values())
        assert {bits for [(bits, _)] in formats_by_group.values()} == {4, 8}


def test_whitened_embedding_runs_on_both_engines(
    model_factory, export_variants, evaluate_model, monkeypatch
):
    monkeypatch.setattr(
        allocation.MatrixLayout, "list_formats", lambda _: [calibrated.BlockFormat(4)]
    )
    source = model_factory.get_export("llama")
    [record] = export_variants(source, {"target_size_bytes": 10**9})
    graph = onnx.load(record["directory"] / "model.onnx", load_external_data=False).graph
    assert [node.op_type for node in graph.node].count("MatMulNBits") == 2 * 7 + 1 + 2
    result = evaluate_model(record["directory"])
    assert result["engine"] == "packed", result["warnings"]
    expected = compute_logprobs(model_factory.get_checkpoint("llama"))
    assert np.abs(np.divide(read_logprobs(result), expected) - 1).mean() < 0.02
    assert record["held_out_kl"] < 0.12


def test_matrices_without_a_gradient_are_still_allocated(llama, export_variants, monkeypatch):
    monkeypatch.delitem(torch_ops.OPERATORS, "GroupQueryAttention")
    monkeypatch.setattr(calibrated, "improve_formats", lambda _costs, baseline: baseline)
    sized, uniform = export_variants(llama, {"target_size_bytes": 130_000}, {})
    assert sized["held_out_kl"] < 0.7 * uniform["held_out_kl"]


def test_calibration_is_cached_by_source_and_text(llama, export_variants, monkeypatch, tmp_path):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path))
    calls = count_calls(monkeypatch, calibration, "compute_hessians")
    record = {"exporter": "version", "checkpoint": "first"}
    [first] = export_variants(llama, record)
    [second] = export_variants(llama, record)
    assert (len(calls), second["held_out_kl"]) == (1, first["held_out_kl"])
    export_variants(llama, record | {"checkpoint": "second"})
    export_variants(llama, record, texts=["other text"])
    assert len(calls) == 3


def test_sequences_include_user_and_sampled_text_and_are_disjoint(
    llama_copy, monkeypatch, tmp_path
):
    (tmp_path / "prompts.txt").write_text("The first paragraph.\nAnd the second one.", "utf-8")
    monkeypatch.setattr(calibration_text, "_PROMPTS_PATH", tmp_path / "prompts.txt")
    model = open_graph(llama_copy / "model.onnx")
    texts = [f"zebra {index}" for index in range(2000)]
    sequences, held_out = calibration_text.build_sequences(model, VOCABULARY, texts, 2560)
    decoded, decoded_held_out = (
        [model.load_tokenizer().decode(row) for row in rows.tolist()]
        for rows in (sequences, held_out)
    )
    assert 18 <= len(decoded) + len(decoded_held_out) == len({*decoded, *decoded_held_out}) <= 20
    assert [sum("zebra" in text for text in rows) for rows in (decoded, decoded_held_out)] == [9, 1]
