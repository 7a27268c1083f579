"""Identifies a report's page and table files, so that only those are replaced or removed.

CSV and Markdown have no field for a marker, so a manifest beside the tables lists their digests.
"""

import base64
import html
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from gpiqa_ort.common.digests import compute_bytes_digest, compute_file_digest
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import atomic_file, resolve_output_path, write_json
from gpiqa_ort.common.paths import PathLike, sanitize_file_name
from gpiqa_ort.common.serialization import decode_json
from gpiqa_ort.report.page import GENERATOR_TAG
from gpiqa_ort.report.rows import GROUP_COLUMNS

_MANIFEST_NAME = ".gpiqa-tables.json"
_PAGE_HEADER_PATTERN = re.compile(
    rb"<!doctype html>(\s*<(html|head|meta)[^>]*>)*\s*" + re.escape(GENERATOR_TAG.encode())
)
_GROUPINGS = "|".join(map(sanitize_file_name, GROUP_COLUMNS.values()))
_TABLE_NAME_PATTERN = re.compile(
    rf"(summary|change-overall|latency|published|runs|text|(accuracy|change|latency)-by-({_GROUPINGS}))"
    r"\.(csv|md)"
)
_DOWNLOAD_URL_PATTERN = re.compile(r'href="data:text/[^;"]+;base64,([^"]*)"')


def resolve_page_path(path: PathLike) -> Path:
    """Resolve the output `path` of a page; raise if it is an existing file of another kind."""
    return resolve_output_path(path, _is_page, "gpiqa report")


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_PAGE_HEADER_PATTERN.match(file.read(1024)))


class TableDirectory:
    """A directory of table files. `page` is the report that they accompany."""

    def __init__(self, directory: Path, page: Path) -> None:
        self._directory, self._page_path = directory, page
        self._manifest_path = directory / _MANIFEST_NAME
        paths = directory.iterdir() if directory.exists() else ()
        self._table_names = [
            path.name for path in paths if _TABLE_NAME_PATTERN.fullmatch(path.name)
        ]
        if self._manifest_path.exists():
            recorded_digests = decode_json(
                list[tuple[str, str]], self._manifest_path.read_bytes(), self._manifest_path
            )
        else:  # gpiqa also wrote any table that the page embeds
            embedded_digests = _compute_download_digests(page) if self._table_names else []
            recorded_digests = [
                (name, digest) for name in self._table_names for digest in embedded_digests
            ]
        digests = {
            (path.name, compute_file_digest(path))
            for path in {directory / Path(name).name for name, _ in recorded_digests}
            if path.is_file()
        }
        self._owned_digests = dict(digests.intersection(recorded_digests))

    def validate_paths(self) -> None:
        """Raise if a file that gpiqa did not write has the name of any report table."""
        for name in self._table_names:
            self._resolve_table_path(name, None)

    def replace(self, tables: Mapping[str, bytes]) -> None:
        """Write `tables` (file name -> content), and remove earlier reports' unmodified tables."""
        targets = {
            name: self._resolve_table_path(name, content) for name, content in tables.items()
        }
        if self._page_path.resolve() in map(Path.resolve, targets.values()):
            raise GpiqaError(f"{self._page_path} is also the path of a table; choose another --out")
        digests = [(name, compute_bytes_digest(content)) for name, content in tables.items()]
        # Record the old and the new digests until all tables are written, to survive a crash.
        write_json(self._manifest_path, [*self._owned_digests.items(), *digests])
        for name, content in tables.items():
            with atomic_file(targets[name]) as temporary_file:
                temporary_file.write_bytes(content)
        self._remove_tables(self._owned_digests.keys() - tables.keys())
        write_json(self._manifest_path, digests)

    def clear(self) -> None:
        self._remove_tables(self._owned_digests)
        self._manifest_path.unlink(missing_ok=True)

    def _remove_tables(self, names: Collection[str]) -> None:
        for name in names:
            (self._directory / name).resolve().unlink(missing_ok=True)

    def _resolve_table_path(self, name: str, content: bytes | None) -> Path:
        def is_gpiqa_output(path: Path) -> bool:
            return name in self._owned_digests or (
                content is not None and compute_file_digest(path) == compute_bytes_digest(content)
            )

        return resolve_output_path(
            self._directory / name, is_gpiqa_output, "table as gpiqa wrote it"
        )


def _compute_download_digests(page: Path) -> list[str]:
    text = page.read_text("utf-8", "replace") if page.is_file() else ""
    return [
        compute_bytes_digest(base64.b64decode(html.unescape(url)))
        for url in _DOWNLOAD_URL_PATTERN.findall(text)
    ]
