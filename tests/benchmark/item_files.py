"""Reference items, and writers that encode them in each file format."""

import csv
import io
import json

import openpyxl

from gpiqa_ort.benchmark.sources import Selection, load_items
from tests.support.environment import ROOT, TWO_CHOICES

REGRESSIONS = ROOT / "tests/data/regressions"
TSV_HEADER = "prompt\tsolution0\tsolution1\tlabel\n"

with TWO_CHOICES.open(encoding="utf-8", newline="") as _file:
    HEADER, *ROWS = csv.reader(_file, delimiter="\t")
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CONTENTS = [
    (language, prompt, tuple(solutions), int(label)) for prompt, *solutions, label, language in ROWS
]

# The prompt, solutions and label of the items that most files in REGRESSIONS contain.
REGRESSION_ITEMS = [
    ("To dry a wet towel,", ("hang it in the sun.", "seal it in a bag."), 0),
    ("A steel nail dropped in a pond", ("floats.", "sinks."), 1),
    ("To cool hot soup,", ("stir it in a wide bowl.", "put the lid on."), 0),
    ("Ice left on a warm stove", ("grows.", "melts."), 1),
]


def load_contents(data, **selection_options):
    return [item.content for item in load_items(data, Selection(**selection_options)).items]


def load_questions(data, **selection_options):
    """Return each item's content without its language."""
    return [content[1:] for content in load_contents(data, **selection_options)]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def encode_delimited(rows, delimiter="\t", line_ending="\n", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\r\n").writerows(rows)
    return text.getvalue().replace("\r\n", "\n").replace("\n", line_ending).encode(encoding)


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_xlsx(*sheets, merged_range=None):
    """Each sheet is a list of rows. Text that starts with "=" is not a formula."""
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"Sheet{index + 1}") if index else workbook.active
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.rows for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    if merged_range:
        workbook.active.merge_cells(merged_range)
    workbook.save(file)
    return file.getvalue()


def encode_parquet(records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()
