"""Progress of an export on standard error. It is off until `set_progress_enabled` turns it on."""

import contextvars
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm  # type: ignore[import-untyped]

_Item = TypeVar("_Item")
_LOG_INTERVAL_SECONDS = 15
_BAR_FORMAT = "  {desc} {bar:20} {n}/{total}, {remaining} left"
_LINE_FORMAT = "  {desc}: {n}/{total}, {remaining} left"
_is_enabled = contextvars.ContextVar("is_progress_enabled", default=False)


def set_progress_enabled(is_enabled: bool) -> None:
    _is_enabled.set(is_enabled)


def report_stage(description: str) -> None:
    if _is_enabled.get():
        print(f"  {description}", file=sys.stderr)


def track_stage(description: str, items: Iterable[_Item], item_count: int) -> Iterator[_Item]:
    """Yield `items` after a stage line, with a bar on a terminal and a periodic line otherwise."""
    report_stage(description)
    if not _is_enabled.get():
        yield from items
    elif sys.stderr.isatty():
        yield from tqdm(items, description, item_count, leave=False, bar_format=_BAR_FORMAT)
    else:
        start_time = last_log_time = time.monotonic()
        for completed_count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - last_log_time >= _LOG_INTERVAL_SECONDS:
                line = tqdm.format_meter(
                    completed_count,
                    item_count,
                    now - start_time,
                    prefix=description,
                    bar_format=_LINE_FORMAT,
                )
                print(line, file=sys.stderr)
                last_log_time = now
