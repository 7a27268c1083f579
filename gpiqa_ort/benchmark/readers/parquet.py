"""Reader for Parquet files."""

from pathlib import Path

from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.tables import (
    MIN_ITEM_CELL_COUNT,
    Rows,
    iter_record_rows,
    validate_file_size,
)
from gpiqa_ort.common.errors import GpiqaError, get_first_line

_BATCH_ROW_COUNT = 1024


def read_parquet(path: Path, resolver: ColumnResolver) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file) as parquet_file:
            row_groups = map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups))
            validate_file_size(path, sum(row_group.total_byte_size for row_group in row_groups))
            header = parquet_file.schema_arrow.names
            # Other columns may be large, or of a type that has no Python equivalent.
            names = [name for name in header if resolver.find_item_columns([name])]
            if len(names) < MIN_ITEM_CELL_COUNT and not resolver.is_text_header(header):
                names = header  # so that the error for a missing column lists them all
            batches = parquet_file.iter_batches(_BATCH_ROW_COUNT, columns=names, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            yield from iter_record_rows(str(path), enumerate(records, 1), resolver)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise GpiqaError(f"{path} is not readable Parquet ({get_first_line(error)})") from error
