"""Reader for JSON Lines, a JSON array of objects, or an object that contains one such array."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.readers.text import iter_text_chunks
from gpiqa_ort.benchmark.tables import Rows, iter_record_rows
from gpiqa_ort.common.errors import GpiqaError, get_first_line

_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)  # 5.00 stays 5.00
_NON_WHITESPACE = re.compile(r"[^ \t\n\r]")


def read_json_records(path: Path, resolver: ColumnResolver) -> Rows:
    with contextlib.closing(iter_text_chunks(path)) as chunks:
        stream = _JsonStream(path, chunks)
        records: Iterator[tuple[int, object]]
        if stream.peek_character() == "[":
            records = enumerate(stream.iter_array(), 1)
        else:
            records = _unwrap_records(stream.iter_values(), resolver)
        yield from iter_record_rows(str(path), records, resolver)


def _unwrap_records(
    values: Iterator[tuple[int, object]], resolver: ColumnResolver
) -> Iterator[tuple[int, object]]:
    """Return `values`, unless it is a single object whose only array of objects has the items."""
    first_values = list(itertools.islice(values, 2))
    match first_values:
        case [(_, dict(wrapper))]:
            arrays = [
                array
                for array in wrapper.values()
                if isinstance(array, list) and any(isinstance(value, dict) for value in array)
            ]
            if len(arrays) == 1:
                with contextlib.suppress(GpiqaError):  # the object is not an item itself
                    if resolver.resolve("", list(wrapper)).text is None:
                        return iter(first_values)
                return enumerate(arrays[0], 1)
    return itertools.chain(first_values, values)


class _JsonStream:
    """Decodes consecutive JSON values, buffering about one value at a time."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._buffer, self._offset, self._line_number = "", 0, 1

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            self._advance_offset(len(self._buffer))
            if not self._extend_buffer():
                return ""
        self._advance_offset(match.start())
        return match[0]

    def iter_values(self) -> Iterator[tuple[int, object]]:
        """Yield each top-level value with the number of its first line."""
        while self.peek_character():
            yield self._line_number, self._decode_value()

    def iter_array(self) -> Iterator[object]:
        """Yield the elements of the array that makes up the file."""
        self._consume_character("[")
        while self.peek_character() != "]":
            yield self._decode_value()
            if self.peek_character() != "]":
                self._consume_character(",")
        self._consume_character("]")
        if self.peek_character():
            raise self._create_error("text follows the array")

    def _consume_character(self, expected: str) -> None:
        if self.peek_character() != expected:
            raise self._create_error(f"expected {expected!r}")
        self._advance_offset(self._offset + 1)

    def _decode_value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                if not self._extend_buffer():  # otherwise the value may only be incomplete
                    self._advance_offset(error.pos)
                    raise self._create_error(error.msg) from error
            except RecursionError as error:
                raise self._create_error(get_first_line(error)) from error
            else:
                self._advance_offset(end)
                return value

    def _advance_offset(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _extend_buffer(self) -> bool:
        """Double the unread text, so that retries take linear time. Return False at the end."""
        pieces = [self._buffer[self._offset :]]
        added_length = 0
        while added_length <= len(pieces[0]) and (chunk := next(self._chunks, None)) is not None:
            pieces.append(chunk)
            added_length += len(chunk)
        if added_length:
            self._buffer, self._offset = "".join(pieces), 0
        return added_length > 0

    def _create_error(self, cause: str) -> GpiqaError:
        return GpiqaError(f"{self._path}, row {self._line_number}: not valid JSON ({cause})")
