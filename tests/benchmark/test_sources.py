"""Combination of several sources, and selection of their items."""

import os
import shutil

import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.languages import get_language_metadata
from gpiqa_ort.benchmark.sources import Selection, load_items, select_items
from tests.benchmark.item_files import (
    CONTENTS,
    RECORDS,
    REGRESSION_ITEMS,
    REGRESSIONS,
    encode_json_lines,
    encode_parquet,
    load_contents,
    load_questions,
    write_file,
)
from tests.support.environment import FOUR_CHOICES, ROOT, TWO_CHOICES, make_item, read_records


def test_repeated_item_is_read_as_published():
    path = REGRESSIONS / "repeated_item.jsonl"
    assert load_questions(path) == [*REGRESSION_ITEMS, REGRESSION_ITEMS[0]]


@pytest.mark.parametrize(
    "options", [{}, {"format": "prompted", "max_new_tokens": 2}], ids=["completion", "prompted"]
)
def test_repeated_item_is_scored_each_time(evaluate_model, llama, options):
    records = read_records(evaluate_model(llama, REGRESSIONS / "repeated_item.jsonl", **options))
    assert [record["index"] for record in records] == [0, 1, 2, 3, 4]
    assert records[4] == records[0] | {"index": 4}


def test_items_repeated_across_sources_have_distinct_keys(tmp_path):
    names = ["a/items.tsv", "b/items.tsv", "items.tsv (2)"]
    paths = [write_file(tmp_path / name, TWO_CHOICES.read_bytes()) for name in names]
    items = load_items([*paths, RECORDS], Selection()).items
    assert [item.content for item in items] == CONTENTS * 4
    assert len({(item.source, item.index) for item in items}) == len(items)


def test_same_source_twice_raises(tmp_path):
    path = shutil.copy(TWO_CHOICES, tmp_path)
    for data in [[path, path], [tmp_path, path], ["sample", "sample"], [RECORDS, RECORDS]]:
        with pytest.raises(GpiqaError, match="is given twice"):
            load_contents(data)


def test_sources_with_different_choice_counts_raise():
    with pytest.raises(GpiqaError, match="has 4 choices"):
        load_contents([TWO_CHOICES, FOUR_CHOICES])


def test_empty_path_raises(tmp_path, monkeypatch):
    shutil.copy(TWO_CHOICES, tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GpiqaError, match="the data path is empty"):
        load_contents("")


@pytest.mark.parametrize(
    ("suffix", "encode"), [(".jsonl", encode_json_lines), (".parquet", encode_parquet)]
)
def test_latin_1_file_name_is_escaped(tmp_path, evaluate_model, llama, suffix, encode):
    path = tmp_path / (os.fsdecode(b"caf\xe9") + suffix)
    [record] = read_records(
        evaluate_model(llama, write_file(path, encode([make_item("p", "x", "y")])))
    )
    assert (record["source"], record["language"]) == (rf"caf\xe9{suffix}", r"caf\xe9")


def test_ids_and_digests_equal_those_of_format_version_1():
    stored_records = read_records(ROOT / "tests/data/format_v1/fp32")
    records = [
        make_item(record["prompt"], *record["solutions"], label=record["label"])
        | {"language": record["language"]}
        for record in stored_records
    ]
    items = load_items(records, Selection()).items
    assert [item.id for item in items] == [record["id"] for record in stored_records]


def test_languages_and_limit_select_the_first_items_per_language():
    selected = load_contents(TWO_CHOICES, languages=("eng_latn", "jpn_jpan"), limit=2)
    assert selected == [*CONTENTS[:2], CONTENTS[15]]
    with pytest.raises(GpiqaError, match="no language 'eng'; try eng_latn"):
        load_contents(TWO_CHOICES, languages=("eng",))


@pytest.mark.parametrize(
    ("second_selection", "limit", "counts"),
    [
        (Selection(), 3, {"custom": {"eng_latn": 14, "jpn_jpan": 1}}),
        (Selection(limit=5), 3, {"custom": {"eng_latn": 14, "jpn_jpan": 1}}),
        (Selection(languages=("eng_latn",), limit=2), 2, {"custom": {"eng_latn": 14}}),
        (Selection(languages=("jpn_jpan",), limit=2), None, {}),
    ],
)
def test_coverage_keeps_original_counts_through_a_second_selection(second_selection, limit, counts):
    item_set = load_items(TWO_CHOICES, Selection(languages=("eng_latn", "jpn_jpan"), limit=3))
    coverage = select_items(item_set, second_selection).coverage
    assert (coverage.limit, coverage.original_counts) == (limit, counts)
    assert coverage.limited == bool(counts)


def test_sample_spans_the_regions_and_has_balanced_labels():
    items = load_items("sample", Selection()).items
    assert len({item.language for item in items}) >= 12
    assert len({get_language_metadata(item.language).region for item in items}) >= 9
    assert 2 * sum(item.label for item in items) == len(items)
