"""Reader for delimited text: TSV, CSV and Excel's Unicode text."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpiqa_ort.benchmark.columns import ColumnResolver, Columns
from gpiqa_ort.benchmark.readers.text import detect_encoding, iter_text_chunks
from gpiqa_ort.benchmark.tables import (
    HEADER_SEARCH_ROW_COUNT,
    MAX_CELL_CHARACTERS,
    MAX_FILE_BYTES,
    MIN_ITEM_CELL_COUNT,
    Rows,
    find_header,
    iter_table_rows,
    resembles_item,
)
from gpiqa_ort.common.errors import GpiqaError

_DELIMITERS = "\t,;|"
_QUOTE_REMEDY = "enclose the whole cell in quotes and double each quote inside it"


def read_delimited(path: Path, resolver: ColumnResolver, verbatim: bool = False) -> Rows:
    """`verbatim` reads as the benchmark's own loader does: no normalization and no quote checks."""
    # A file whose line endings were converted to CRLF has them inside its cells too.
    converts_crlf = not _has_bare_line_feed(path) and not verbatim
    samples = _sample_rows(path)
    delimiter = max(samples, key=lambda delimiter: find_header(samples[delimiter], resolver)[0])
    column_count, header_index = find_header(samples[delimiter], resolver)
    if not column_count:
        raise GpiqaError(f"{path} has no recognized header row; {resolver.header_remedy}")
    header = samples[delimiter][header_index]
    columns = resolver.resolve(f"{path}, row {header_index + 1}", header)

    # If a space follows every delimiter in the header and the first item, it is not cell text.
    first_rows = [cells for cells in samples[delimiter][header_index:] if len(cells) > 1][:2]
    skips_space = (
        not verbatim
        and len(header) > 1
        and all(cell[:1] == " " for row in first_rows for cell in row[1:])
    )

    def iter_body_rows(lines: Iterable[str]) -> Iterator[list[str]]:
        row_lines: list[str] = []  # the physical lines of the current row

        def iter_lines() -> Iterator[str]:
            for line in itertools.islice(lines, header_index + 1, None):
                row_lines.append(line)
                yield line.replace("\r\n", "\n") if converts_crlf else line

        row_number = header_index + 2
        # The limit is global to the process. A document may be as long as its file.
        original_field_limit = csv.field_size_limit()
        if columns.text is not None:
            csv.field_size_limit(MAX_FILE_BYTES)
        try:
            for cells in csv.reader(
                iter_lines(), delimiter=delimiter, strict=not verbatim, skipinitialspace=skips_space
            ):
                if len(row_lines) > 1 and not verbatim:
                    lines_as_rows = (line.split(delimiter) for line in row_lines)
                    if _count_complete_rows(lines_as_rows, columns, len(header)) > 1:
                        raise GpiqaError(
                            f"{path}, row {row_number}: a quote is not closed in this row, so "
                            f"{len(row_lines)} rows would be read as one; {_QUOTE_REMEDY}"
                        )
                row_lines.clear()
                yield cells
                row_number += 1
        except csv.Error as error:
            cause = "a quote is not closed, or text follows its closing quote"
            if "field limit" in str(error):
                cause = f"a cell is over {MAX_CELL_CHARACTERS:,} characters, or {cause}"
            raise GpiqaError(f"{path}, row {row_number}: {cause}; {_QUOTE_REMEDY}") from error
        finally:
            csv.field_size_limit(original_field_limit)

    with path.open(encoding=detect_encoding(path), newline="") as file:
        table = itertools.chain(samples[delimiter][: header_index + 1], iter_body_rows(file))
        yield from iter_table_rows(str(path), table, resolver)


def has_item_header(path: Path, resolver: ColumnResolver) -> bool:
    samples = _sample_rows(path).values()
    return any(find_header(rows, resolver)[0] >= MIN_ITEM_CELL_COUNT for rows in samples)


def is_delimited_table(path: Path, resolver: ColumnResolver) -> bool:
    """Return whether a text file has an item header, or is mostly rows of equal width."""
    for delimiter, rows in _sample_rows(path).items():
        # Prose has punctuation too, but follows it with a space.
        widths = Counter(
            len(row)
            for row in rows
            if len(row) > MIN_ITEM_CELL_COUNT
            and (delimiter == "\t" or not any(cell[:1] == " " for cell in row))
            and all(row[:MIN_ITEM_CELL_COUNT])
        )
        if 2 * max(widths.values(), default=0) > sum(map(bool, rows)):
            return True
    return has_item_header(path, resolver)


def _has_bare_line_feed(path: Path) -> bool:
    """Scan all of `path`, which also validates its size and its encoding."""
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=False)
    for chunk in iter_text_chunks(path):
        newline_decoder.decode(chunk)
    newlines = newline_decoder.newlines
    return "\n" in (newlines if isinstance(newlines, tuple) else [newlines])


def _sample_rows(path: Path) -> dict[str, list[list[str]]]:
    """Split each of the first lines of `path` with each candidate delimiter."""
    with path.open(encoding=detect_encoding(path), errors="replace", newline="") as file:
        sample = io.StringIO(file.read(MAX_CELL_CHARACTERS), newline="")
    lines = list(itertools.islice(sample, HEADER_SEARCH_ROW_COUNT))
    return {
        delimiter: [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
        for delimiter in _DELIMITERS
    }


def _count_complete_rows(rows: Iterable[Sequence[str]], columns: Columns, width: int) -> int:
    """Count the `rows` that are items by themselves. Text may contain unquoted delimiters."""
    if columns.label is None:  # the length of the labels file checks the item count
        return 0
    return sum(
        resembles_item(cells, columns) or resembles_item(cells[-width:], columns) for cells in rows
    )
