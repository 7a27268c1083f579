"""The `cache` command: show the cache's size, and prune it."""

import contextlib
from datetime import UTC, datetime

from gpiqa_ort.bundles.archive import MANIFEST_FILE
from gpiqa_ort.common.cache_storage import (
    CacheEntry,
    compute_default_limit,
    get_cache_root,
    get_total_bytes,
    list_cache_entries,
    parse_cache_limit,
    prune_cache,
)
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.machine import parse_size
from gpiqa_ort.common.serialization import Json, read_optional_json
from gpiqa_ort.engine.model_cache import MODEL_NAME_FILE
from gpiqa_ort.model.directory import EXPORT_RECORD


def cache(*, prune: bool = False, max_size: str | int | None = None, clear: bool = False) -> Json:
    """Return the cache's size by kind and by entry, most recently used first.

    `prune` first removes the least recently used entries that exceed the size limit. `max_size`
    prunes to that size instead, and `clear` to nothing. Entries in use are never removed.
    """
    if clear and max_size is not None:
        raise GpiqaError("--clear and --max-size conflict; give only one of them")
    root = get_cache_root()
    limit_bytes = parse_cache_limit() or compute_default_limit(root, list_cache_entries(root))
    target_bytes = 0 if clear else limit_bytes if prune else None
    if max_size is not None:
        target_bytes = parse_size(max_size, "max-size")
    removed_entries = [] if target_bytes is None else prune_cache(root, target_bytes)

    entries = list_cache_entries(root)[::-1]
    entries_by_kind: dict[str, list[CacheEntry]] = {}
    for entry in entries:
        entries_by_kind.setdefault(entry.directory.parent.name, []).append(entry)
    return {
        "folder": str(root),
        **_summarize_entries(entries),
        "limit_bytes": limit_bytes,
        "target_bytes": target_bytes,
        "removed": _summarize_entries(removed_entries),
        "kinds": {kind: _summarize_entries(group) for kind, group in entries_by_kind.items()},
        "entries": list(map(_describe_entry, entries)),
    }


def _summarize_entries(entries: list[CacheEntry]) -> Json:
    return {"entry_count": len(entries), "size_bytes": get_total_bytes(entries)}


def _describe_entry(entry: CacheEntry) -> Json:
    return {
        "kind": entry.directory.parent.name,
        "key": entry.directory.name,
        "model": _find_model_name(entry),
        "size_bytes": entry.size_bytes,
        "last_used": datetime.fromtimestamp(entry.last_use_time, UTC).isoformat("T", "seconds"),
    }


def _find_model_name(entry: CacheEntry) -> str | None:
    with contextlib.suppress(OSError, GpiqaError, KeyError, TypeError):
        if record := read_optional_json(entry.directory / EXPORT_RECORD):
            return f"{record['source']} ({record['precision']})"
        if manifest := read_optional_json(entry.directory / MANIFEST_FILE):
            return ", ".join(model["name"] for model in manifest["models"])
        return str(read_optional_json(entry.directory / MODEL_NAME_FILE)["name"])
    return None
