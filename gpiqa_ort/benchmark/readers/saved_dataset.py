"""Reader for a directory that `datasets` wrote with `save_to_disk`."""

from pathlib import Path

from gpiqa_ort.benchmark.columns import ColumnResolver
from gpiqa_ort.benchmark.readers.python_objects import read_python_object
from gpiqa_ort.benchmark.tables import Rows, validate_file_size
from gpiqa_ort.common.errors import GpiqaError, get_first_line


def is_saved_dataset(directory: Path) -> bool:
    return (directory / "state.json").exists() or (directory / "dataset_dict.json").exists()


def read_saved_dataset(directory: Path, resolver: ColumnResolver) -> Rows:
    import datasets

    validate_file_size(directory, sum(file.stat().st_size for file in directory.rglob("*.arrow")))
    try:
        dataset = datasets.load_from_disk(str(directory))
    except Exception as error:  # `datasets` propagates the errors of its JSON and Arrow readers
        raise GpiqaError(
            f"{directory} is not a readable data set ({get_first_line(error)})"
        ) from error
    return read_python_object(str(directory), dataset, resolver)
