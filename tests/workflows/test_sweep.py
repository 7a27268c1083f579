"""A repeated sweep presents nothing stale, and keeps finished work and the user's files."""

import functools
import json
import shutil
from pathlib import Path

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.common.subprocesses import run_in_subprocess
from gpiqa_ort.model.directory import EXPORT_RECORD
from tests.support.directories import list_names
from tests.support.environment import ROOT, edit_json, make_item, read_records
from tests.support.fast_exports import speed_up_exports
from tests.support.subprocesses import run_in_process

FORMAT_V1 = ROOT / "tests/data/format_v1"
ENGLISH = [make_item("To cool tea, add", "ice", "fire", language="eng_latn")]
FRENCH = [make_item("Pour refroidir", "glace", "feu", language="fra_latn")]
run_sweep = functools.partial(gpiqa_ort.sweep, prompt_lengths=4, new_tokens=2, repeats=1, warmup=0)


@pytest.fixture(autouse=True)
def _run_children_in_process(model_factory, monkeypatch):
    """Interpreter start-up would dominate. test_report.py runs a sweep with real children."""
    for module in ("workflows.sweep", "workflows.bench", "inputs.exports"):
        monkeypatch.setattr(f"gpiqa_ort.{module}.run_in_subprocess", run_in_process)
    with speed_up_exports(model_factory.root):
        yield


def read_languages(path):
    return [entry["language"] for entry in json.loads(path.read_bytes())["languages"]]


def read_steps(out):
    paths = [*out.glob("runs/*/results.json"), *out.glob("bench/*")]
    return {path: path.read_bytes() for path in paths}


def test_other_data_replaces_every_result_and_the_first_is_restored(llama, tmp_path, monkeypatch):
    run_sweep(llama, ENGLISH, tmp_path)
    english_steps = read_steps(tmp_path)
    with monkeypatch.context() as patch:  # a real child reports the signature mismatch
        patch.setattr("gpiqa_ort.workflows.sweep.run_in_subprocess", run_in_subprocess)
        [run] = run_sweep(llama, FRENCH, tmp_path)["runs"]
    assert [record["language"] for record in read_records(run)] == ["fra_latn"]
    assert read_languages(tmp_path / f"bench/{llama.name}.json") == ["fra_latn"]
    for path in (tmp_path / "report.html", *tmp_path.glob("tables/*")):
        assert b"eng_latn" not in path.read_bytes()
    run_sweep(llama, ENGLISH, tmp_path)
    assert read_steps(tmp_path) == english_steps  # timings included, so nothing ran again


def test_latencies_follow_the_data_after_the_runs_were_removed(llama, tmp_path):
    run_sweep(llama, ENGLISH, tmp_path)
    shutil.rmtree(tmp_path / "runs")
    run_sweep(llama, FRENCH, tmp_path)
    assert read_languages(tmp_path / f"bench/{llama.name}.json") == ["fra_latn"]


@pytest.mark.parametrize("has_records", [True, False], ids=["records", "format_v1"])
def test_fewer_models_leave_no_comparison_or_run_of_the_others(
    model_factory, llama, tmp_path, has_records
):
    models = [llama, model_factory.get_export("llama", "int4")]
    first = run_sweep(models, ENGLISH, tmp_path)
    int4_results = Path(first["runs"][1], "results.json").read_bytes()
    for path in () if has_records else list(tmp_path.rglob(".gpiqa-*")):
        path.unlink()
    shutil.copytree(FORMAT_V1 / "fp32", tmp_path / "runs/mine")
    run_sweep(llama, ENGLISH, tmp_path)
    assert not (tmp_path / "comparison.json").exists()
    assert not list(tmp_path.glob("tables/change*"))
    assert list_names(tmp_path / "runs") == [llama.name, "mine"]
    assert list_names(tmp_path / "bench") == [f"{llama.name}.json"]
    assert run_sweep(models, ENGLISH, tmp_path)["comparison"] == first["comparison"]
    assert Path(first["runs"][1], "results.json").read_bytes() == int4_results


