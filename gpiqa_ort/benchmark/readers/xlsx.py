"""Reader for .xlsx workbooks. A cell's value is the text that a spreadsheet displays."""

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Generator, Iterator
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any
from xml.parsers import expat

import openpyxl
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.corruption import RETYPE_REMEDY
from gpiqa_ort.benchmark.tables import (
    HEADER_SEARCH_ROW_COUNT,
    MIN_ITEM_CELL_COUNT,
    InvalidCell,
    Rows,
    find_header,
    is_blank,
    iter_table_rows,
    validate_file_size,
)
from gpiqa_ort.common.errors import GpiqaError, get_first_line

_FORMULA = InvalidCell(f"is a formula with no saved value; {RETYPE_REMEDY}")
_MERGED = InvalidCell("is merged with the cell above it; unmerge the cells and fill in each")


def read_xlsx(path: Path, resolver: ColumnResolver) -> Rows:
    try:
        with zipfile.ZipFile(path) as archive:
            validate_file_size(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"), _open_workbook(path) as workbook:
            sheet = _find_item_sheet(path, workbook, resolver)
            yield from iter_table_rows(str(path), _iter_resolved_rows(path, sheet), resolver)
    except GpiqaError:
        raise
    except Exception as error:  # openpyxl propagates the errors of its ZIP and XML readers
        raise GpiqaError(
            f"{path} is not a readable .xlsx file ({get_first_line(error)})"
        ) from error


@contextlib.contextmanager
def _open_workbook(path: Path, saved_values: bool = False) -> Iterator[Any]:
    with path.open("rb") as file:
        yield openpyxl.load_workbook(file, read_only=True, data_only=saved_values)


def _find_item_sheet(path: Path, workbook: Any, resolver: ColumnResolver) -> Any:
    """Return the sheet with an item header. Raise if another sheet may contain items."""
    column_counts = {}
    for sheet in workbook.worksheets:
        first_rows = list(itertools.islice(_iter_rows(sheet), HEADER_SEARCH_ROW_COUNT))
        column_counts[sheet] = find_header(first_rows, resolver)[0]
    item_sheet = max(column_counts, key=column_counts.__getitem__)
    if not column_counts[item_sheet]:
        raise GpiqaError(f"{path} has no recognized header row; {resolver.header_remedy}")
    for sheet in workbook.worksheets:
        if sheet is not item_sheet and any(
            sum(not is_blank(cell) for cell in cells) >= MIN_ITEM_CELL_COUNT
            for cells in _iter_rows(sheet)
        ):
            raise GpiqaError(
                f"{path} has items on sheet {item_sheet.title!r} and another table on sheet "
                f"{sheet.title!r}; save each sheet of items as a separate file, with a header row"
            )
    return item_sheet


def _iter_rows(sheet: Any) -> Iterator[list[object]]:
    sheet.reset_dimensions()  # some writers declare too few rows
    return (list(map(_get_displayed_value, row)) for row in sheet.iter_rows())


def _iter_resolved_rows(path: Path, sheet: Any) -> Iterator[list[object]]:
    """Yield the rows of `sheet`, with formulas' saved values and with merged cells marked."""

    def iter_saved_rows() -> Generator[tuple[int, list[object]], None, None]:
        with _open_workbook(path, saved_values=True) as workbook:
            yield from enumerate(_iter_rows(workbook[sheet.title]), 1)

    pending_ranges = sorted(_read_merged_ranges(sheet), key=lambda cell_range: -cell_range.min_row)
    active_ranges: list[CellRange] = []
    # The generator opens the workbook again only if there is a formula.
    with contextlib.closing(iter_saved_rows()) as saved_rows:
        for row_number, cells in enumerate(_iter_rows(sheet), 1):
            if _FORMULA in cells:
                saved_cells = next(row for number, row in saved_rows if number == row_number)
                pairs = zip(cells, saved_cells, strict=True)
                cells = [cell if saved is None else saved for cell, saved in pairs]
            while pending_ranges and pending_ranges[-1].min_row < row_number:
                active_ranges.append(pending_ranges.pop())
            active_ranges = [merged for merged in active_ranges if merged.max_row >= row_number]
            if not all(map(is_blank, cells)):
                for merged in active_ranges:
                    index = merged.min_col - 1
                    if index < len(cells) and cells[index] is None:
                        cells[index] = _MERGED
            yield cells


def _read_merged_ranges(sheet: Any) -> list[CellRange]:
    """Parse the sheet's XML, because openpyxl's streaming mode omits merged ranges."""
    ranges = []

    def handle_element(name: str, attributes: dict[str, str]) -> None:
        if name.endswith("mergeCell"):
            ranges.append(CellRange(attributes["ref"]))

    parser = expat.ParserCreate()
    parser.StartElementHandler = handle_element
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return ranges


def _get_displayed_value(cell: Any) -> object:
    if cell.value is None:
        return None
    match cell.data_type:
        case "f":
            return _FORMULA
        case "e":
            return InvalidCell(f"shows the error {cell.value}; {RETYPE_REMEDY}")
        case "d":
            return InvalidCell(f"was converted to a date; {RETYPE_REMEDY}")
        case "b":
            return str(cell.value).upper()
        case "n":
            return _format_number(cell.value, cell.number_format)
    return unescape(cell.value)


def _format_number(value: float, number_format: str) -> object:
    if number_format in {"General", "@"}:
        return f"{value:.15g}"
    if match := re.fullmatch(r"(0+)(\.0+)?", number_format):
        rounded = Decimal(str(value)).quantize(Decimal(f"0{match[2] or ''}"), ROUND_HALF_UP)
        return f"{rounded:0{len(number_format)}f}"
    return InvalidCell(
        f"is a number in the locale-dependent format {number_format}; {RETYPE_REMEDY}"
    )
