"""The `merge` command: combine shards into one complete run."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import atomic_directory, write_json
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.evaluation.records import ItemFingerprint, RunMetrics
from gpiqa_ort.evaluation.run_reader import MANIFEST_FILE, RESULTS_FILE, Run, read_run
from gpiqa_ort.evaluation.run_writer import write_records
from gpiqa_ort.evaluation.shards import join_shards
from gpiqa_ort.inputs.runs import RunReference, resolve_run_paths
from gpiqa_ort.report.results_json import build_results_json


def merge(runs: Sequence[RunReference], out: PathLike) -> Json:
    """Merge `runs`, run directories or what `evaluate` returned, and return the results.

    The timings are the sums over all shards, and the machine is that of the first.
    """
    shards = [read_run(path, allow_shard=True) for path in resolve_run_paths(runs)]
    if not shards:
        raise GpiqaError("runs is empty; give the run directory of every shard")
    records = join_shards(shards)
    manifest = dataclasses.replace(
        shards[0].manifest, shard=None, items=ItemFingerprint.from_items(records)
    )
    metrics = sum((shard.timing for shard in shards), RunMetrics())
    run_directory = Path(out).expanduser()
    results = build_results_json(Run(run_directory, manifest, records, metrics, shards[0].machine))
    with atomic_directory(run_directory) as staging_directory:
        write_json(staging_directory / MANIFEST_FILE, manifest)
        write_records(staging_directory, records)
        write_json(staging_directory / RESULTS_FILE, results)
    return results | {"folder": str(run_directory)}
