"""Resolve a directory or a Hub id to a checkpoint or an ONNX model."""

import importlib.util
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from gpiqa_ort.common.digests import compute_file_digest
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.hub import open_snapshot
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.model.checkpoint import (
    Checkpoint,
    Download,
    has_checkpoint,
    is_weight_file,
    open_checkpoint,
)
from gpiqa_ort.model.directory import ModelDirectory, open_graph, select_metadata_files
from gpiqa_ort.model.embedding_graph import list_embedding_files
from gpiqa_ort.model.graph_info import get_graph_info
from gpiqa_ort.model.tokenizer import TOKENIZER_FILES

_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DEFAULT_STEMS = ("model", "decoder_model_merged", "decoder_model")
_MAX_DIRECTORY_DEPTH = 2  # as in cpu_and_mobile/cpu-int4-rtn-block-32/model.onnx
_OFFLINE_REMEDY = (
    "run `gpiqa export` or `gpiqa bundle` on a connected machine and copy the result, or give "
    "the path of a directory that contains the model"
)

logger = logging.getLogger(__name__)


class Repository(msgspec.Struct, frozen=True):
    """A local directory or a Hub snapshot."""

    name: str
    file_names: list[str]
    download: Download
    commit: str | None = None  # None for a local directory

    def open_checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.name, self.file_names, self.download, self.commit)

    def open_onnx(self, onnx_file: str | None, tokenizer: Path | None) -> ModelDirectory:
        graph_name = PurePosixPath(select_graph(self.name, self.file_names, onnx_file))
        if not onnx_file:
            self._reject_checkpoint_weights(graph_name)
        names = [
            str(parent / name)
            for parent in graph_name.parents
            for name in select_metadata_files(self._list_directory(parent))
        ]
        embedding_names = (
            str(graph_name.parent / name) for name in list_embedding_files(graph_name)
        )
        names += [name for name in embedding_names if name in self.file_names][:1]
        root = self.download([str(graph_name), *names]).absolute()
        graph = root / graph_name
        if self.commit is None:
            return open_graph(graph, root, tokenizer=tokenizer)
        data_files = get_graph_info(graph, compute_file_digest(graph)).data_files
        data_names = (str(graph_name.parent / name) for name in data_files)
        self.download([name for name in data_names if name in self.file_names])
        origin = {"source": self.name, "commit": self.commit}
        return open_graph(graph, root, self.name, origin, tokenizer)

    def _reject_checkpoint_weights(self, graph_name: PurePosixPath) -> None:
        """Raise if a directory above the graph has weights, which the graph may predate."""
        for parent in graph_name.parents:
            for name in filter(is_weight_file, sorted(self._list_directory(parent))):
                raise GpiqaError(
                    f"{self.name} has both {parent / name} and {graph_name}, which may be older; "
                    "give the directory of a complete checkpoint, with any adapter merged, or "
                    f"add --onnx-file {graph_name}"
                )

    def _list_directory(self, directory: PurePosixPath) -> list[str]:
        paths = map(PurePosixPath, self.file_names)
        return [path.name for path in paths if path.parent == directory]


def open_repository(model: PathLike) -> Repository:
    path = Path(model).expanduser()
    if path.exists():
        return Repository(path.resolve().name, _list_files(path), lambda names: path)
    name = _require_hub_id(model)
    try:
        snapshot = open_snapshot(name, "model", None, _OFFLINE_REMEDY)
    except GpiqaError as error:
        if "/" in name:
            raise
        raise GpiqaError(f"there is no directory {name} here, and {error}") from error
    return Repository(name, snapshot.file_names, snapshot.download, snapshot.commit)


