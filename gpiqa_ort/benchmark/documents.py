"""Unlabelled text: documents, split into chunks that do not depend on any model."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from gpiqa_ort.benchmark.columns import Columns
from gpiqa_ort.benchmark.readers.text import iter_text_chunks
from gpiqa_ort.benchmark.tables import Row, Rows

MAX_CHUNK_BYTES = 1024
# In order of preference: before a line break, before a space, before a UTF-8 character.
_BOUNDARY_PATTERNS = [
    re.compile(rb".*" + boundary, re.DOTALL)
    for boundary in (rb"\S(?=[ \t]*[\r\n])", rb"\S(?=\s)", rb"(?=[^\x80-\xbf])")
]


def read_document(path: Path) -> Rows:
    """Yield the content of a plain text file as one row. Line endings become line feeds."""
    text = io.StringIO("".join(iter_text_chunks(path)), newline=None).read()
    yield Row(1, Columns(text=0), [text])


def split_document(text: str) -> Iterator[str]:
    """Yield chunks of at most MAX_CHUNK_BYTES whose concatenation is `text`.

    Whitespace at a boundary starts the next chunk, as it starts a token in most tokenizers.
    """
    content, start = text.encode(), 0
    while (remaining_size := len(content) - start) > MAX_CHUNK_BYTES:
        # The last two chunks share the remainder, so that neither is too short to have context.
        max_size = min(MAX_CHUNK_BYTES, 2 * remaining_size // 3)
        matches = (
            pattern.match(content, start + max_size // 2, start + max_size + 1)
            for pattern in _BOUNDARY_PATTERNS
        )
        end = next(filter(None, matches)).end()
        yield content[start:end].decode()
        start = end
    yield content[start:].decode()
