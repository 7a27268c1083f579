"""A table of strings, rendered as CSV, Markdown or plain text with untrusted text escaped."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

Row = dict[str, str]  # cell text by column name

_NUMERIC_CELL = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]\d+)?%?|")
# Control characters, bidirectional overrides, and code points that UTF-8 or XML cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# A spreadsheet that assumes another separator ignores the quotes, so a cell can start after any.
_FORMULA_START = re.compile(r'(?<![^,;|])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|\b_|_\b")


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)  # shown below the table, except in CSV

    @staticmethod
    def from_rows(title: str, rows: list[Row], notes: Sequence[str] = ()) -> "Table":
        """Build a table of `rows`, omitting each column whose cells are all empty."""
        columns = list(dict.fromkeys(name for row in rows for name in row))
        columns = [name for name in columns if any(row.get(name) for row in rows)]
        cells = [[row.get(name, "") for name in columns] for row in rows]
        return Table(title, columns, cells, list(notes))

    def detect_numeric_columns(self) -> list[bool]:
        return [all(map(_NUMERIC_CELL.fullmatch, cells)) for cells in zip(*self.rows, strict=True)]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with each unprintable character as its Python escape sequence."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def render_csv(table: Table) -> str:
    def escape_cell(column_index: int, cell: str) -> str:
        # Under another separator, a sign in column 0 would make the whole line a formula.
        if column_index and _NUMERIC_CELL.fullmatch(cell):
            return cell
        return _FORMULA_START.sub("'", escape_unprintable(cell))

    buffer = io.StringIO()
    for row in (table.columns, *table.rows):
        has_semicolon = any(";" in cell for cell in row)
        writer = csv.writer(buffer, quoting=csv.QUOTE_ALL if has_semicolon else csv.QUOTE_MINIMAL)
        writer.writerow(itertools.starmap(escape_cell, enumerate(row)))
    return "\ufeff" + buffer.getvalue()  # without a byte order mark, Excel assumes a code page


def render_markdown(table: Table) -> str:
    def escape_text(text: str) -> str:
        return escape_unprintable(_MARKDOWN_SYNTAX.sub(r"\\\g<0>", text))

    def format_row(cells: list[str]) -> str:
        return f"| {' | '.join(map(escape_text, cells))} |\n"

    alignments = ("|--:" if is_numeric else "|---" for is_numeric in table.detect_numeric_columns())
    header = format_row(table.columns) + "".join(alignments) + "|\n"
    notes = "".join(f"\nNote: {escape_text(note)}\n" for note in table.notes)
    return header + "".join(map(format_row, table.rows)) + notes


def render_text(table: Table) -> str:
    """Align the columns. Rows are never wrapped or truncated, so that grep returns whole rows."""
    from rich.cells import cell_len

    rows = [list(map(escape_unprintable, row)) for row in (table.columns, *table.rows)]
    widths = [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]
    numeric_columns = table.detect_numeric_columns()

    def pad_cell(cell: str, width: int, is_numeric: bool) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if is_numeric else cell + padding

    def format_row(cells: list[str]) -> str:
        columns = zip(cells, widths, numeric_columns, strict=True)
        return "  ".join(itertools.starmap(pad_cell, columns)).rstrip()

    return "\n".join(map(format_row, rows))
