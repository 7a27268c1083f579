"""Content digests (XXH3-128)."""

import json
from pathlib import Path

import xxhash

_CANONICAL_ENCODER = json.JSONEncoder(sort_keys=True)


def compute_file_digest(path: Path) -> str:
    """Hash the content of `path`.

    It is never memoized, since size and mtime can survive an edit.
    """
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while byte_count := file.readinto(buffer):
            digest.update(buffer[:byte_count])
    return digest.hexdigest()


def compute_bytes_digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def compute_json_digest(value: object) -> str:
    return compute_bytes_digest(_CANONICAL_ENCODER.encode(value).encode())
