"""Unlabelled text: its sources, its chunks and its selection."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.documents import MAX_CHUNK_BYTES, split_document
from gpiqa_ort.benchmark.sources import Selection, load_items
from tests.benchmark.item_files import (
    RECORDS,
    encode_delimited,
    encode_json_lines,
    encode_parquet,
    encode_xlsx,
    write_file,
)

ROWS = [["Text", "language"], [" Plan a, b, or c ???", "eng_latn"], ['Zwei\n"Zeilen"', "deu-Latn"]]
TEXT_RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
TABLES = {
    "a.tsv": lambda: encode_delimited(ROWS),
    "a.csv": lambda: encode_delimited(ROWS, ","),
    "a.jsonl": lambda: encode_json_lines(TEXT_RECORDS),
    "a.parquet": lambda: encode_parquet(TEXT_RECORDS),
    "a.xlsx": lambda: encode_xlsx(ROWS),
}


def load_texts(data=(), text=None, languages=(), columns=None):
    selection = Selection.from_options(None, None, languages, None, None, columns, text)
    items = load_items(data, selection).items
    return [(item.language, *item.solutions) for item in items if item.collection == "text"]


@given(
    st.lists(
        st.tuples(st.text("a \n\u0dc3\U0001f600", min_size=1), st.integers(1, 900)), min_size=1
    )
)
def test_chunks_are_bounded_and_concatenate_to_the_document(runs):
    document = "".join(text * count for text, count in runs)
    chunks = list(split_document(document))
    sizes = [len(chunk.encode()) for chunk in chunks]
    assert "".join(chunks) == document
    assert max(sizes) <= MAX_CHUNK_BYTES
    assert len(chunks) == 1 or min(sizes) >= MAX_CHUNK_BYTES // 4


def test_chunk_boundary_prefers_a_line_break_and_then_a_space():
    paragraph = "word " * 150 + "end."
    chunks = list(split_document(paragraph + "\n\n" + "other " * 300))
    assert chunks[0] == paragraph
    assert chunks[1].startswith("\n\nother") and chunks[2].startswith(" other")


@pytest.mark.parametrize("name", TABLES)
def test_text_column_is_read_from_every_format(tmp_path, name):
    path = write_file(tmp_path / name, TABLES[name]())
    expected = [("eng_latn", ROWS[1][0]), ("deu_latn", ROWS[2][0])]
    assert load_texts(path) == load_texts(text=path) == load_texts(TEXT_RECORDS) == expected


def test_single_column_keeps_commas_and_spaces(tmp_path):
    lines = [" Plan, a, b, or c", "text", "id, label"]
    path = write_file(tmp_path / "notes.csv", "\n".join(["text", *lines]))
    assert load_texts(path) == [("notes", line) for line in lines]


@pytest.mark.parametrize("name", ["long.csv", "long.jsonl", "long.txt"])
def test_long_document_is_split_and_not_refused(tmp_path, name):
    document, field_limit = "long line " * 30_000, csv.field_size_limit()
    contents = {".csv": f"text\n{document}", ".jsonl": encode_json_lines([{"text": document}])}
    path = tmp_path / name
    write_file(path, contents.get(path.suffix, document))
    assert "".join(text for _, text in load_texts(text=[path])) == document
    assert csv.field_size_limit() == field_limit


def test_plain_file_has_the_same_items_in_any_encoding_and_line_ending(tmp_path):
    unix = write_file(tmp_path / "news.deu_latn.txt", "Grüße,\nWelt\n")
    windows = write_file(tmp_path / "deu_latn.md", "Grüße,\r\nWelt\r\n".encode("utf-16"))
    assert load_texts(text=[unix, windows]) == [("deu_latn", "Grüße,\nWelt\n")] * 2


def test_text_column_beside_choices_is_read_only_as_a_text_file(tmp_path):
    records = [record | {"text": "note"} for record in RECORDS]
    path = write_file(tmp_path / "items.jsonl", encode_json_lines(records))
    assert {item.collection for item in load_items(path, Selection()).items} == {"custom"}
    assert [text for _, text in load_texts(text=path)] == ["note"] * len(records)


def test_text_with_a_class_label_is_unlabelled():
    assert load_texts([{"text": "good", "label": 7}, {"text": " ", "label": 1}]) == [
        ("unknown", "good")
    ]


def test_text_mapping_applies_to_text_files_and_not_to_data_beside_them(tmp_path):
    data = write_file(tmp_path / "items.jsonl", encode_json_lines(RECORDS))
    text = write_file(tmp_path / "mail.csv", "subject,body\nHi,See you\n")
    columns = {"text": "body"}
    assert load_texts(data, text, columns=columns) == [("mail", "See you")]
    assert load_texts(text, columns=columns) == [("mail", "See you")]


def test_language_selection_keeps_text_that_has_no_language_code(tmp_path):
    paths = [write_file(tmp_path / f"{name}.txt", "x") for name in ("deu_latn", "mail", "notes")]
    assert load_texts("sample", paths, languages=("eng_latn",)) == [("mail", "x"), ("notes", "x")]
    assert load_texts(text=paths, languages=("notes",)) == [("notes", "x")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "contains no items"),
        ("a.txt", "Grüße".encode("cp1252"), "not UTF-8"),
        ("a.csv", "subject,body\nHi,there\n", "--column text=HEADER"),
        ("a.jsonl", '{"body": "x"}', "--column text=HEADER"),
        ("a.jsonl", '{"text": ["x"]}', "text is a list"),
        ("a.jsonl", '{"text": "\\ud800"}', "lone Unicode surrogate"),
        ("a.txt", None, "is not a file"),
    ],
)
def test_invalid_text_file_raises(tmp_path, name, content, message):
    if content is not None:
        write_file(tmp_path / name, content)
    with pytest.raises(GpiqaError, match=message):
        load_texts(text=tmp_path / name)


def test_text_and_choices_in_one_source_raise():
    with pytest.raises(GpiqaError, match="row 2: text and multiple-choice items are mixed"):
        load_texts([RECORDS[0], {"text": "x"}])
