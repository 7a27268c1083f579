"""Reading and encoding JSON."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpiqa_ort.common.errors import GpiqaError, get_first_line

Json = dict[str, Any]
Schema = TypeVar("Schema")


def read_json(path: Path) -> Json:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GpiqaError(
            f"{path} is not valid JSON ({get_first_line(error)}); replace it"
        ) from error
    if not isinstance(value, dict):
        raise GpiqaError(f"{path} must contain a JSON object; replace it")
    return value


def decode_json(schema: type[Schema], content: bytes, location: object) -> Schema:
    """Decode `content` and validate it against `schema`. `location` names it in errors."""
    try:
        return msgspec.json.decode(content, type=schema)
    except (ValueError, RecursionError) as error:
        raise GpiqaError(f"{location} is corrupt ({get_first_line(error)}); restore it") from error


class _VersionHeader(msgspec.Struct):
    format_version: int


def require_format_version(content: bytes, max_version: int, location: object) -> None:
    version = decode_json(_VersionHeader, content, location).format_version
    if not 1 <= version <= max_version:
        raise GpiqaError(
            f"{location} has format version {version}, and this release reads "
            f"up to {max_version}; upgrade gpiqa"
        )


def encode_json_line(value: object) -> bytes:
    line = msgspec.json.encode(value)
    for separator in "\x85\u2028\u2029":  # some readers split lines at these
        line = line.replace(separator.encode(), rb"\u%04x" % ord(separator))
    return line + b"\n"


def read_optional_json(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}
