"""The `run` command: score a model on items and write a run directory."""

import contextlib
import itertools
import logging
from pathlib import Path
from typing import Unpack

from gpiqa_ort.benchmark.items import Item, ItemSet
from gpiqa_ort.benchmark.sources import Data, Selection
from gpiqa_ort.common import machine
from gpiqa_ort.common.cache import cache_scope
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, require_extra
from gpiqa_ort.common.paths import PathLike, sanitize_file_name
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation.checkpoint_writer import CheckpointWriter
from gpiqa_ort.evaluation.evaluator import Evaluator, Executor
from gpiqa_ort.evaluation.records import (
    FORMAT_VERSION,
    ItemFingerprint,
    Manifest,
    format_signature,
    get_item_key,
)
from gpiqa_ort.evaluation.run_reader import RESULTS_FILE, Run, read_run
from gpiqa_ort.evaluation.run_writer import open_run, require_run_directory
from gpiqa_ort.evaluation.settings import create_scoring
from gpiqa_ort.evaluation.shards import create_shard, parse_shard
from gpiqa_ort.inputs.items import resolve_items
from gpiqa_ort.inputs.models import ModelResolver
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.options.commands import EvaluateKwargs
from gpiqa_ort.options.data import DataKwargs
from gpiqa_ort.options.definition import expand_options, select_options
from gpiqa_ort.report.progress import track_progress
from gpiqa_ort.report.results_json import build_results_json

logger = logging.getLogger(__name__)


@expand_options
@cache_scope()
def evaluate(
    model: PathLike | ModelDirectory,
    data: Data | ItemSet | None = None,
    out: PathLike | None = None,
    *,
    progress: bool = True,
    **options: Unpack[EvaluateKwargs],
) -> Json:
    """Score `model` on `data`. Return the content of results.json, with the directory as `folder`.

    The options are those of `gpiqa run`. Repeating an interrupted call resumes the run.
    """
    scoring = create_scoring(options["format"], options["metric"], options)
    selection = Selection.from_options(**select_options(DataKwargs, options))
    runtime_options, ray_address = RuntimeOptions(options), options["ray"]
    runtime = None if ray_address else runtime_options.resolve_defaults()
    shard_spec = parse_shard(options["shard"]) if options["shard"] else None
    run_directory = None if out is None else Path(out).expanduser()
    if run_directory:
        require_run_directory(run_directory)

    resolver = ModelResolver(options)
    source = resolver.resolve_source(model)
    item_set = resolve_items(data, selection, source, scoring.format)
    onnx_model = resolver.select_model(source)
    items, shard = item_set.items, None
    if shard_spec:
        shard = create_shard(items, *shard_spec, onnx_model.load_tokenizer())
        items = [items[index] for index in shard.positions]

    with contextlib.ExitStack() as stack:
        executor: Executor
        if runtime:
            executor = Evaluator(onnx_model, scoring, runtime)
        else:
            require_extra("ray", "--ray", "ray")
            from gpiqa_ort.evaluation.ray_executor import open_ray_executor

            executor = stack.enter_context(
                open_ray_executor(str(ray_address), onnx_model, scoring, runtime_options)
            )
        setup = executor.setup
        for warning in setup.warnings:
            logger.warning(warning)
        fingerprint = ItemFingerprint.from_items(items)
        signature = format_signature(setup.signed, shard.whole if shard else fingerprint)
        manifest = Manifest(
            FORMAT_VERSION, signature, scoring, item_set.coverage, fingerprint, shard, setup
        )
        run_directory = run_directory or _find_default_directory(manifest)
        results = _read_finished_results(run_directory, manifest) or _score_pending_items(
            executor, manifest, items, run_directory, progress
        )
    if runtime and (peak_bytes := results["timing"]["peak_memory_bytes"]) > runtime.memory_bytes:
        logger.warning("the run needed at least %d MB, which is over --memory", peak_bytes // 10**6)
    return results | {"folder": str(run_directory)}


def _find_default_directory(manifest: Manifest) -> Path:
    """Return the first directory for `manifest` that holds no finished run, so that it resumes."""
    name = sanitize_file_name(manifest.setup.model.name.rpartition("/")[2])
    stem = f"{name}-{compute_json_digest([manifest.signature, str(manifest.shard)])[:8]}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(
        Path("runs", name) for name in names if not Path("runs", name, RESULTS_FILE).exists()
    )


def _read_finished_results(run_directory: Path, manifest: Manifest) -> Json | None:
    require_run_directory(run_directory, manifest)
    try:
        run = read_run(run_directory, allow_shard=True)
    except GpiqaError:
        return None
    logger.info("%s is already complete; these are its results and timings", run_directory)
    return build_results_json(run)


def _score_pending_items(
    executor: Executor,
    manifest: Manifest,
    items: list[Item],
    run_directory: Path,
    show_progress: bool,
) -> Json:
    def estimate_cost(item: Item) -> int:
        return 1 if manifest.settings.generation else len(item.text.encode())

    with open_run(run_directory, manifest, items) as writer:
        pending_items = [
            item for item in items if get_item_key(item) not in writer.completed_records
        ]
        if completed_count := len(writer.completed_records):
            logger.info(
                "resuming %s: %d of %d items are done", run_directory, completed_count, len(items)
            )
        checkpoint_writer = CheckpointWriter(executor, writer)
        pending_cost = sum(map(estimate_cost, pending_items))
        with track_progress(completed_count, len(items), pending_cost, show_progress) as advance:
            try:
                if pending_items:
                    for records in executor.run(pending_items, writer.saved_progress.replies):
                        checkpoint_writer.add(records)
                        advance(len(records), sum(map(estimate_cost, records)))
            except KeyboardInterrupt:
                logger.info("interrupted; run the same command to resume")
                raise
            finally:
                checkpoint_writer.save()
        metrics = checkpoint_writer.get_metrics()
        run = Run(
            run_directory, manifest, writer.get_records(), metrics, machine.describe_machine()
        )
        writer.write_results(results := build_results_json(run))
    for warning in run.item_warnings:
        logger.warning(warning)
    return results
