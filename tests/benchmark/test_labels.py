"""Label parsing and the label base."""

import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.sources import Selection, load_items
from tests.benchmark.item_files import (
    REGRESSION_ITEMS,
    REGRESSIONS,
    encode_json_lines,
    load_contents,
    load_questions,
    write_file,
)
from tests.support.environment import SHARED, make_item, needs_shared


def create_records(labels, solutions="xy"):
    return [make_item(f"p{index}", *solutions, label=label) for index, label in enumerate(labels)]


def load_labels(data, **selection_options):
    return [content[3] for content in load_contents(data, **selection_options)]


def test_labels_1_and_2_count_from_1_and_are_reported():
    path = REGRESSIONS / "labels_1_and_2.csv"
    assert load_questions(path) == REGRESSION_ITEMS
    coverage = load_items([path, REGRESSIONS / "choices_list.jsonl"], Selection()).coverage
    assert coverage.one_based_sources == ["labels_1_and_2.csv"]


@pytest.mark.parametrize(
    "data",
    [
        REGRESSIONS / "labels_all_1.csv",
        create_records([1, 2, 3] * 4, "wxyz"),
        [create_records([1] * 5), create_records([1] * 5)],
        [create_records([1, 2]), create_records([1])],
    ],
    ids=["all 1", "four choices", "two small sources", "beside a 1-based source"],
)
def test_ambiguous_base_raises(data):
    with pytest.raises(GpiqaError, match="--label-base"):
        load_contents(data)


@pytest.mark.parametrize("label_base", [0, 1])
def test_explicit_base_is_applied(label_base):
    labels = load_labels(REGRESSIONS / "labels_all_1.csv", label_base=label_base)
    assert labels == [1 - label_base] * 12


def test_fewer_than_ten_ambiguous_labels_count_from_0():
    assert load_labels(create_records([1] * 9)) == [1] * 9


@pytest.mark.parametrize("label_base", [None, 1])
def test_letters_have_no_base(label_base):
    assert load_labels(create_records("B" * 12), label_base=label_base) == [1] * 12


@pytest.mark.parametrize(
    ("labels", "label_base", "message"),
    [
        ([0, 5], None, r"row 2: label 5 is out of range \(0 to 1\)"),
        ([0, 1, 2], None, r"row 3: label 2 is out of range \(0 to 1\)"),
        ([1, 2], 0, r"row 2: label 2 is out of range \(0 to 1\)"),
        ([1, 0], 1, r"row 2: label 0 is out of range \(1 to 2\)"),
        (["B", "C"], None, r"row 2: label 2 is out of range \(0 to 1\)"),
        ([-1], None, "row 1: the label is '-1'"),
        ([0], 2, "label base must be 0 or 1; got 2"),
    ],
)
def test_invalid_label_raises(labels, label_base, message):
    with pytest.raises(GpiqaError, match=message):
        load_items(create_records(labels), Selection.from_options(None, None, "", None, label_base))


def write_labels_file(directory, labels):
    write_file(directory / "dev-labels.lst", labels)
    records = [{"goal": goal, "sol1": "x", "sol2": "y"} for goal in "pq"]
    return write_file(directory / "dev.jsonl", encode_json_lines(records))


def test_labels_file_has_a_base(tmp_path):
    assert load_labels(write_labels_file(tmp_path, "2\n1\n")) == [1, 0]
    assert load_labels(write_labels_file(tmp_path, "1\n1\n"), label_base=1) == [0, 0]


@pytest.mark.parametrize("labels", ["0\n", "0\n1\n0\n"])
def test_labels_file_of_another_length_raises(tmp_path, labels):
    with pytest.raises(GpiqaError, match="one label per item"):
        load_contents(write_labels_file(tmp_path, labels))


@needs_shared
def test_published_piqa_files_are_read():
    labels = load_labels(SHARED / "data/other/piqa_valid.jsonl")
    expected = (SHARED / "data/other/piqa_valid-labels.lst").read_text("utf-8").split()
    assert list(map(str, labels)) == expected and len(labels) == 1838


def test_answer_that_may_be_a_choice_text_is_rejected():
    records = [{"question": "1 - 1 =", "choices": ["1", "0"], "answer": "0"}]
    with pytest.raises(GpiqaError, match="may be that text or an index"):
        load_labels(records)
    assert load_labels(records, columns={"label": "answer"}) == [0]
    assert load_labels([records[0] | {"choices": ["0", "1"]}]) == [0]
