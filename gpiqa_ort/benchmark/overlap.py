"""Finding items in a text of which only hashes are stored. docs/formats.md has the file format.

A text is normalized to its letters, and the n-gram at every `_STRIDE`-th offset is hashed. A span
of an item is looked up at each of the `_STRIDE` alignments, so it is found at any offset.
"""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.common.errors import GpiqaError

# The stored format depends on these.
_NGRAM_LENGTH = 12
_STRIDE = 6
_WIDE_CHARACTER_LENGTH = 3  # a Chinese, Japanese or Korean character counts as this many letters
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HASH_DTYPE = np.dtype("<u4")

# The shortest span with two n-grams at every alignment. One alone could be a hash collision.
_MIN_SPAN_LENGTH = _NGRAM_LENGTH + 2 * _STRIDE - 1
_MIN_SOLUTION_LENGTH = 30  # a shorter solution, without its prompt, may be a common phrase
_PARTIAL_MATCH = b"\1" * 9  # consecutive n-grams that cover 60 letters of a longer span
_ITEMS_PER_BATCH = 1024


class _NormalizationTable(dict[int, str]):
    """A `str.translate` table that keeps letters, marks and digits, and repeats wide ones."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        is_kept = unicodedata.category(character)[0] in "LMN"
        is_wide = unicodedata.east_asian_width(character) == "W"
        self[code_point] = character * is_kept * (_WIDE_CHARACTER_LENGTH if is_wide else 1)
        return self[code_point]


_NORMALIZATION_TABLE = _NormalizationTable()


class TextHashes(msgspec.Struct, frozen=True):
    values: NDArray[np.uint32]  # sorted

    @staticmethod
    def from_texts(texts: Iterable[str]) -> "TextHashes":
        """Hash the concatenation of `texts`, so that an item may span two of them."""
        return TextHashes(np.unique(_hash_ngrams("".join(map(_normalize_text, texts)), _STRIDE)))

    @staticmethod
    def from_file(path: Path) -> "TextHashes":
        content = path.read_bytes()
        if len(content) % _HASH_DTYPE.itemsize:
            raise GpiqaError(f"{path} is truncated; copy it again, or export the model again")
        return TextHashes(np.sort(np.frombuffer(content, _HASH_DTYPE)))

    def to_bytes(self) -> bytes:
        return self.values.astype(_HASH_DTYPE).tobytes()

    def find_items(self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield the `items` whose prompt or solution is in the text."""
        for start in range(0, len(items) if len(self.values) else 0, _ITEMS_PER_BATCH):
            batch = items[start : start + _ITEMS_PER_BATCH]
            spans = [(item, span) for item in batch for span in _iter_spans(item)]
            hashes = _hash_ngrams("".join(span for _, span in spans), 1)
            indices = np.searchsorted(self.values, hashes) % len(self.values)
            hits = (self.values[indices] == hashes).tobytes()
            offsets = itertools.accumulate((len(span) for _, span in spans), initial=0)
            yield from dict.fromkeys(
                item
                for (item, span), offset in zip(spans, offsets, strict=False)
                if _is_match(hits[offset : offset + len(span) - _NGRAM_LENGTH + 1])
            )


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_NORMALIZATION_TABLE)


def _hash_ngrams(text: str, stride: int) -> NDArray[np.uint32]:
    """Return a polynomial hash of the n-gram at every `stride`-th offset of `text`."""
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    count = max(0, (len(code_points) - _NGRAM_LENGTH) // stride + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(_NGRAM_LENGTH):
        hashes += code_points[offset::stride][:count]
        hashes *= _HASH_MULTIPLIER
    return (hashes >> np.uint64(32)).astype(np.uint32)


def _iter_spans(item: Item) -> Iterator[str]:
    """Yield each long field of `item`. Two short ones, a prompt and a solution, are joined."""
    prompt, *solutions = map(_normalize_text, (item.prompt, *item.solutions))
    if has_long_prompt := len(prompt) >= _MIN_SPAN_LENGTH:
        yield prompt
    for solution in solutions:
        if len(solution) >= _MIN_SOLUTION_LENGTH:
            yield solution
        elif not has_long_prompt and len(prompt + solution) >= _MIN_SPAN_LENGTH:
            yield prompt + solution


def _is_match(hits: bytes) -> bool:
    """`hits` has one byte for each n-gram of a span: 1 if the text has its hash, else 0."""
    alignments = (hits[offset::_STRIDE] for offset in range(_STRIDE))
    return 1 in hits and any(0 not in row or _PARTIAL_MATCH in row for row in alignments)
