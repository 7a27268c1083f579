"""Validation of paths and file names."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from gpiqa_ort.common.errors import GpiqaError

PathLike = str | os.PathLike[str]


def escape_undecodable(text: PathLike) -> str:
    """Return `text` with the bytes of a file name that are not UTF-8 as escapes, such as \\xe9."""
    return os.fspath(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def require_utf8_path(path: Path, remedy: str = "rename it") -> None:
    """Raise unless `path` is valid UTF-8, which ONNX Runtime and tokenizers require."""
    for absolute in (path.absolute(), path.resolve()):
        if (escaped := escape_undecodable(absolute)) != str(absolute):
            raise GpiqaError(
                f"the path {escaped} is not valid UTF-8, which ONNX Runtime requires; {remedy}"
            )


def sanitize_file_name(text: str) -> str:
    """Convert `text` to a portable ASCII file name of at most 80 characters."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip(".-")[:80] or "unnamed"


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append a numeric suffix to each duplicate in `names`, compared case-insensitively."""
    unique_names: dict[str, str] = {}
    for name in names:
        candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        unique_name = next(
            candidate for candidate in candidates if candidate.lower() not in unique_names
        )
        unique_names[unique_name.lower()] = unique_name
    return list(unique_names.values())


def is_path_traversal(name: str) -> bool:
    path = PureWindowsPath(name)  # parses both separators, and drive letters
    return bool(path.anchor) or ".." in path.parts or not path.parts or "\0" in name


def to_path_list(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    path_list = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not path_list:
        raise GpiqaError("the list of paths is empty; give at least one path")
    return path_list
