"""Incremental decoding of text files."""

import codecs
import json
from collections.abc import Generator
from pathlib import Path

from gpiqa_ort.benchmark.tables import validate_file_size
from gpiqa_ort.common.errors import GpiqaError

_CHUNK_BYTES = 1 << 16


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def iter_text_chunks(path: Path) -> Generator[str, None, None]:
    """Yield the text of `path`. A decoding error names its row."""
    validate_file_size(path, path.stat().st_size)
    decoder = codecs.getincrementaldecoder(detect_encoding(path))()
    row_number = 1
    with path.open("rb") as file:
        try:
            while data := file.read(_CHUNK_BYTES):
                text = decoder.decode(data)
                row_number += text.count("\n")
                yield text
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            row_number += error.object.count(b"\n", 0, error.start)
            raise GpiqaError(
                f"{path}, row {row_number}: the text is not UTF-8, and a legacy code page cannot "
                'be detected; save it as "CSV UTF-8" or as .xlsx'
            ) from error
