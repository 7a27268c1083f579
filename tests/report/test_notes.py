"""Every view shows the counts and warnings that qualify an accuracy."""

import csv

import pytest
from msgspec.structs import replace

import gpiqa_ort
from gpiqa_ort.benchmark.items import Coverage
from gpiqa_ort.report import terminal
from tests.support.synthetic_runs import (
    make_prompted_record,
    make_repeated_records,
    make_scored_record,
    make_text_record,
    write_run,
)

CUT_NOTE = "prompts cut from the left to fit the context"


def render_views(directory, baseline_records, candidate_records, **options):
    """Return the text of each view of the candidate, by name."""
    baseline = write_run(directory / "a", baseline_records)
    candidate = write_run(directory / "b", candidate_records, **options)
    runs = [baseline["folder"], candidate["folder"]]
    report = gpiqa_ort.write_report(runs, directory / "page.html", tables=directory / "tables")
    return {
        "run": terminal.render_view(terminal.build_run_view(candidate)),
        "compare": terminal.render_view(terminal.build_comparison_view(gpiqa_ort.compare(runs))),
        "report": terminal.render_view(terminal.build_report_view(report)),
        "page": (directory / "page.html").read_text("utf-8"),
        "markdown": (directory / "tables/summary.md").read_text("utf-8"),
    }


def test_every_view_shows_the_completion_counts_and_warnings(tmp_path):
    records = [
        *make_repeated_records([1, 1, 1]),
        make_scored_record(3, 0),
        make_scored_record(4, 1, collection="custom"),
    ]
    truncated = [replace(record, cut=True, straddled=record.index < 3) for record in records]
    views = render_views(tmp_path, records, truncated, warnings=["the context is assumed"])
    for note, baseline_count, count in [
        (CUT_NOTE, 0, 4),
        (CUT_NOTE, 0, 1),  # of the custom items
        ("repeats of an earlier item, scored as published", 2, 2),
        ("ties, given to the first choice", 1, 1),
        ("items where a token straddles prompt and solution", 0, 3),
    ]:
        for name, text in views.items():
            value = f"{baseline_count} to {count}" if name == "compare" else count
            assert f"{note}: {value}" in text, name
    assert all("warning: the context is assumed" in text for text in views.values())
    for table in ("summary", "accuracy-by-language"):
        lines = (tmp_path / f"tables/{table}.csv").read_text("utf-8-sig").splitlines()
        assert {row["run"]: row["prompts cut"] for row in csv.DictReader(lines)}["b"] == "4"
    converted = gpiqa_ort.convert(tmp_path / "b")
    assert [counts["cut"] for counts in converted["gpiqa_counts"].values()] == [4, 1]
    assert converted["gpiqa_warnings"] == ["the context is assumed"]


def test_comparison_and_report_show_the_prompted_counts(tmp_path):
    records = [
        replace(make_prompted_record(index, None, "limit", 1), short_of_room=True)
        for index in range(2)
    ]
    views = render_views(tmp_path, records, records)
    for note in (
        "replies with no parsed answer",
        "replies cut off at the token limit",
        "replies with less room than --max-new-tokens",
        "replies where the careful reading differs",
    ):
        assert f"{note}: 2 to 2" in views["compare"]
        assert f"b: {note}: 2" in views["report"] and f"b: {note}: 2" in views["page"]


def test_every_view_names_the_one_based_sources(tmp_path):
    records, coverage = [make_scored_record(0, 1)], Coverage(one_based_sources=["a.csv", "b.csv"])
    for name, text in render_views(tmp_path, records, records, coverage=coverage).items():
        assert "labels counted from 1: a.csv, b.csv" in text, name
        assert CUT_NOTE not in text and "prompts cut" not in text, name
    assert write_run(tmp_path / "c", records, coverage)["one_based_sources"] == ["a.csv", "b.csv"]


@pytest.mark.parametrize("view", ["report", "page"])
def test_report_shows_the_verdict_of_every_collection(tmp_path, view):
    baseline, candidate = (
        [make_scored_record(0, 1), make_scored_record(1, 1, collection="custom", shift=shift)]
        for shift in (0, -5)
    )
    assert "b (custom): worse: log-probs" in render_views(tmp_path, baseline, candidate)[view]


@pytest.mark.parametrize("make_record", [lambda i: make_scored_record(i, 1), make_text_record])
def test_every_view_counts_the_items_that_were_calibrated_on(tmp_path, make_record):
    records = list(map(make_record, range(3)))
    flagged = [replace(record, calibrated=record.index > 0) for record in records]
    note = "the model was calibrated on 2 of the 3 items"
    for name, text in render_views(tmp_path, records, flagged).items():
        assert text.count(note) == 1 or (name == "page" and note in text), name
    assert note in gpiqa_ort.convert(tmp_path / "b")["gpiqa_warnings"][0]
    assert gpiqa_ort.convert(tmp_path / "a")["gpiqa_warnings"] == []


def test_every_view_reports_a_model_modified_since_export(tmp_path):
    records = [make_scored_record(0, 1)]
    for name, text in render_views(tmp_path, records, records, modified_since_export=True).items():
        assert "modified since export" in text, name
    assert gpiqa_ort.convert(tmp_path / "b")["gpiqa_model"]["modified_since_export"]
