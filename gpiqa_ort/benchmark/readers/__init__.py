"""One reader per file format. Each yields `tables.Row`s as it reads its source."""

from pathlib import Path

from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.readers.delimited import read_delimited
from gpiqa_ort.benchmark.readers.json_records import read_json_records
from gpiqa_ort.benchmark.readers.parquet import read_parquet
from gpiqa_ort.benchmark.tables import Rows
from gpiqa_ort.common.errors import GpiqaError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
RECORD_SUFFIXES = (*_JSON_SUFFIXES, ".parquet")  # formats that spreadsheets do not write
SUPPORTED_SUFFIXES = (".tsv", ".csv", ".xlsx", *RECORD_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (
    ".xls",
    ".xlsm",
    ".xlsb",
    ".ods",
    ".fods",
    ".numbers",
    ".arrow",
    ".feather",
)
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")


def is_unsupported_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED_SUFFIXES:
        return Path(path.stem).suffix.lower() in SUPPORTED_SUFFIXES
    return suffix in _UNSUPPORTED_SUFFIXES


def read_file(path: Path, resolver: ColumnResolver, verbatim: bool = False) -> Rows:
    """Select the reader by the suffix of `path`. The default is delimited text."""
    suffix = path.suffix.lower()
    if is_unsupported_table(path):
        raise GpiqaError(
            f"{path} is in an unsupported format; save it as .xlsx, or as uncompressed CSV, "
            "JSON Lines or Parquet"
        )
    if suffix == ".xlsx":
        from gpiqa_ort.benchmark.readers.xlsx import read_xlsx

        return read_xlsx(path, resolver)
    if suffix in _JSON_SUFFIXES:
        return read_json_records(path, resolver)
    if suffix == ".parquet":
        return read_parquet(path, resolver)
    return read_delimited(path, resolver, verbatim)
