"""The user's calibration text, which must not contain benchmark items."""

import re
from collections.abc import Sequence
from pathlib import Path

from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.discovery import is_item_file
from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.benchmark.overlap import TextHashes
from gpiqa_ort.benchmark.readers import is_unsupported_table
from gpiqa_ort.benchmark.sources import is_benchmark_file_name, load_cached_items, read_text_file
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.paths import PathLike

_BENCHMARK_NAME_PATTERN = re.compile(r"(?<![a-z])(global)?piqa(?![a-z])")
_REMEDY = "calibrate on text that is never scored: a document, or a table with only a text column"


class _TextColumnResolver(ColumnResolver):
    @property
    def header_remedy(self) -> str:
        return "name the column text"  # --column does not apply to calibration files


def load_calibration_texts(
    paths: Sequence[PathLike], scored_items: Sequence[Item] = ()
) -> list[str]:
    """Return the text of the files `paths`, in chunks.

    Raise if a file contains one of `scored_items`, or an item of a benchmark copy in the Hub cache.
    """
    texts_by_path = {reference: _read_texts(reference) for reference in paths}
    items = [*scored_items, *load_cached_items()] if paths else []
    for reference, texts in texts_by_path.items():
        if matches := list(TextHashes.from_texts(texts).find_items(items)):
            others = f" and {len(matches) - 1:,} more" * (len(matches) > 1)
            raise GpiqaError(
                f"{reference} contains {matches[0]}{others}, and calibrating on an item biases "
                "its score; remove those from the file"
            )
    return [text for texts in texts_by_path.values() for text in texts]


def _read_texts(reference: PathLike) -> list[str]:
    path = Path(reference).expanduser()
    if not path.is_file():
        raise GpiqaError(
            f"{str(reference)[:200]!r} is not a file; give each file as a --calibration"
        )
    if is_benchmark_file_name(path) or _BENCHMARK_NAME_PATTERN.search(path.name.lower()):
        raise GpiqaError(f"{path} has the name of a benchmark file; {_REMEDY}")
    if not is_unsupported_table(path) and is_item_file(path, ColumnResolver()):
        raise GpiqaError(f"{path} has the layout of multiple-choice items; {_REMEDY}")
    _, parsed = read_text_file(path, _TextColumnResolver({"text": "text"}))
    return [item.solutions[0] for item in parsed.items]
