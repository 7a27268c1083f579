"""The `cache` command, and commands whose entries exceed the cache's size limit."""

import json
from unittest import mock

import pytest
from click.testing import CliRunner

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.cli.commands import app
from gpiqa_ort.engine.packed import loading as packed_loading
from gpiqa_ort.workflows import sweep
from tests.support.environment import TWO_CHOICES
from tests.support.subprocesses import run_in_process


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def invoke_cache(*flags):
    return CliRunner().invoke(app, ["cache", *flags], catch_exceptions=False).stdout


def test_command_shows_and_prunes_the_entries_of_a_run(llama_copy, evaluate_model, root):
    evaluate_model(llama_copy)
    result = json.loads(invoke_cache("--json"))
    assert result == gpiqa_ort.cache() | {"limit_bytes": mock.ANY}
    assert {(entry["kind"], entry["model"]) for entry in result["entries"]} == {
        ("packed", "llama"),
        ("graphs", None),
    }
    for kind, summary in result["kinds"].items():
        expected_bytes = sum(path.stat().st_size for path in root.glob(f"{kind}/*/*"))
        assert summary == {"entry_count": 1, "size_bytes": expected_bytes}
    assert result["entries"][0]["key"][:8] in invoke_cache()
    assert "removed: 0 entries" in invoke_cache("--prune")
    assert "removed: 1 entry" in invoke_cache("--max-size", str(result["size_bytes"] - 1))
    assert "cache: 0 entries" in invoke_cache("--clear")
    assert list(root.glob("*/*")) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_size": "big"}, "max-size must be"), ({"max_size": 1, "clear": True}, "conflict")],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(GpiqaError, match=message):
        gpiqa_ort.cache(**options)


def test_sweep_over_the_limit_rewrites_each_model_once(model_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("GPIQA_CACHE_LIMIT", "1kB")
    monkeypatch.setattr(sweep, "run_in_subprocess", run_in_process)
    monkeypatch.setattr(sweep, "write_report", lambda *arguments, **options: {})
    rewrite = mock.Mock(wraps=packed_loading._rewrite_and_validate)
    monkeypatch.setattr(packed_loading, "_rewrite_and_validate", rewrite)
    models = [model_factory.get_export("llama", precision) for precision in ("fp32", "int4")]
    result = gpiqa_ort.sweep(models, TWO_CHOICES, tmp_path / "sweep", bench=False)
    assert len(result["runs"]) == rewrite.call_count == 2
    assert gpiqa_ort.cache()["kinds"]["packed"]["entry_count"] == 1
