"""An interrupted run resumes to the scores of an uninterrupted one."""

import errno
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.evaluation.run_writer import RunWriter
from tests.support.environment import TWO_CHOICES, edit_json, read_records, run_gpiqa

PROMPTED_OPTIONS = {"format": "prompted", "max_new_tokens": 40}
# Saves after every step, and prints a line when evaluation starts, so that kills interrupt it.
EVALUATE_SCRIPT = """
import json, sys
import gpiqa_ort
from gpiqa_ort.evaluation import checkpoint_writer, run_writer
assert checkpoint_writer.SAVE_INTERVAL_SECONDS
checkpoint_writer.SAVE_INTERVAL_SECONDS = 0
RunWriter = run_writer.RunWriter
run_writer.RunWriter = lambda *arguments: print(flush=True) or RunWriter(*arguments)
gpiqa_ort.evaluate(*sys.argv[1:4], **json.loads(sys.argv[4]))
"""


def read_files(run_directory):
    return {
        file.name: file.read_bytes()
        for file in Path(run_directory).iterdir()
        if file.name != ".lock"
    }


@pytest.mark.parametrize(
    "options", [{}, PROMPTED_OPTIONS | {"limit": 25}], ids=["completion", "prompted"]
)
def test_resume_after_random_kills_gives_identical_records(
    model_factory, synthetic_data, tmp_path, options
):
    model, rng, partial_run_count = model_factory.get_export("llama", "int4"), random.Random(1), 0

    def start_evaluation(output_directory):
        command = [
            sys.executable,
            "-c",
            EVALUATE_SCRIPT,
            model,
            synthetic_data,
            output_directory,
            json.dumps(options),
        ]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    start_evaluation(tmp_path / "baseline").communicate()
    eval_seconds = json.loads((tmp_path / "baseline/results.json").read_bytes())["timing"][
        "eval_seconds"
    ]
    for kill_index in range(10):
        process = start_evaluation(output_directory := tmp_path / str(kill_index))
        time.sleep(rng.uniform(0, 1.1 * eval_seconds))
        process.send_signal(signal.SIGINT if kill_index % 5 == 4 else signal.SIGKILL)
        process.communicate()
        partial_run_count += (output_directory / "items.jsonl").exists() and not (
            output_directory / "results.json"
        ).exists()
        timing = gpiqa_ort.evaluate(model, synthetic_data, output_directory, **options)["timing"]
        assert read_records(output_directory) == read_records(tmp_path / "baseline")
        assert timing["items"] >= len(read_records(output_directory))
        assert not list(output_directory.glob(".*.draft"))
        # A kill just after results.json is written leaves progress.json, which is then never read.
        assert set(read_files(output_directory)) - {"progress.json"} == {
            "items.jsonl",
            "results.json",
            "run.json",
        }
    assert partial_run_count


@pytest.mark.parametrize("options", [{}, PROMPTED_OPTIONS])
def test_resume_rescores_truncated_line_and_keeps_other_records(llama, evaluate_model, options):
    baseline = evaluate_model(llama, **options)
    run_directory, expected = Path(baseline["folder"]), read_records(baseline)
    lines = (run_directory / "items.jsonl").read_bytes().splitlines(keepends=True)
    (run_directory / "items.jsonl").write_bytes(b"".join(lines[:5]) + lines[5][:40])
    for read_run in (
        lambda: gpiqa_ort.compare([run_directory, run_directory]),
        lambda: gpiqa_ort.write_report(run_directory, run_directory / "a.html"),
    ):
        with pytest.raises(GpiqaError, match="corrupt"):
            read_run()
    (run_directory / "results.json").unlink()
    with pytest.raises(GpiqaError, match="partial run"):
        gpiqa_ort.compare([run_directory, run_directory])
    resumed = gpiqa_ort.evaluate(llama, TWO_CHOICES, run_directory, **options)
    assert read_records(resumed) == expected and resumed["accuracy"] == baseline["accuracy"]
    assert resumed["timing"]["items"] == 15


