"""Reader for Python objects: `datasets` objects, pandas DataFrames and iterables of mappings."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.tables import Rows, iter_record_rows
from gpiqa_ort.common.errors import GpiqaError


def read_python_object(location: str, data: Any, resolver: ColumnResolver) -> Rows:
    """A mapping, such as a `DatasetDict`, must have a test split or a single split."""
    if isinstance(data, Mapping):
        if "test" not in data and len(data) != 1:
            raise GpiqaError(
                f"{location} has no test split; give one of {', '.join(map(str, data))}"
            )
        data = data["test" if "test" in data else next(iter(data))]
    pandas = sys.modules.get("pandas")  # slow to import, and loaded if `data` is a DataFrame
    if pandas and isinstance(data, pandas.DataFrame):
        data = _iter_data_frame_records(location, data, resolver)
    if not isinstance(data, Iterable):
        raise GpiqaError(
            f"{location} is of type {type(data).__name__}; give a path, a Dataset, a DataFrame "
            "or a list of dicts"
        )
    return iter_record_rows(location, enumerate(data, 1), resolver)


def _iter_data_frame_records(
    location: str, frame: Any, resolver: ColumnResolver
) -> Iterable[Mapping[object, object]]:
    index_names = [name for name in frame.index.names if name and name not in frame.columns]
    if index_names:  # a named index, as `set_index("language")` makes, is a column
        frame = frame.reset_index(index_names)
    header = list(frame.columns)
    resolver.resolve(location, header)  # a dict would merge duplicate columns
    for cells in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield dict(zip(header, cells, strict=True))
