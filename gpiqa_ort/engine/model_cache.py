"""Cache entries that are derived from a model's weights."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import onnxruntime

from gpiqa_ort.common.cache import compute_code_digest, ensure_cache_entry
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import write_json
from gpiqa_ort.model.directory import ModelDirectory

MODEL_NAME_FILE = "model_name.json"  # shown by `gpiqa cache`
_SOURCE_PATTERNS = ("kernels/*.py", "model/**/*.py", "graph/**/*.py", "engine/**/*.py")
_DISTRIBUTION_PREFIXES = ("onnx-", "onnx_ir-", "onnx_weekly-", "numpy-")


def get_model_cache_entry(
    kind: str, model: ModelDirectory, build: Callable[[Path], object], *extra_key_parts: str
) -> Path:
    """Return the cache directory of `kind` for `model`; `build` fills it on a cache miss.

    The entry is committed only if `build` read the weights that the key names.
    """

    def build_and_verify(directory: Path) -> None:
        with verify_weights_unchanged(model):
            build(directory)
        write_json(directory / MODEL_NAME_FILE, {"name": model.name})

    key_parts = [
        model.weights_digest,
        repr(model.config),
        compute_code_digest(*_SOURCE_PATTERNS),
        onnxruntime.__version__,
        *_list_distributions(),
        *extra_key_parts,
    ]
    return ensure_cache_entry(kind, compute_json_digest(key_parts), build_and_verify)


@contextlib.contextmanager
def verify_weights_unchanged(model: ModelDirectory) -> Iterator[None]:
    """Raise GpiqaError unless the weight files match `model.weights_digest` throughout the block.

    The digest alone misses a file that is replaced and then restored; its ctime does not.
    """
    _ = model.weights_digest  # computed on first access, which must precede the block
    initial_stats = _stat_weight_files(model)
    yield
    model.require_unchanged()
    if _stat_weight_files(model) != initial_stats:
        raise GpiqaError(
            f"the weights of {model.name} changed while they were being read; run the command again"
        )


def _stat_weight_files(model: ModelDirectory) -> list[tuple[int, int, int]]:
    stats = (stat for path in model.weight_files for stat in (path.stat(), path.lstat()))
    return [(stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _list_distributions() -> list[str]:
    """Return the versioned metadata directory names of the libraries that rewrite graphs.

    Importing these libraries, or importlib.metadata, would add 30 ms or more to start-up.
    """
    names = {path.name for entry in sys.path for path in Path(entry).glob("[no]*.*-info")}
    return sorted(name for name in names if name.startswith(_DISTRIBUTION_PREFIXES))
