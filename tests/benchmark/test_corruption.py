"""Corrupted text raises; unusual text that is intact is scored as published."""

import pytest

from gpiqa_ort import GpiqaError
from tests.benchmark.item_files import (
    REGRESSIONS,
    TSV_HEADER,
    load_contents,
    load_questions,
    write_file,
)
from tests.support.environment import make_item


def test_intact_text_with_question_marks_is_read():
    assert load_questions(REGRESSIONS / "question_marks.jsonl") == [
        ("Table sugar is", ("C??H??O??", "NaCl"), 0),
        ("冰会浮吗?铁会沉吗?请选择", ("都会。", "都不会。"), 0),
    ]


@pytest.mark.parametrize(
    ("solution", "message"),
    [
        ("???? ???", "question marks"),
        ("?????", "question marks"),
        ("Gda?sk le?y nad morzem", "question marks"),
        ("2-Jan", "date"),
        ("#NAME?", "error"),
    ],
)
def test_corrupted_text_raises(tmp_path, solution, message):
    path = write_file(tmp_path / "items.tsv", f"{TSV_HEADER}p\t{solution}\ty\t0\n")
    with pytest.raises(GpiqaError, match=f"items.tsv, row 2: solution0 .* {message}"):
        load_contents(path)


def test_suspect_text_raises_only_if_it_is_frequent_in_its_language():
    records = [make_item(f"p{index}", "x", "y", language="en") for index in range(20)]
    suspect = make_item("is it wet?is it dry?say which", "???", "y", language="en")
    assert len(load_contents([*records, suspect])) == 21
    with pytest.raises(GpiqaError, match=r"row 21: prompt .* question marks"):
        load_contents([*records, suspect | {"language": "pl"}])


def test_spreadsheet_checks_do_not_apply_to_records():
    assert load_questions([make_item("p", "#DIV/0!", "2-Jan")]) == [("p", ("#DIV/0!", "2-Jan"), 0)]
