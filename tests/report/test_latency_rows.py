"""Device figures: their settings and machines, percentiles, and noise."""

import json

import pytest

import gpiqa_ort
from gpiqa_ort.report import terminal
from tests.report.synthetic_inputs import make_sketched_records, write_bench, write_precision_run


def render_views(directory, first_token_samples):
    """Return the text of the page, of the table and of the terminal, for one bench file."""
    path = write_bench(directory / "b.json", "fp32", "cpu", {128: (50, 300)}, first_token_samples)
    gpiqa_ort.write_report(path, directory / "page.html", tables=directory)
    return [
        (directory / "page.html").read_text("utf-8"),
        (directory / "latency.md").read_text("utf-8"),
        terminal.render_view(terminal.build_bench_view(json.loads(path.read_bytes()))),
    ]


@pytest.mark.parametrize(
    ("sample_count", "expected"), [(5, []), (19, []), (20, ["p90"]), (200, ["p90", "p99"])]
)
def test_percentiles_are_shown_only_with_enough_samples(tmp_path, sample_count, expected):
    for text in render_views(tmp_path, [10] * sample_count):
        for name in ("p90", "p99"):
            assert (f"first {name}" in text) == (name in expected)
            assert f"next {name}" not in text and f"item {name}" not in text


@pytest.mark.parametrize(
    ("samples", "is_noisy"), [([10, 10, 10, 11, 90], False), ([10, 10, 12, 20, 21], True)]
)
def test_noisy_measurement_is_marked_in_every_view(tmp_path, samples, is_noisy):
    for text in render_views(tmp_path, samples):
        assert ("noisy: the middle half" in text) == is_noisy


def test_summary_shows_every_machine_and_the_largest_peak_memory(tmp_path):
    run = write_precision_run(tmp_path, "fp32", make_sketched_records({"eng_latn": 0}))
    settings = {32: (70, 200), 128: (60, 300), 512: (40, 900)}
    benches = [
        write_bench(tmp_path / "server.json", "fp32", "Server CPU", settings),
        write_bench(tmp_path / "phone.json", "fp32", "Phone CPU", {64: (9, 250)}),
    ]
    summary = gpiqa_ort.write_report([run, *benches], tmp_path / "page.html")["summary"]
    row = dict(zip(summary["columns"], summary["rows"][0], strict=True))
    columns = ("prompt", "decode tok/s", "peak MB")
    assert [row[column] for column in columns] == ["128", "60", "900"]
    assert [row[f"{column} [2]"] for column in columns] == ["64", "9", "250"]
    server_note, phone_note = summary["notes"]
    assert "Server CPU" in server_note and "largest setting, a 512-token prompt" in server_note
    assert "[2]" in phone_note and "Phone CPU" in phone_note
