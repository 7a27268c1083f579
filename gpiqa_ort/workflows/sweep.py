"""The `sweep` command: export, run, bench, compare and report, reusing finished steps."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import onnxruntime

from gpiqa_ort.analysis.thresholds import Requirements, Thresholds
from gpiqa_ort.benchmark.items import ItemSet
from gpiqa_ort.benchmark.sources import Data, Selection, select_items
from gpiqa_ort.bundles.archive import Bundle
from gpiqa_ort.common import machine
from gpiqa_ort.common.cache import cache_scope
from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.errors import (
    GpiqaError,
    SignatureMismatchError,
    require_at_least,
    require_choice,
)
from gpiqa_ort.common.paths import (
    PathLike,
    deduplicate_names,
    require_utf8_path,
    sanitize_file_name,
)
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.common.subprocesses import run_in_subprocess
from gpiqa_ort.common.version import __version__
from gpiqa_ort.engine.runtime import Runtime, RuntimeOptions
from gpiqa_ort.evaluation.records import ItemFingerprint
from gpiqa_ort.evaluation.run_reader import read_run
from gpiqa_ort.evaluation.run_writer import lock_directory
from gpiqa_ort.evaluation.settings import create_scoring
from gpiqa_ort.inputs.export_settings import (
    PRECISIONS,
    ExportVariant,
    QuantizerSettings,
    apply_activations,
    list_calibration_flags,
    parse_target_kl,
    parse_target_sizes,
    validate_calibration_options,
)
from gpiqa_ort.inputs.exports import ExportSource
from gpiqa_ort.inputs.items import resolve_items
from gpiqa_ort.inputs.models import ModelResolver, ModelSource, filter_models
from gpiqa_ort.inputs.runs import resolve_run_path
from gpiqa_ort.model.checkpoint import Checkpoint
from gpiqa_ort.model.directory import ModelDirectory, open_graph
from gpiqa_ort.options.bench import BenchPlanKwargs
from gpiqa_ort.options.commands import DEFAULT_PRECISIONS, SweepKwargs
from gpiqa_ort.options.data import DataKwargs
from gpiqa_ort.options.definition import expand_options, select_options
from gpiqa_ort.options.runtime import ProviderKwargs, RuntimeKwargs
from gpiqa_ort.options.scoring import ScoringKwargs
from gpiqa_ort.options.verdict import DecisionKwargs, RequirementKwargs, ThresholdKwargs
from gpiqa_ort.report.sweep_directory import SweepDirectory
from gpiqa_ort.workflows.bench import bench, create_bench_plan, resolve_prompt_lengths, to_int_list
from gpiqa_ort.workflows.compare import compare
from gpiqa_ort.workflows.sweep_exports import PlannedExport, update_exports
from gpiqa_ort.workflows.write_report import write_report

_PRECISIONS_BY_WIDTH = ("fp32", "fp16", "int8")


@expand_options
@cache_scope()
def sweep(
    models: PathLike | Sequence[PathLike],
    data: Data | None,
    out: PathLike,
    **options: Unpack[SweepKwargs],
) -> Json:
    """Evaluate, benchmark and compare `models`. A checkpoint is exported at each of `precisions`.

    `sizes` and `target_kl` add calibrated exports of each checkpoint or fp32 ONNX model.
    The baseline is the first model of the widest precision. Return the result of `write_report`,
    with the `runs` and their `comparison`.
    """
    # Validate the options first, because an export takes minutes.
    variants = apply_activations(_resolve_variants(options), options)
    validate_calibration_options(options, variants)
    create_scoring(options["format"], options["metric"], options)
    Thresholds(**select_options(ThresholdKwargs, options))
    _validate_bench_options(options)
    runtime = RuntimeOptions(options).resolve_defaults()
    selection = Selection.from_options(**select_options(DataKwargs, options))
    resolver = ModelResolver(options)
    sources = resolver.resolve_sources(models)
    # Calibration text must not contain the items beyond the limit either.
    unlimited_items = resolve_items(
        data, dataclasses.replace(selection, limit=None), sources[0], options["format"]
    )
    item_set = select_items(unlimited_items, Selection(limit=selection.limit))
    plan = _plan_models(sources, variants, options)
    settings = QuantizerSettings.from_options(options, unlimited_items.items)
    names = deduplicate_names(sanitize_file_name(entry.name) for entry in plan)
    exports = [entry for entry in plan if isinstance(entry, PlannedExport)]
    export_names = [export.name for export in exports]
    output_directory = Path(out).expanduser()
    if options["reference"] is not None:
        _validate_reference(resolve_run_path(options["reference"]), output_directory, names)
    if export_names:
        require_utf8_path(output_directory, "choose another --out")

    with lock_directory(output_directory, ".gpiqa-sweep.lock"):
        directory = SweepDirectory(output_directory)
        directory.validate_paths(names, export_names)
        update_exports(directory, exports, settings)
        onnx_models = {
            name: resolver.apply_tokenizer(
                open_graph(directory.get_export_path(entry.name) / "model.onnx")
                if isinstance(entry, PlannedExport)
                else entry
            )
            for name, entry in zip(names, plan, strict=True)
        }
        names.sort(key=lambda name: _get_precision_rank(onnx_models[name].graph_info.precision))
        for model in onnx_models.values() if options["bench"] else ():
            resolve_prompt_lengths(options, model.config.context_limit)
        directory.start_sweep(names)
        for name in names:
            _evaluate_model(directory, name, onnx_models[name], item_set, options)
            if options["bench"]:
                _bench_model(directory, name, onnx_models[name], item_set, runtime, options)
            else:
                directory.archive_bench(name)
        run_paths = list(map(directory.get_run_path, names))
        inputs = [*run_paths, *map(directory.get_bench_path, names if options["bench"] else ())]
        decision_options = select_options(DecisionKwargs, options)
        comparison = compare(inputs, **decision_options) if len(run_paths) > 1 else None
        if comparison:
            directory.write_comparison(comparison)
        report = write_report(inputs, directory.page, tables=directory.tables, **decision_options)
    return report | {"runs": list(map(str, run_paths)), "comparison": comparison}


def _resolve_variants(options: SweepKwargs) -> list[ExportVariant]:
    """Return the exports of a checkpoint: the precisions, and then the targets."""
    sizes, kl = options["sizes"], options["target_kl"]
    targets = [] if sizes is None else parse_target_sizes(sizes)
    targets += [] if kl is None else [parse_target_kl(kl)]
    precisions = options["precisions"]
    if options["precision"]:
        if precisions is not DEFAULT_PRECISIONS:
            raise GpiqaError("--precision and --precisions conflict; give only one of them")
        precisions = [options["precision"]]
    elif targets and precisions is DEFAULT_PRECISIONS:
        precisions = ["fp32"]
    for precision in precisions or [""]:
        require_choice("precision", precision, PRECISIONS)
    return [*map(ExportVariant, dict.fromkeys(precisions)), *targets]


def _validate_bench_options(options: SweepKwargs) -> None:
    requirements = Requirements(**select_options(RequirementKwargs, options))
    if requirements.needs_bench and not options["bench"]:
        raise GpiqaError(
            "--max-peak-memory and --min-decode-rate need the bench; leave out them or --no-bench"
        )
    create_bench_plan(options)
    require_at_least("bench-threads", min(to_int_list(options["bench_threads"]), default=1), 1)
    require_at_least("bench-limit", options["bench_limit"], 1)


def _validate_reference(path: Path, output_directory: Path, names: Sequence[str]) -> None:
    """The reference must be one of this sweep's runs, or a finished run that it will not move."""
    if path.resolve().parent != (output_directory / "runs").resolve():
        read_run(path)
    elif path.resolve().name not in names:
        raise GpiqaError(
            f"the reference {path} is not a run of this sweep ({', '.join(names)}), so the sweep "
            f"may archive it; copy it out of {output_directory}"
        )


