"""The exit status of `compare` and `sweep` for each verdict."""

import pytest
from click.testing import CliRunner

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.cli.commands import app
from tests.support.synthetic_runs import make_sketched_records, write_run

FLAGS = ([], ["--fail-if-worse"], ["--fail-unless-equivalent"])


def mock_sweep(monkeypatch, comparison):
    monkeypatch.setattr(gpiqa_ort, "sweep", lambda *_, **__: {"comparison": comparison})


@pytest.mark.parametrize(
    ("kl", "shift", "verdict", "expected_statuses"),
    [
        (0.005, 0, "equivalent", [0, 0, 0]),
        (0.15, 1.5, "better", [0, 0, 0]),
        (0.05, 0, "cannot tell", [0, 0, 3]),
        (0.15, -1.5, "worse", [0, 3, 3]),
    ],
)
def test_exit_status_follows_the_verdict(
    tmp_path, monkeypatch, kl, shift, verdict, expected_statuses
):
    runs = [
        write_run(tmp_path / name, records)["folder"]
        for name, records in (
            ("a", make_sketched_records()),
            ("b", make_sketched_records(kl, shift)),
        )
    ]
    comparison = gpiqa_ort.compare(runs)
    assert comparison["comparisons"][0]["verdict"] == verdict
    mock_sweep(monkeypatch, comparison)
    for command in (["compare", *runs], ["sweep", "model", "--json"]):
        statuses = [CliRunner().invoke(app, command + flags).exit_code for flags in FLAGS]
        assert statuses == expected_statuses


def test_gate_on_a_sweep_of_one_model_raises(monkeypatch):
    mock_sweep(monkeypatch, None)
    with pytest.raises(GpiqaError, match="at least two models"):
        CliRunner().invoke(app, ["sweep", "m", "--json", "--fail-if-worse"], catch_exceptions=False)