def test_failed_sweep_leaves_no_report_of_the_previous_data(llama, tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    run_sweep(llama, ENGLISH, tmp_path)
    monkeypatch.setattr("gpiqa_ort.workflows.sweep.bench", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(llama, FRENCH, tmp_path)
    assert not [
        *tmp_path.glob("report.html"),
        *tmp_path.glob("tables/*"),
        *tmp_path.glob("bench/*"),
    ]


@pytest.mark.parametrize(
    "name",
    [
        "comparison.json",
        "report.html",
        "tables/summary.md",
        "tables/accuracy-by-resource-level.csv",
        "bench/llama-0-int8.json",
        "runs/llama-0-int8/notes.txt",
        "models/llama-0-int8/notes.txt",
    ],
)
def test_user_file_is_refused_before_any_export(model_factory, tmp_path, monkeypatch, name):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b'{"baseline": "mine"}')
    monkeypatch.setattr(
        "gpiqa_ort.workflows.sweep_exports.run_exporter",
        lambda *_: pytest.fail("an export started"),
    )
    with pytest.raises(GpiqaError, match="exists and is not"):
        run_sweep(model_factory.get_checkpoint("llama"), ENGLISH, tmp_path)
    assert path.read_bytes() == b'{"baseline": "mine"}'


def test_outdated_export_is_replaced_and_user_changes_are_kept(model_factory, tmp_path):
    def sweep_logprobs():
        [run] = run_sweep(checkpoint, ENGLISH, out, precisions=["fp32"])["runs"]
        return read_records(run)[0]["logprobs"]

    checkpoint, out = (
        shutil.copytree(model_factory.get_checkpoint("llama"), tmp_path / "tuned"),
        tmp_path / "out",
    )
    first_logprobs = sweep_logprobs()
    shutil.copy(model_factory.get_checkpoint("llama", seed=1) / "model.safetensors", checkpoint)
    second_logprobs = sweep_logprobs()
    assert second_logprobs != first_logprobs and not (out / "previous/models").exists()
    edit_json(out / "models/tuned-fp32/config.json", note="mine")
    assert sweep_logprobs() == second_logprobs
    assert b"mine" in (out / "previous/models/tuned-fp32/config.json").read_bytes()
    assert b"mine" not in (out / "models/tuned-fp32/config.json").read_bytes()
    assert list_names(out / "models") == ["tuned-fp32"]


def test_checkpoints_with_the_same_name_get_separate_exports(model_factory, tmp_path):
    checkpoints = [
        shutil.copytree(
            model_factory.get_checkpoint("llama", seed=seed), tmp_path / f"{seed}/final"
        )
        for seed in (0, 1)
    ]
    runs = run_sweep(checkpoints, ENGLISH, tmp_path / "out", precisions=["fp32"])["runs"]
    assert read_records(runs[0])[0]["logprobs"] != read_records(runs[1])[0]["logprobs"]


def test_data_and_tokenizer_options_reach_the_run(llama, llama_copy, evaluate_model, tmp_path):
    (llama_copy / "tokenizer.json").unlink()
    rows = [{"text": "To cool tea, add", "solution0": "ice", "solution1": "fire", "label": 1}]
    options = {"columns": {"prompt": "text"}, "label_base": 1, "tokenizer": llama}
    [swept] = run_sweep(llama_copy, rows, tmp_path / "out", add_bos=True, **options)["runs"]
    assert read_records(swept) == read_records(
        evaluate_model(llama_copy, rows, add_bos=True, **options)
    )
    gpiqa_ort.bundle(llama_copy, rows, tmp_path / "a.zip", **options)
    assert read_records(evaluate_model(tmp_path / "a.zip", None, add_bos=True)) == read_records(
        swept
    )
    assert read_records(swept)[0]["label"] == 0


def read_signed_settings(run):
    return json.loads(Path(run, "run.json").read_bytes())["setup"]["signed"]


def test_scoring_and_runtime_options_reach_the_run_and_supersede_it(llama, tmp_path):
    options = {"format": "prompted", "max_new_tokens": 2}
    for changes in ({"kernels": "portable"}, {"seed": 7, "top_k": 3}, {"engine": "plain"}):
        [run] = run_sweep(llama, ENGLISH, tmp_path, **options, **changes)["runs"]
        assert (options | changes).items() <= read_signed_settings(run).items()


def test_provider_options_reach_the_run_and_the_bench_and_its_key(llama, tmp_path, monkeypatch):
    def record_provider_options(*arguments, **options):
        benched_options.append(options["provider_options"])
        return gpiqa_ort.bench(*arguments, **options)

    benched_options = []
    monkeypatch.setattr("gpiqa_ort.workflows.sweep.bench", record_provider_options)
    for provider_options in (None, {"use_arena": "0"}, {"use_arena": "0"}, None):
        [run] = run_sweep(llama, ENGLISH, tmp_path, provider_options=provider_options)["runs"]
        assert read_signed_settings(run)["provider_options"] == provider_options
    assert benched_options == [None, {"use_arena": "0"}]


@pytest.mark.parametrize("options", [{"bundled": "tiny-int4"}, {"precision": "int4"}])
def test_model_options_select_from_a_bundle(tmp_path, options):
    [run] = run_sweep(FORMAT_V1 / "bundle.zip", ENGLISH, tmp_path, **options)["runs"]
    assert read_signed_settings(run)["precision"] == "int4"


def test_onnx_file_selects_the_graph(llama_copy, tmp_path):
    (llama_copy / "model.onnx").rename(llama_copy / "model_copy.onnx")
    (llama_copy / "model.onnx").write_bytes(b"not a graph")
    (llama_copy / EXPORT_RECORD).unlink()
    [run] = run_sweep(llama_copy, ENGLISH, tmp_path / "out", onnx_file="copy")["runs"]
    assert len(read_records(run)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8", "precisions": ["fp32"]}, "--precision and --precisions conflict"),
        ({"bundled": "tiny"}, "--bundled selects a model of a bundle"),
        ({"onnx_file": "q4"}, "has no ONNX files"),
        ({"seed": 1}, "--seed is for the prompted format"),
        ({"engine": "fast"}, "engine must be one of"),
        ({"margin": -1}, "margin must be at least 0"),
        ({"bench": False, "max_peak_memory": "1GB"}, "need the bench"),
        ({"bench": False, "min_decode_rate": 10}, "need the bench"),
        ({"max_size": "large"}, "max-size"),
        ({"max_kl": -1}, "max-kl"),
        ({"repeats": 0}, "repeats"),
        ({"prompt_lengths": [0]}, "prompt length"),
        ({"bench_threads": 0}, "bench-threads"),
        ({"bench_limit": 0}, "bench-limit"),
        ({"reference": "missing"}, "run.json"),
    ],
)
def test_invalid_option_raises_before_any_export(model_factory, tmp_path, options, message):
    with pytest.raises(GpiqaError, match=message):
        run_sweep(model_factory.get_checkpoint("llama"), ENGLISH, tmp_path, **options)
    assert list_names(tmp_path) == []


