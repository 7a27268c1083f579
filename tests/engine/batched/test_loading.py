"""Selection of the batched engine, its fallbacks, and runs from the public interface."""

import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.graph.batching import attention
from gpiqa_ort.graph.batching.pipeline import write_batched_graphs
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.session import ORT_VERSION
from tests.support import graphs
from tests.support.environment import TWO_CHOICES, read_logprobs, read_records
from tests.support.oracle import assert_same_scores, compute_logprobs

# Uses 4 slots, saves after every step, and kills itself at the tenth save.
KILL_SCRIPT = """
import itertools, json, os, signal, sys
import gpiqa_ort
from gpiqa_ort.engine.batched import limits, loading
from gpiqa_ort.evaluation import checkpoint_writer, run_writer
loading.HOST_LIMITS = limits.BatchLimits(1024, 1 << 21, 128, 4)
checkpoint_writer.SAVE_INTERVAL_SECONDS = 0
save, save_indices = run_writer.RunWriter.save, itertools.count(1)
def save_or_kill(*arguments):
    save(*arguments)
    if next(save_indices) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
run_writer.RunWriter.save = save_or_kill
gpiqa_ort.evaluate(*sys.argv[1:4], **json.loads(sys.argv[4]))
"""


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_killed_run_resumes_to_the_replies_of_plain_engine(
    llama, evaluate_model, tmp_path, temperature
):
    options = {"format": "prompted", "max_new_tokens": 6, "temperature": temperature}
    expected = read_records(evaluate_model(llama, engine="plain", **options))
    evaluate_model(llama, engine="batched", limit=1)  # fills the cache in this process
    options["engine"], run_directory = "batched", tmp_path / "killed"
    arguments = [llama, TWO_CHOICES, run_directory, json.dumps(options)]
    assert subprocess.run([sys.executable, "-c", KILL_SCRIPT, *arguments]).returncode == -9
    assert 0 < len(read_records(run_directory)) < len(expected)
    assert json.loads((run_directory / "progress.json").read_bytes())["replies"]
    result = gpiqa_ort.evaluate(llama, TWO_CHOICES, run_directory, **options)
    assert result["engine"] == "batched" and read_records(result) == expected


def test_merged_shards_match_reference(model_factory, llama, evaluate_model, tmp_path):
    shards = [evaluate_model(llama, engine="batched", shard=f"{index}/2") for index in (1, 2)]
    gpiqa_ort.merge([shard["folder"] for shard in shards], tmp_path / "merged")
    expected = compute_logprobs(model_factory.get_checkpoint("llama"))
    assert_same_scores(read_logprobs(tmp_path / "merged"), expected)


@pytest.mark.parametrize(
    ("get_model", "reason"),
    [
        (lambda factory: factory.get_optimum_export("llama", cache=False), "no KV cache"),
        (lambda factory: factory.get_export("bloom"), "ALiBi"),
        (lambda factory: factory.get_genai_export("lfm2"), "recurrent or convolutional"),
    ],
)
def test_unsupported_graph_runs_on_plain_engine_with_a_reason(
    model_factory, evaluate_model, get_model, reason
):
    if reason.startswith("recurrent") and ORT_VERSION < (1, 32):
        pytest.skip("the builder emits operators that this ONNX Runtime version cannot load")
    result = evaluate_model(get_model(model_factory), engine="batched", limit=1)
    assert result["engine"] == "plain"
    assert "plain engine" in result["warnings"][0] and reason in result["warnings"][0]


def test_embedding_with_float16_scales_is_supported(model_factory, tmp_path):
    """Evaluating the rotary table needs the hidden size, which the scales give."""
    directory = model_factory.get_export("llama", "int4", "calibrated")
    nodes = onnx.load(directory / "model.onnx", load_external_data=False).graph.node
    [lookup] = (node for node in nodes if node.op_type == "GatherBlockQuantized")
    assert [node.op_type for node in nodes if lookup.input[2] in node.output] == ["Cast"]
    metadata = write_batched_graphs(open_graph(directory / "model.onnx"), tmp_path, [])
    assert metadata.get("fallback_reason") is None


def test_incorrect_rewrite_fails_validation(llama_copy, evaluate_model, monkeypatch):
    with graphs.edit_model(llama_copy) as model:
        model.doc_string = "a new cache key"
    replace_lengths = attention._replace_lengths

    def replace_and_drop_rotary(node, length_inputs):
        replace_lengths(node, length_inputs)
        del node.attributes["do_rotary"]

    monkeypatch.setattr(attention, "_replace_lengths", replace_and_drop_rotary)
    result = evaluate_model(llama_copy, engine="batched", limit=1)
    assert result["engine"] == "plain" and "a log-prob differs" in result["warnings"][0]


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_rewritten_graphs_copy_no_weights(model_factory, tmp_path, precision):
    model = open_graph(model_factory.get_export("llama", precision) / "model.onnx")
    write_batched_graphs(model, tmp_path, ["float32"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["body.onnx", "head.onnx"]
    for path in tmp_path.iterdir():
        tensors = onnx.load(path, load_external_data=False).graph.initializer
        assert any(tensor.external_data for tensor in tensors)
        assert max(len(tensor.raw_data) for tensor in tensors) <= 1024


def test_symlinked_and_embedded_weights_load(llama, llama_copy, tmp_path, evaluate_model):
    expected = read_logprobs(evaluate_model(llama, engine="batched", limit=2))
    data_path = llama_copy / "model.onnx.data"
    data_path.symlink_to(data_path.rename(tmp_path / "blob"))
    assert read_logprobs(evaluate_model(llama_copy, engine="batched", limit=2)) == expected
    onnx.save(onnx.load(llama / "model.onnx"), Path(llama_copy, "model.onnx"))
    assert read_logprobs(evaluate_model(llama_copy, engine="batched", limit=2)) == expected


def test_target_needs_packed_engine(llama, evaluate_model):
    with pytest.raises(GpiqaError, match="needs the packed engine"):
        evaluate_model(llama, engine="batched", target="x86")
