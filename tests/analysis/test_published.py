"""The packaged published results, and the conditions under which a run is matched with them."""

import dataclasses

import pytest

from gpiqa_ort.analysis.published import load_published_tables
from gpiqa_ort.report import terminal
from tests.support.environment import SHARED, needs_shared
from tests.support.published_tables import read_authors_tables, read_csv_rows
from tests.support.synthetic_runs import (
    PAPER_COVERAGE,
    make_scored_record,
    make_scored_records,
    write_run,
)

LANGUAGE_TABLE = SHARED / "data/published/v0.1_overall_results.csv"
SPLIT_TABLE = SHARED / "data/published/v1_aggregated_by_split.csv"


@needs_shared
def test_packaged_results_match_the_authors_tables():
    tables = load_published_tables()
    assert tables == read_authors_tables(LANGUAGE_TABLE, SPLIT_TABLE)
    models = {result.model for result in tables.results if result.version == "v0.1"}
    assert "Qwen/Qwen2.5-14B" not in models


@needs_shared
@pytest.mark.parametrize(
    ("model", "digit_count", "expected"),
    [("gemini-pro", 1, (91.7, 116)), ("google/gemma-3-270m", 2, (53.99, 95))],
)
def test_macro_average_matches_the_paper(tmp_path, model, digit_count, expected):
    records = [
        make_scored_record(index, 100 * float(row["acc"]) - index - 0.5, row["language"])
        for row in read_csv_rows(LANGUAGE_TABLE)
        if row["model"] == model
        for index in range(100)
    ]
    results = write_run(tmp_path, records)
    assert (round(results["accuracy"], digit_count), results["varieties"]) == expected


def test_published_result_requires_matching_coverage(tmp_path):
    model = "google/gemma-3-270m"
    records = [*make_scored_records([1, 1, -1, 1]), make_scored_record(0, -1, "unpublished")]
    results = write_run(tmp_path, records, PAPER_COVERAGE, source=model)
    [match] = results["published"]["matching"]
    assert (match["varieties"], match["ours"]) == (1, 75)
    command = f"gpiqa run {model} --split nonparallel --benchmark-version v0.1 --metric acc_bytes"
    assert command in terminal.render_view(terminal.build_run_view(results))
    for override in ({"limited": True}, {"official": False}, {"version": "v1"}):
        coverage = dataclasses.replace(PAPER_COVERAGE, **override)
        published = write_run(tmp_path, records, coverage, source=model)["published"]
        assert not published["matching"] and command in published["commands"]