def test_bench_options_reach_the_bench_and_skipping_it_keeps_its_file(llama, tmp_path):
    def sweep_columns(**options):
        return run_sweep(llama, items, tmp_path, **options)["summary"]["columns"]

    items = [*ENGLISH, make_item("To warm tea, add", "fire", "ice", language="eng_latn")]
    bench_path = tmp_path / f"bench/{llama.name}.json"
    plan = {"new_tokens": 2, "repeats": 3, "warmup": 0}
    options = {"bench_threads": [1, 2], "prompt_lengths": 4, "bench_limit": 1, **plan}
    assert "decode tok/s" in sweep_columns(**options)
    bench = json.loads(content := bench_path.read_bytes())
    settings = [(row["threads"], row["prompt_tokens"]) for row in bench["measurements"]]
    assert bench["plan"] == plan and settings == [(1, 4), (2, 4)]
    assert len(bench["languages"][0]["item_ms"]["samples"]) == 1
    assert "decode tok/s" not in sweep_columns(bench=False) and not bench_path.exists()
    sweep_columns(**options)
    assert bench_path.read_bytes() == content
    for changed_option in ({"repeats": 1}, {"prompt_lengths": 5}, {"bench_threads": 1}):
        sweep_columns(**options | changed_option)
        assert bench_path.read_bytes() != content


def test_reference_that_the_sweep_would_archive_is_refused(llama, tmp_path):
    reference = shutil.copytree(FORMAT_V1 / "fp32", tmp_path / "runs/other")
    with pytest.raises(GpiqaError, match="not a run of this sweep"):
        run_sweep(llama, ENGLISH, tmp_path, reference=reference)


def test_decision_options_reach_the_comparison_and_the_report(model_factory, llama, tmp_path):
    def sweep_models(**options):
        result = run_sweep(models, ENGLISH, tmp_path, **options)
        assert result["recommendation"] == result["comparison"]["recommendation"]
        return result

    models = [llama, model_factory.get_export("llama", "int8")]
    loose_limits = {"max_kl": 100, "max_drift": 100, "max_margin_drift": "10000%", "margin": 100}
    result = sweep_models(**loose_limits)
    baseline, candidate = result["runs"]
    assert result["recommendation"]["run"] == candidate
    for requirement in ({"max_size": 1}, {"max_peak_memory": "1MB"}, {"min_decode_rate": 1e9}):
        assert sweep_models(**loose_limits, **requirement)["recommendation"]["run"] is None
    assert sweep_models(reference=baseline)["comparison"]["reference"]["run"] == baseline
    assert f"measured from {llama.name}" in (tmp_path / "report.html").read_text("utf-8")