def open_source(
    model: PathLike, onnx_file: str | None = None, tokenizer: Path | None = None
) -> Checkpoint | ModelDirectory:
    """Open `model`, a path or a Hub id.

    A checkpoint takes precedence over ONNX files beside it, which may predate its weights.
    """
    if (path := Path(model).expanduser()).is_file():
        if onnx_file and not matches_graph(path.absolute().as_posix(), onnx_file):
            raise GpiqaError(
                f"{model} is a file that --onnx-file {onnx_file} does not match; give its "
                "directory, or omit --onnx-file"
            )
        return open_graph(path, tokenizer=tokenizer)
    repository = open_repository(model)
    has_graphs = any(name.endswith(".onnx") for name in repository.file_names)
    if not has_checkpoint(repository.file_names) or (onnx_file and has_graphs):
        return repository.open_onnx(onnx_file, tokenizer)
    if has_graphs:
        if not importlib.util.find_spec("optimum"):
            raise GpiqaError(
                f"{model} has both a checkpoint and ONNX files; install 'gpiqa_ort[export]' to "
                "score the checkpoint, or select an ONNX file with --onnx-file"
            )
        logger.info("using the checkpoint in %s; --onnx-file selects an ONNX file instead", model)
    return repository.open_checkpoint()


def find_tokenizer_directory(tokenizer: PathLike) -> Path:
    """Return the directory of `tokenizer`: a tokenizer.json, its directory, or a Hub id."""
    path = Path(tokenizer).expanduser()
    repository = open_repository(path.parent if path.name == "tokenizer.json" else tokenizer)
    if "tokenizer.json" not in repository.file_names:
        raise GpiqaError(
            f"--tokenizer must be a tokenizer.json, or a directory or Hub id with one; got "
            f"{tokenizer}"
        )
    names = [
        name for name in select_metadata_files(repository.file_names) if name.startswith("chat_")
    ]
    names += [name for name in TOKENIZER_FILES if name in repository.file_names]
    return repository.download(names).absolute()


def select_graph(source: str, file_names: Sequence[str], onnx_file: str | None) -> str:
    """Return the entry of `file_names` that `onnx_file` selects.

    `onnx_file` is a path, a file name, a subdirectory, or a variant such as `q4`.
    """
    names = sorted(name for name in file_names if name.endswith(".onnx"))
    if not names:
        raise GpiqaError(f"{source} has no .onnx file and no checkpoint; check the name")
    if onnx_file:
        query = _normalize_query(onnx_file)
        stems = [query, *(f"{stem}_{query}" for stem in _DEFAULT_STEMS)]
        matches = [name for name in names if matches_graph(name, onnx_file)]
    else:
        stems = list(_DEFAULT_STEMS)
        matches = [name for name in names if "/" not in name.removeprefix("onnx/")] or names
    for stem in stems:
        for name in (f"{stem}.onnx", f"onnx/{stem}.onnx"):
            if name in names:
                return name
    if len(matches) == 1:
        return matches[0]
    problem = "has several ONNX files" if matches else f"has no ONNX file {onnx_file!r}"
    raise GpiqaError(
        f"{source} {problem}; choose with --onnx-file from: {', '.join(matches or names)}"
    )


def matches_graph(graph_name: str, onnx_file: str) -> bool:
    """Return whether `onnx_file` is a path, name, subdirectory or variant of `graph_name`."""
    query = re.escape(_normalize_query(onnx_file))
    return bool(re.search(rf"(^|/){query}(/|\.onnx$)|_{query}\.onnx$", graph_name))


def _normalize_query(onnx_file: str) -> str:
    return PurePosixPath(onnx_file).as_posix().removesuffix(".onnx")


def _list_files(root: Path) -> list[str]:
    names: list[str] = []
    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        relative = Path(directory).relative_to(root)
        is_deepest = len(relative.parts) == _MAX_DIRECTORY_DEPTH
        subdirectories[:] = (
            [] if is_deepest else [name for name in subdirectories if name[0] != "."]
        )
        names += ((relative / name).as_posix() for name in file_names)
    return names


def _require_hub_id(model: PathLike) -> str:
    """Reject a `model` that is not on disk and can only be a mistyped path."""
    path = Path(model)
    has_local_parent = len(path.parts) > 1 and path.parent.is_dir()
    is_file_name = path.suffix in {".onnx", ".zip"}
    if (
        not isinstance(model, str)
        or not _HUB_ID_PATTERN.fullmatch(model)
        or has_local_parent
        or is_file_name
    ):
        raise GpiqaError(f"{model} does not exist; give a path or a Hub id")
    return model