def _get_precision_rank(precision: str) -> int:
    return (*_PRECISIONS_BY_WIDTH, precision).index(precision)


def _select_onnx_models(
    models: Sequence[ModelDirectory], name: str | None, options: SweepKwargs
) -> list[ModelDirectory]:
    """`activations` selects among the quantized `models`, so that a float baseline remains."""
    matches = filter_models(models, name, options["precision"])
    if quantized := [model for model in matches if not model.graph_info.is_float]:
        quantized = filter_models(quantized, activations=options["activations"])
    return [model for model in matches if model.graph_info.is_float or model in quantized]


def _plan_models(
    sources: list[ModelSource], variants: Sequence[ExportVariant], options: SweepKwargs
) -> list[ModelDirectory | PlannedExport]:
    """An ONNX model is used as it is. If it is fp32, it is also exported for each target."""
    models: list[ExportSource] = []
    for source in sources:
        if isinstance(source, Checkpoint):
            models.append(source)
        elif isinstance(source, Bundle):
            models += _select_onnx_models(source.models, options["bundled"], options)
        else:
            models += _select_onnx_models([source], None, options)
    targets = [variant for variant in variants if variant.target_size_bytes or variant.target_kl]
    stems = deduplicate_names(
        sanitize_file_name(
            (model.source if isinstance(model, Checkpoint) else model.name).rpartition("/")[2]
        )
        for model in models
    )
    plan: list[ModelDirectory | PlannedExport] = []
    for model, stem in zip(models, stems, strict=True):
        model_variants = variants
        if isinstance(model, ModelDirectory):
            plan.append(model)
            model_variants = targets if model.graph_info.is_unquantized_fp32 else []
            if model_variants:
                model.require_valid_export()
        plan += (PlannedExport(f"{stem}-{variant}", model, variant) for variant in model_variants)
    flags = list_calibration_flags(options)
    if flags and not any(isinstance(entry, PlannedExport) for entry in plan):
        raise GpiqaError(
            f"{flags[0]} has nothing to export; give a checkpoint, or an fp32 ONNX model with "
            "--sizes or --target-kl"
        )
    return plan


