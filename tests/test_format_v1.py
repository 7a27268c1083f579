"""The runs and the bench file that release 0.1.0 wrote load with every stored value."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import gpiqa_ort
from gpiqa_ort.evaluation.bench_file import read_bench_file
from gpiqa_ort.evaluation.run_reader import read_run
from gpiqa_ort.report import terminal
from gpiqa_ort.report.results_json import build_results_json
from tests.support.environment import ROOT, read_records, run_gpiqa


@pytest.fixture(autouse=True)
def _change_to_copied_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format_v1", tmp_path / "format_v1"))


def load_json(path):
    return json.loads(Path(path).read_bytes())


def assert_contains(actual, expected, path="$"):
    """Assert that `actual` has every value of `expected`. Only objects may have more keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-12), path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("name", ["fp32", "int4", "prompted", "shard1", "shard2"])
def test_run_reproduces_its_stored_files(name):
    run = read_run(name, allow_shard=True)
    assert_contains(build_results_json(run), load_json(f"{name}/results.json"))
    assert_contains(msgspec.to_builtins(run.manifest), load_json(f"{name}/run.json"))
    assert json.loads(msgspec.json.encode(run.records)) == read_records(name)


def test_shards_merge_into_the_unsharded_run():
    merged = gpiqa_ort.merge(["shard2", "shard1"], "merged")
    assert Path("merged/items.jsonl").read_bytes() == Path("fp32/items.jsonl").read_bytes()
    expected = load_json("fp32/results.json")
    del expected["timing"]
    assert_contains(merged, expected)
    assert gpiqa_ort.compare(["fp32", "merged"])["comparisons"][0]["verdict"] == "equivalent"


def test_compare_reproduces_the_stored_comparison():
    output = run_gpiqa("compare", "fp32", "int4", "--json").stdout
    assert_contains(json.loads(output), load_json("compare.json"))


def test_comparison_says_that_the_runs_have_no_kl():
    result = gpiqa_ort.compare(["fp32", "int4"])
    assert result["comparisons"][0]["kl"] is result["comparisons"][0]["top1_agreement"] is None
    assert "\nno KL: " in terminal.render_view(terminal.build_comparison_view(result))


def test_bench_file_keeps_every_value():
    assert_contains(
        msgspec.to_builtins(read_bench_file(Path("bench.json"))), load_json("bench.json")
    )


def test_report_covers_the_runs_and_the_bench_file():
    report = gpiqa_ort.write_report(["fp32", "int4", "prompted", "bench.json"], "page.html")
    summary = report["summary"]
    columns = dict(zip(summary["columns"], zip(*summary["rows"], strict=True), strict=True))
    assert columns["accuracy"] == ("50.0", "58.3", "0.0")
    assert columns["verdict"] == ("baseline", "worse", "not compared")
    decode_rate = load_json("bench.json")["measurements"][0]["decode_tokens_per_second"]
    page = Path("page.html").read_text("utf-8")
    assert f">{decode_rate:.1f}</td>" in page and read_records("fp32")[0]["prompt"] in page


@pytest.mark.parametrize(
    ("name", "task_kind", "metric", "filter_name"),
    [
        ("fp32", "cloze", "acc_bytes", "none"),
        ("prompted", "generation", "exact_match", "strict_match"),
    ],
)
def test_convert_reproduces_the_stored_accuracies(name, task_kind, metric, filter_name):
    converted = gpiqa_ort.convert(name)
    assert {
        task: 100 * row[f"{metric},{filter_name}"] for task, row in converted["results"].items()
    } == {
        f"gpiqa_sample_{task_kind}_{code}": row["accuracy"]
        for code, row in load_json(f"{name}/results.json")["languages"].items()
    }
