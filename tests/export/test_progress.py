"""Progress of an export on standard error."""

import logging
import sys
from types import SimpleNamespace

import pytest
from gpiqa_export import progress


@pytest.fixture(autouse=True)
def _disable_progress_afterwards():
    yield
    progress.set_progress_enabled(False)


def test_stages_are_shown_only_if_info_is_logged(
    llama, export_model, capsys, caplog, monkeypatch, tmp_path
):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))  # with no calibration in it
    capsys.readouterr()
    with caplog.at_level(logging.WARNING, "gpiqa_ort"):
        export_model(llama, "int8")
    assert capsys.readouterr().err == ""
    with caplog.at_level(logging.INFO, "gpiqa_ort"):
        directory = export_model(llama, "int4")
    output = capsys.readouterr()
    assert [line.strip() for line in output.err.splitlines() if not line.endswith("left")] == [
        "loading the fp32 graph",
        "validating the fused fp32 graph",
        "calibrating, pass 1 of 1",
        "estimating sensitivities",
        "quantizing",
        "measuring KL on held-out text",
        "validating the int4 graph",
    ]
    assert output.out == ""
    assert b"show_progress" not in (directory / "gpiqa_export.json").read_bytes()


def test_lines_are_rate_limited_without_a_terminal(capsys, monkeypatch):
    clock = iter([0, 1, 20, 21, 22])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress.set_progress_enabled(True)
    assert list(progress.track_stage("quantizing", "abcd", 4)) == list("abcd")
    assert capsys.readouterr().err == "  quantizing\n  quantizing: 2/4, 00:20 left\n"


def test_terminal_shows_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress.set_progress_enabled(True)
    assert list(progress.track_stage("quantizing", "abcd", 4)) == list("abcd")
    output = capsys.readouterr().err
    assert output.startswith("  quantizing\n\r") and "0/4" in output and output.endswith("\r")