def _evaluate_model(
    directory: SweepDirectory,
    name: str,
    model: ModelDirectory,
    items: ItemSet,
    options: SweepKwargs,
) -> None:
    # `model` and `items` already reflect the model and data options.
    run_options = {
        **select_options(ScoringKwargs, options),
        **select_options(RuntimeKwargs, options),
    }

    def evaluate_in_child() -> None:  # peak memory is measured per process
        path = directory.get_run_path(name)
        run_in_subprocess(
            "gpiqa_ort.workflows.evaluate:evaluate", model, items, path, **run_options
        )

    directory.restore_run(name)
    try:
        evaluate_in_child()
    except SignatureMismatchError as error:  # the signature is known once the model is loaded
        directory.archive_run(name)
        directory.restore_run(name, error.requested_signature)
        evaluate_in_child()


def _bench_model(
    directory: SweepDirectory,
    name: str,
    model: ModelDirectory,
    item_set: ItemSet,
    runtime: Runtime,
    options: SweepKwargs,
) -> None:
    items = select_items(item_set, Selection(limit=options["bench_limit"]))
    thread_counts = to_int_list(options["bench_threads"]) or [runtime.threads]
    key = _compute_bench_key(model, items, runtime, thread_counts, options)
    if not directory.reuse_bench(name, key):
        bench(
            model,
            directory.get_bench_path(name),
            data=items,
            threads=thread_counts,
            limit=options["bench_limit"],
            **select_options(BenchPlanKwargs, options),
            **select_options(ProviderKwargs, options),
        )
        directory.record_bench(name, key)


def _compute_bench_key(
    model: ModelDirectory,
    items: ItemSet,
    runtime: Runtime,
    thread_counts: list[int],
    options: SweepKwargs,
) -> str:
    """Digest everything that a bench file depends on or reports."""
    library_path = options["provider_library"]
    library_digest = compute_file_digest(Path(library_path)) if library_path else None
    return compute_json_digest(
        [
            [
                dataclasses.asdict(model.build_summary()),
                model.compute_file_digests(),
                model.add_bos,
            ],
            ItemFingerprint.from_items(items.items).digest,
            [runtime.provider.name, sorted(runtime.provider.options.items()), library_digest],
            dataclasses.asdict(create_bench_plan(options)),
            resolve_prompt_lengths(options, model.config.context_limit),
            [thread_counts, onnxruntime.__version__, __version__],
            dataclasses.asdict(machine.describe_machine()),
        ]
    )
