"""Progress on standard error: a bar if it is a terminal, otherwise a periodic log line."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

_LOG_INTERVAL_SECONDS = 15


@contextlib.contextmanager
def track_progress(
    completed_count: int, total_count: int, total_cost: int, enabled: bool
) -> Iterator[Callable[[int, int], None]]:
    """Yield `advance(item_count, cost)`, which records completed items.

    Items differ in length, so the remaining time is estimated from cost. `total_cost` is the cost
    of the items that are not among the initial `completed_count`.
    """
    start_time = last_log_time = time.monotonic()
    completed_cost = 0
    bar = None
    if enabled and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        bar = Progress(
            BarColumn(),
            "{task.description}",
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        task_id = bar.add_task(f"{completed_count:,}/{total_count:,} items", total=total_cost)

    def advance(item_count: int, cost: int) -> None:
        nonlocal completed_count, completed_cost, last_log_time
        completed_count += item_count
        completed_cost += cost
        now = time.monotonic()
        if not enabled or not cost or not (bar or now - last_log_time >= _LOG_INTERVAL_SECONDS):
            return
        remaining_seconds = round((now - start_time) * (total_cost / completed_cost - 1))
        remaining_time = datetime.timedelta(seconds=remaining_seconds)
        status = f"{completed_count:,}/{total_count:,} items, {remaining_time} left"
        if bar:
            bar.update(task_id, completed=completed_cost, description=status)
        else:
            print(status, file=sys.stderr)
            last_log_time = now

    with bar or contextlib.nullcontext():
        yield advance
