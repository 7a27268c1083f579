"""`gpiqa run`: its output, its files and its error messages."""

import json

import pytest

from tests.support.environment import (
    FOUR_CHOICES,
    TWO_CHOICES,
    get_error_message,
    make_item,
    read_records,
    run_gpiqa,
)


def test_run_prints_metrics_and_writes_the_run_directory(llama, tmp_path):
    process = run_gpiqa("run", llama, "--data", TWO_CHOICES, "--out", tmp_path)
    results = json.loads((tmp_path / "results.json").read_bytes())
    for text in (
        f"accuracy: {results['accuracy']:.1f}% acc_bytes (95% interval",
        "chance 50.0; majority label",
        *("custom items", "gap:", "noise alone", "East Asia", "resource level", "jpn_jpan"),
        *("engine: packed", "items/s", "tokens/s", "peak memory", results["signature"]),
    ):
        assert text in process.stdout
    assert process.stderr == ""
    assert (results["counts"]["items"], results["counts"]["ties"]) == (20, 1)
    assert (
        min(
            results["timing"][name]
            for name in ("load_seconds", "eval_seconds", "tokens_per_second")
        )
        > 0
    )
    assert json.loads((tmp_path / "run.json").read_bytes())["signature"] == results["signature"]

    records = read_records(tmp_path)
    assert [record["index"] for record in records] == list(range(20))
    assert records[0].keys() >= {
        "source",
        "language",
        "id",
        "prompt",
        "solutions",
        "label",
        "logprobs",
    }
    assert (records[8]["prediction"], records[8]["correct"]) == (0, False)  # the tie
    outcomes_by_language = {}
    for record in records:
        outcomes_by_language.setdefault(record["language"], []).append(record["correct"])
    language_accuracies = [
        100 * sum(outcomes) / len(outcomes) for outcomes in outcomes_by_language.values()
    ]
    assert results["accuracy"] == pytest.approx(sum(language_accuracies) / len(language_accuracies))


def test_json_output_equals_the_python_result(llama, evaluate_model, tmp_path):
    process = run_gpiqa(
        "run", llama, "--data", FOUR_CHOICES, "--metric", "acc", "--json", cwd=tmp_path
    )
    results = [json.loads(process.stdout), evaluate_model(llama, FOUR_CHOICES, metric="acc")]
    for result in results:
        del result["timing"], result["folder"]
    assert results[0] == results[1]
    assert results[0]["accuracy"] == results[0]["metrics"]["acc"] and results[0]["chance"] == 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere.tsv"], "nowhere.tsv does not exist"),
        (["--format", "cloze"], "format must be one of completion, prompted"),
        (["--limit", "0"], "limit must be at least 1"),
        (["--threads", "0"], "threads must be from 1"),
        (["--memory", "lots"], "memory must be a size such as 1.5GB"),
        (["--shard", "0/2"], "K from 1 to N"),
        (["--kernels", "mmx"], "can't run the 'mmx' kernels"),
        (["--precision", "int4"], "no model fits"),
        (["--provider", "cuda"], "'cuda' is not installed or found no device; available: "),
    ],
)
def test_invalid_option_prints_one_line_and_writes_no_output(llama, tmp_path, arguments, message):
    assert message in get_error_message(
        "run", llama, "--data", TWO_CHOICES, *arguments, cwd=tmp_path
    )
    assert not list(tmp_path.iterdir())


def test_exit_handlers_remove_the_temporary_cache(llama, tmp_path):
    (tmp_path / "tmp").mkdir()
    environment = {"GPIQA_CACHE": TWO_CHOICES / "unwritable", "TMPDIR": tmp_path / "tmp"}
    process = run_gpiqa("run", llama, "--data", TWO_CHOICES, cwd=tmp_path, env=environment)
    assert "engine: packed" in process.stdout and not list((tmp_path / "tmp").iterdir())


def test_unknown_flag_prints_one_line():
    [line] = run_gpiqa("run", "model", "--limt", "3", status=2).stderr.splitlines()
    assert "--limt" in line and "--limit" in line


def test_user_text_is_escaped_in_an_ascii_locale(llama, tmp_path):
    language = "[red]\x1b[2j日本"
    (path := tmp_path / "a.jsonl").write_text(
        json.dumps(make_item("é\u2028", "ü", "ß", language=language)), "utf-8"
    )
    ascii_environment = {
        "LC_ALL": "C",
        "PYTHONUTF8": 0,
        "PYTHONCOERCECLOCALE": 0,
        "PYTHONWARNDEFAULTENCODING": 1,
    }
    process = run_gpiqa(
        "run", llama, "--data", path, "--out", tmp_path / "run", env=ascii_environment
    )
    assert r"[red]\x1b[2j\u65e5\u672c" in process.stdout and "gpiqa_ort" not in process.stderr
    [line] = (tmp_path / "run/items.jsonl").read_text("utf-8").splitlines()
    assert json.loads(line)["prompt"] == "é\u2028"
    run_gpiqa("report", tmp_path / "run", "--out", tmp_path / "page.html", env=ascii_environment)
    assert "日本" in (tmp_path / "page.html").read_text("utf-8")
