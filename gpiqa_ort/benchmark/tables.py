"""Rows of unconverted cells, which every reader yields, and header detection."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpiqa_ort.benchmark.columns import EXPECTED_COLUMNS, ColumnResolver, Columns
from gpiqa_ort.benchmark.labels import parse_label
from gpiqa_ort.common.errors import GpiqaError

MAX_FILE_BYTES = 500_000_000
MAX_CELL_CHARACTERS = 100_000
HEADER_SEARCH_ROW_COUNT = 50
MIN_ITEM_CELL_COUNT = 3  # a prompt and two solutions
_MAX_FIELD_COUNT = 1000


class Row(NamedTuple):
    number: int  # from 1, as an editor or a spreadsheet shows it
    columns: Columns
    cells: Sequence[object]  # at least as many as the header has


Rows = Generator[Row, None, None]


class InvalidCell(msgspec.Struct, frozen=True):
    """A cell whose text is unavailable. It is an error only in an item column."""

    reason: str


def validate_file_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise GpiqaError(
            f"{path} contains {size / 1e6:,.0f} MB and the limit is {MAX_FILE_BYTES // 10**6} MB; "
            "split it into several files"
        )


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and cell != cell)


def find_header(rows: Sequence[Sequence[object]], resolver: ColumnResolver) -> tuple[int, int]:
    """Return the item column count and the index of the first row that names the most."""
    counts = [len(resolver.find_item_columns(cells)) for cells in rows] or [0]
    header_index = counts.index(max(counts))
    # Delimiters in prose can produce more column names, such as "a" and "b", than a text header.
    if header_index and resolver.is_text_header(rows[0]):
        try:
            resolver.resolve("", rows[header_index])
        except GpiqaError:
            header_index = 0
    return counts[header_index], header_index


def resembles_item(cells: Sequence[object], columns: Columns) -> bool:
    """Return whether `cells` has solutions or text, and a valid label if `columns` has one."""
    for index in (*columns.solutions[:2], columns.choice_list, columns.label, columns.text):
        if index is not None and (index >= len(cells) or is_blank(cells[index])):
            return False
    if columns.label is None:
        return True
    with contextlib.suppress(ValueError):
        label, _ = parse_label(cells[columns.label])
        return not columns.solutions or label <= len(columns.solutions)
    return False


def iter_table_rows(
    location: str, table: Iterable[Sequence[object]], resolver: ColumnResolver
) -> Rows:
    """Yield the non-blank rows below the header of `table`, which may have a title."""
    remaining_rows = iter(table)
    first_rows = list(itertools.islice(remaining_rows, HEADER_SEARCH_ROW_COUNT))
    column_count, header_index = find_header(first_rows, resolver)
    if not column_count:
        raise GpiqaError(f"{location} has no recognized header row; {resolver.header_remedy}")
    header = list(first_rows[header_index])
    columns = resolver.resolve(f"{location}, row {header_index + 1}", header)
    # Concatenated files repeat the header. A copy is skipped only if it cannot be an item.
    skips_header_copies = not resembles_item(header, columns) or (
        columns.text is not None and len(header) > 1
    )

    for index, cells in enumerate(itertools.chain(first_rows, remaining_rows)):
        if index < header_index and resembles_item(cells, columns):
            raise GpiqaError(
                f"{location}, row {index + 1}: an item is above the header "
                f"(row {header_index + 1}); move the header to the top"
            )
        if index <= header_index or all(map(is_blank, cells)):
            continue
        if skips_header_copies and cells == header:
            continue
        if not all(map(is_blank, cells[len(header) :])):
            raise GpiqaError(
                f"{location}, row {index + 1}: more cells than the header has; quote each cell "
                "that contains the delimiter"
            )
        yield Row(index + 1, columns, [*cells, *[None] * (len(header) - len(cells))])


def iter_record_rows(
    location: str, records: Iterable[tuple[int, object]], resolver: ColumnResolver
) -> Rows:
    """Yield a row for each non-blank mapping in `records`, a stream of (row number, mapping)."""
    header: tuple[object, ...] = ()
    for number, record in records:
        if not isinstance(record, Mapping):
            raise GpiqaError(
                f"{location}, row {number}: expected an object with {EXPECTED_COLUMNS}"
            )
        if len(record) > _MAX_FIELD_COUNT:
            raise GpiqaError(
                f"{location}, row {number}: over {_MAX_FIELD_COUNT:,} fields; "
                f"keep {EXPECTED_COLUMNS}"
            )
        if all(map(is_blank, record.values())):
            continue
        match record:
            case {"question": {"stem": stem, "choices": choices}}:  # ARC's original layout
                record = {**record, "question": stem, "choices": choices}
        if tuple(record) != header:
            header = tuple(record)
            columns = resolver.resolve(f"{location}, row {number}", header)
        yield Row(number, columns, list(record.values()))
