"""Untrusted text is inert in CSV and Markdown."""

import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from gpiqa_ort.report.tables import Table, render_csv, render_markdown

MARKUP = "=1+1<img src=x>|$a$*b*"


def test_markup_is_escaped_in_csv_and_markdown():
    table = Table("t", ["a", "b"], [[MARKUP, "-1.5"], ["@x\n_y_ eng_latn", "+2.0"]])
    assert render_csv(table).splitlines()[1:3] == [f"'{MARKUP},-1.5", r"'@x\n_y_ eng_latn,+2.0"]
    assert render_markdown(table).splitlines()[2:] == [
        r"| =1+1\<img src=x\>\|\$a\$\*b\* | -1.5 |",
        r"| @x\n\_y\_ eng_latn | +2.0 |",
    ]


def test_csv_neutralizes_a_formula_after_a_semicolon():
    assert (
        render_csv(Table("t", ["a", "b"], [["y", "x;=2+2;"]])).splitlines()[1] == '"y","x;\'=2+2;"'
    )


@settings(max_examples=300)
@given(st.lists(st.text('x=+-@,;|\t\r\n "', max_size=6), min_size=2, max_size=2))
def test_csv_has_no_formula_under_any_separator(cells):
    text = render_csv(Table("t", ["a", "b"], [cells]))
    for delimiter in ",;|\t":
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter):
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)