def test_resume_restores_partial_replies_and_metrics(llama, evaluate_model, tmp_path, monkeypatch):
    options = PROMPTED_OPTIONS | {"ignore_eos": True}
    baseline, original_save, saved_progress = evaluate_model(llama, **options), RunWriter.save, []

    def save_until_disk_full(self, records, progress):
        if len(saved_progress) >= 30:
            raise OSError(errno.ENOSPC, "No space left on device")
        saved_progress.append(progress)
        original_save(self, records, progress)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("gpiqa_ort.evaluation.checkpoint_writer.SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(RunWriter, "save", save_until_disk_full)
        gpiqa_ort.evaluate(llama, TWO_CHOICES, tmp_path / "interrupted", **options)
    assert saved_progress[-1].spent.decode_tokens > 200
    timing = gpiqa_ort.evaluate(llama, TWO_CHOICES, tmp_path / "interrupted", **options)["timing"]
    assert read_records(tmp_path / "interrupted") == read_records(baseline)
    assert (
        timing["decode_tokens"] <= baseline["timing"]["decode_tokens"]
    )  # no token is decoded twice
    assert timing["starts"] == 2 and timing["eval_seconds"] > saved_progress[-1].spent.eval_seconds


def test_failed_write_prints_one_line_and_can_resume(
    llama, synthetic_data, evaluate_model, tmp_path
):
    baseline = evaluate_model(llama, synthetic_data)
    arguments = ["run", llama, "--data", synthetic_data, "--out", tmp_path / "out"]
    file_size_limit = {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    }
    [line] = run_gpiqa(*arguments, status=1, **file_size_limit).stderr.splitlines()
    assert "run the same command again" in line
    assert "resuming" in run_gpiqa(*arguments).stderr
    assert read_records(tmp_path / "out") == read_records(baseline)


def flip_weight_bit(model):
    data_path = model / "model.onnx.data"
    original_stat, content = data_path.stat(), bytearray(data_path.read_bytes())
    content[-2] ^= 1
    data_path.write_bytes(content)
    os.utime(data_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("modify_model", "options", "differing_field"),
    [
        (flip_weight_bit, {}, "weights"),
        (
            lambda model: edit_json(model / "tokenizer.json", normalizer={"type": "Lowercase"}),
            {},
            "tokenizer",
        ),
        (lambda model: (model / "chat_template.jinja").write_bytes(b"hello"), {}, "template"),
        (lambda model: edit_json(model / "config.json", eos_token_id=5), {}, "stop_tokens"),
        (
            lambda model: edit_json(model / "config.json", max_position_embeddings=400),
            {},
            "context",
        ),
        (None, {"limit": 3}, "items"),
        (None, {"seed": 1}, "seed"),
        (None, {"engine": "plain"}, "engine"),
        (None, {"shard": "1/2"}, "shard"),
    ],
)
def test_changed_signature_raises_and_overwrites_nothing(
    llama_copy, evaluate_model, modify_model, options, differing_field
):
    base_options = {"format": "prompted", "max_new_tokens": 1}
    run_directory = evaluate_model(llama_copy, **base_options)["folder"]
    original_files = read_files(run_directory)
    gpiqa_ort.evaluate(llama_copy, TWO_CHOICES, run_directory, threads=1, **base_options)
    if modify_model:
        modify_model(llama_copy)
    with pytest.raises(GpiqaError, match=f"differing in {differing_field}"):
        gpiqa_ort.evaluate(llama_copy, TWO_CHOICES, run_directory, **base_options, **options)
    assert read_files(run_directory) == original_files


def test_locked_run_directory_is_rejected(llama, tmp_path):
    with FileLock(tmp_path / ".lock"):
        process = run_gpiqa("run", llama, "--data", TWO_CHOICES, "--out", tmp_path, status=1)
    assert "another process is writing" in process.stderr and not read_files(tmp_path)
