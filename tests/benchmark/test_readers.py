"""Every file format yields the reference items, or an error that names the cause."""

import contextlib
import datetime
import io
import json
import tracemalloc
import zipfile

import datasets
import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.tables import MAX_FILE_BYTES
from tests.benchmark.item_files import (
    CONTENTS,
    HEADER,
    RECORDS,
    REGRESSIONS,
    ROWS,
    TSV_HEADER,
    encode_delimited,
    encode_json_lines,
    encode_parquet,
    encode_xlsx,
    load_contents,
    load_questions,
    write_file,
)
from tests.support.environment import TWO_CHOICES, make_item


def replace_labels(*labels):
    return [HEADER, *([*row[:3], labels[int(row[3])], row[4]] for row in ROWS)]


ENCODERS = {
    "reference.tsv": lambda: TWO_CHOICES.read_bytes(),
    "commas.csv": lambda: encode_delimited([HEADER, *ROWS], ","),
    "semicolons.CSV": lambda: encode_delimited([HEADER, *ROWS], ";", "\r\n", "utf-8-sig"),
    "unicode text.txt": lambda: encode_delimited([HEADER, *ROWS], "\t", "\r\n", "utf-16"),
    "header.tsv": lambda: encode_delimited(
        [[" Prompt", "SOLUTION 0", "Solution_1 ", "Label", "Language"], *ROWS]
    ),
    "title.csv": lambda: encode_delimited([["My items, second draft"], [], HEADER, *ROWS], ","),
    "blank rows.csv": lambda: encode_delimited(
        [HEADER, [], *ROWS[:3], [""] * 5, *ROWS[3:], [], []], ","
    ),
    "concatenated.tsv": lambda: encode_delimited([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "decimals.tsv": lambda: encode_delimited(replace_labels("0.0", "1.0")),
    "exponents.tsv": lambda: encode_delimited(replace_labels("0E+00", "1.00E+00")),
    "letters.tsv": lambda: encode_delimited(replace_labels("A", "b")),
    "workbook.xlsx": lambda: encode_xlsx(
        [["A title"], [], *replace_labels(0, 1.0)], merged_range="A1:E2"
    ),
    "notes sheet.xlsx": lambda: encode_xlsx([["Author", "Date"], ["A note"]], [HEADER, *ROWS]),
    "lines.jsonl": lambda: "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "array.json": lambda: json.dumps(RECORDS, indent=2, ensure_ascii=False).encode(),
    "wrapper.json": lambda: json.dumps({"version": 2, "data": RECORDS}).encode(),
    "table.parquet": lambda: encode_parquet(RECORDS),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_each_format_yields_the_reference_items(tmp_path, name):
    path = write_file(tmp_path / name, ENCODERS[name]())
    assert load_contents(path) == load_contents(tmp_path) == CONTENTS


def test_python_objects_and_saved_datasets_yield_the_reference_items(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(test=dataset).save_to_disk(tmp_path)
    assert load_contents(RECORDS) == load_contents(dataset) == load_contents(tmp_path) == CONTENTS


def test_data_frame_yields_the_reference_items():
    frame = pandas.DataFrame(RECORDS).astype({"label": float})
    assert load_contents(frame) == load_contents([frame.set_index("language")]) == CONTENTS
    assert load_contents(frame.convert_dtypes().replace("", pandas.NA)) == CONTENTS


def test_data_frame_with_array_cells_is_read():
    records = [{"query": "p", "choices": ["x", "y"], "gold": 1}]
    frame = pandas.read_parquet(io.BytesIO(encode_parquet(records)))
    assert load_questions(frame) == [("p", ("x", "y"), 1)]


def test_text_is_not_converted_or_trimmed():
    solutions = {solution for content in load_contents(TWO_CHOICES) for solution in content[2]}
    assert {"None", "NA", "nan", "007", "5.00", "  sinks."} <= solutions


INVALID_TSV_FILES = {
    "cp1252": ((TSV_HEADER + "Café?\tx\ty\t0\n").encode("cp1252"), "row 2: the text is not UTF-8"),
    "cp1252 in a later chunk": (
        (TSV_HEADER + "p\tx\ty\t0\n" * 20_000 + "Café?\tx\ty\t0\n").encode("cp1252"),
        "row 20002: the text is not UTF-8",
    ),
    "empty solution": (TSV_HEADER + "p\tx\t\t0\n", "row 2: solution1 is empty"),
    "unclosed quote": (
        TSV_HEADER + 'p\tx\ty\t0\n"q\tx\ty\t0\nr\tx\ty\t0\n',
        "row 3: a quote is not closed",
    ),
    "mixed choice counts": (
        TSV_HEADER.replace("label", "solution2\tlabel") + "p\tx\ty\tz\t0\nq\tx\ty\t\t0\n",
        "row 3: 2 choices",
    ),
    "no items": (TSV_HEADER, "no items"),
    "long cell": (TSV_HEADER + "p" * 100_001 + "\tx\ty\t0\n", "row 2: .*100,000 characters"),
    "item above header": ("a\tx\ty\t1\n" + TSV_HEADER + "q\tx\ty\t0\n", "row 1: an item is above"),
}


@pytest.mark.parametrize("case", INVALID_TSV_FILES)
def test_error_names_the_file_and_the_row(tmp_path, case):
    content, message = INVALID_TSV_FILES[case]
    with pytest.raises(GpiqaError, match=f"items.tsv.*{message}"):
        load_contents(write_file(tmp_path / "items.tsv", content))


def test_quote_closed_in_a_later_row_raises():
    with pytest.raises(GpiqaError, match=r"unclosed_quote\.tsv, row 2: a quote is not closed"):
        load_contents(REGRESSIONS / "unclosed_quote.tsv")


@pytest.mark.parametrize(
    "rows",
    [
        'p,"x,y,0\nq,a 3",y,1\n',  # in a solution
        '"p, or not,x,y,0\nq 3",x,y,1\n',  # with an unquoted delimiter
    ],
)
def test_quote_that_spans_csv_rows_raises(tmp_path, rows):
    path = write_file(tmp_path / "items.csv", TSV_HEADER.replace("\t", ",") + rows)
    with pytest.raises(GpiqaError, match="row 2: a quote is not closed"):
        load_contents(path)


def test_row_equal_to_the_header_is_an_item_if_it_is_valid(tmp_path):
    write_file(tmp_path / "items-labels.lst", "0\n1\n")
    path = write_file(tmp_path / "items.csv", "goal,sol1,sol2\np,x,y\ngoal,sol1,sol2\n")
    assert load_questions(path) == [("p", ("x", "y"), 0), ("goal", ("sol1", "sol2"), 1)]


def test_record_equal_to_its_keys_is_not_dropped():
    with pytest.raises(GpiqaError, match="row 2: the label is 'label'"):
        load_contents([RECORDS[0], dict(zip(HEADER, HEADER, strict=True))])


@pytest.mark.parametrize(("row", "prompt"), [('p, "x, z", y, 0', "p"), (' p,"x, z",y,0', " p")])
def test_space_after_every_delimiter_is_not_text(tmp_path, row, prompt):
    path = write_file(tmp_path / "xx.csv", f"prompt, solution0, solution1, label\n{row}")
    assert load_contents(path) == [("xx", prompt, ("x, z", "y"), 0)]


@pytest.mark.parametrize("field", ["id", "language", "prompt", "solution1"])
def test_lone_surrogate_raises(tmp_path, field):
    records = [make_item("p", "x", "y") | {field: "a\ud83d"}]
    with pytest.raises(GpiqaError, match=f"row 1: {field} contains a lone Unicode surrogate"):
        load_contents(write_file(tmp_path / "items.jsonl", encode_json_lines(records)))


def test_xlsx_date_raises(tmp_path):
    content = encode_xlsx([HEADER, ["p", datetime.date(2020, 1, 2), "y", 0]])
    with pytest.raises(GpiqaError, match="row 2: solution0 was converted to a date"):
        load_contents(write_file(tmp_path / "items.xlsx", content))


def test_xlsx_merged_prompt_raises(tmp_path):
    content = encode_xlsx([HEADER, *ROWS[:3]], merged_range="A2:A3")
    with pytest.raises(GpiqaError, match="row 3: prompt is merged"):
        load_contents(write_file(tmp_path / "items.xlsx", content))


def test_xlsx_formula_is_read_only_if_its_value_is_saved(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [HEADER[:4], ["p", "x", "y", 0], ["q", "x", "=1+1", 1]]:
        workbook.active.append(row)
    workbook.save(unsaved_path := tmp_path / "unsaved.xlsx")
    with pytest.raises(GpiqaError, match="row 3: solution1 is a formula"):
        load_contents(unsaved_path)

    saved_path = tmp_path / "saved.xlsx"
    with zipfile.ZipFile(unsaved_path) as source, zipfile.ZipFile(saved_path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"<f>1+1</f>", b"<v>2</v><f>1+1</f>"))
    assert load_questions(saved_path) == [("p", ("x", "y"), 0), ("q", ("x", "2"), 1)]


@pytest.mark.parametrize("header", [[], [["Frage", "Erste", "Zweite", "Richtig"]], [HEADER]])
def test_xlsx_with_items_on_a_second_sheet_raises(tmp_path, header):
    content = encode_xlsx([HEADER, *ROWS[:10]], [*header, *ROWS[10:]])
    with pytest.raises(GpiqaError, match=r"items\.xlsx.*Sheet2"):
        load_contents(write_file(tmp_path / "items.xlsx", content))


def test_file_over_the_size_limit_raises(tmp_path):
    with (path := tmp_path / "large.tsv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(GpiqaError, match="the limit is 500 MB"):
        load_contents(path)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json"])
def test_memory_does_not_grow_with_unused_columns(tmp_path, suffix):
    records = [make_item(f"p{index}", "x", "y", note="n" * 20_000) for index in range(400)]
    content = {
        ".csv": lambda: encode_delimited([records[0], *map(dict.values, records)], ","),
        ".jsonl": lambda: encode_json_lines(records),
        ".json": lambda: json.dumps(records),
    }[suffix]()
    path = write_file(tmp_path / f"items{suffix}", content)
    tracemalloc.start()
    try:
        questions = load_questions(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert questions == [(f"p{index}", ("x", "y"), 0) for index in range(400)]
    assert peak_bytes < len(content) / 2


def test_json_error_in_a_later_chunk_names_its_row(tmp_path):
    content = encode_json_lines(RECORDS * 100) + b'{"prompt": }\n' + encode_json_lines(RECORDS)
    with pytest.raises(GpiqaError, match="row 2001: not valid JSON"):
        load_contents(write_file(tmp_path / "items.jsonl", content))


TEXTS = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="?\r\0"), min_size=1
).filter(str.strip)


@given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=4), st.sampled_from("\t,;"))
def test_text_round_trips_through_a_delimited_file(tmp_path, rows, delimiter):
    content = encode_delimited([HEADER[:4], *([*row, 1] for row in rows)], delimiter)
    expected = [("xx", prompt, tuple(solutions), 1) for prompt, *solutions in rows]
    assert load_contents(write_file(tmp_path / "xx.csv", content)) == expected


@pytest.mark.parametrize(
    "name",
    [
        "reference.tsv",
        "unicode text.txt",
        "workbook.xlsx",
        "lines.jsonl",
        "array.json",
        "table.parquet",
    ],
)
def test_corrupt_file_yields_valid_items_or_gpiqa_error(tmp_path, name):
    content, attempt_count, success_count = ENCODERS[name](), 0, 0

    @settings(max_examples=150)
    @given(st.integers(0, len(content)), st.integers(0, 40), st.binary(max_size=6))
    def read_corrupt_file(offset, length, inserted):
        nonlocal attempt_count, success_count
        attempt_count += 1
        path = write_file(tmp_path / name, content[:offset] + inserted + content[offset + length :])
        with contextlib.suppress(GpiqaError):
            questions = load_questions(path)
            success_count += 1
            assert all(label < len(solutions) for _, solutions, label in questions)

    read_corrupt_file()
    assert success_count < attempt_count
