"""Partitions a run's items into shards of similar cost, and merges the shards' records."""

import re
from collections.abc import Sequence

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.engine.workers import partition_by_cost
from gpiqa_ort.evaluation.records import ItemFingerprint, Record, Shard
from gpiqa_ort.evaluation.run_reader import Run, describe_differences
from gpiqa_ort.model.tokenizer import Tokenizer


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise GpiqaError(f"shard must be K/N with K from 1 to N, such as 1/4; got {text!r}")
    return int(match[1]), int(match[2])


def create_shard(items: list[Item], number: int, shard_count: int, tokenizer: Tokenizer) -> Shard:
    if shard_count > len(items):
        raise GpiqaError(
            f"the shard count {shard_count} exceeds the item count {len(items)}; use fewer shards"
        )
    token_counts = [
        len(token_ids) + 1 for token_ids in tokenizer.encode(item.text for item in items)
    ]
    return Shard(
        number,
        shard_count,
        partition_by_cost(token_counts, shard_count)[number - 1],
        ItemFingerprint.from_items(items),
    )


def join_shards(runs: Sequence[Run]) -> list[Record]:
    """Validate the shards `runs` and return their records in the order of the unsharded run."""
    runs_by_number: dict[int, Run] = {}
    records_by_index: dict[int, Record] = {}
    first_run = runs[0]
    for run in runs:
        shard, first_shard = run.manifest.shard, first_run.manifest.shard
        if shard is None or first_shard is None:
            raise GpiqaError(f"{run.directory} is not a shard; give only runs made with --shard")
        if run.manifest.signature != first_run.manifest.signature:
            raise GpiqaError(
                f"{run.directory} and {first_run.directory} have different signatures "
                f"({describe_differences(run.manifest, first_run.manifest)}); "
                "run every shard with the same options"
            )
        if shard.of != first_shard.of:
            raise GpiqaError(
                f"{run.directory} is {shard} but {first_run.directory} is {first_shard}; use one N"
            )
        if (other_run := runs_by_number.setdefault(shard.number, run)) is not run:
            raise GpiqaError(f"{other_run.directory} and {run.directory} overlap: both are {shard}")
        records_by_index.update(zip(shard.positions, run.records, strict=False))
    assert first_shard is not None
    if len(runs_by_number) < first_shard.of:
        missing_number = next(
            number for number in range(1, len(runs_by_number) + 2) if number not in runs_by_number
        )
        raise GpiqaError(
            f"shard {missing_number}/{first_shard.of} is missing; give all {first_shard.of}"
        )
    records = [records_by_index[index] for index in sorted(records_by_index)]
    if ItemFingerprint.from_items(records) != first_shard.whole:
        raise GpiqaError("the merged shards do not match the run's items; run them again")
    return records
