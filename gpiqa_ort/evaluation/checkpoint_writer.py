"""Periodic saving of a run's records and metrics."""

import time

from gpiqa_ort.evaluation.evaluator import Executor
from gpiqa_ort.evaluation.records import Record, RunMetrics
from gpiqa_ort.evaluation.run_writer import Progress, RunWriter

SAVE_INTERVAL_SECONDS = 1.0


class CheckpointWriter:
    """Times an evaluation and saves its new records every SAVE_INTERVAL_SECONDS."""

    def __init__(self, executor: Executor, writer: RunWriter) -> None:
        self._executor, self._writer = executor, writer
        self._start_time = self._last_save_time = self._last_update_time = time.perf_counter()
        self._pending_records: list[Record] = []
        self._item_count = 0

    def add(self, records: list[Record]) -> None:
        self._pending_records += records
        self._item_count += len(records)
        self._last_update_time = time.perf_counter()
        if self._last_update_time - self._last_save_time >= SAVE_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        records, self._pending_records, self._last_save_time = (
            self._pending_records,
            [],
            self._last_update_time,
        )
        self._writer.save(
            records, Progress(self.get_metrics(), self._executor.get_partial_replies())
        )

    def get_metrics(self) -> RunMetrics:
        timing = RunMetrics(
            eval_seconds=self._last_update_time - self._start_time, items=self._item_count
        )
        return self._writer.saved_progress.spent + self._executor.get_metrics() + timing
