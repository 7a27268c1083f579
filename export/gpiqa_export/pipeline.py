"""The steps of an export, in order. `export_variants` runs in a subprocess."""

import gc
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from gpiqa_export.calibration import ensure_calibration
from gpiqa_export.genai_config import GENAI_CONFIG, select_cuda_provider, write_genai_config
from gpiqa_export.loading import load_checkpoint
from gpiqa_export.metadata_files import (
    copy_metadata_files,
    copy_model_metadata,
    write_missing_tokenizer,
)
from gpiqa_export.onnx_source import load_source_graph
from gpiqa_export.progress import report_stage, set_progress_enabled
from gpiqa_export.quantizers.calibrated import EFFORTS, CalibratedQuantizer, Effort
from gpiqa_export.quantizers.float16 import convert_to_float16, has_float16_activations
from gpiqa_export.recipes import FP32_RECIPE, RECIPES, Recipe
from gpiqa_export.size_limit import (
    estimate_checkpoint_min_bytes,
    estimate_graph_min_bytes,
    require_reachable_size,
)
from gpiqa_export.tracing import trace_model
from gpiqa_export.verification import (
    Reference,
    compute_graph_reference,
    compute_reference,
    validate_export,
)
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.graph.pipeline import load_fused_model
from gpiqa_ort.graph.storage import load_graph, save_graph
from gpiqa_ort.model.config import read_config
from gpiqa_ort.model.directory import EXPORT_RECORD, ModelDirectory
from gpiqa_ort.model.tokenizer import Tokenizer


def export_variants(
    source: Path | ModelDirectory,
    jobs: Sequence[tuple[Path, Json]],
    calibration_texts: Sequence[str] = (),
    show_progress: bool = False,
) -> None:
    """Export a checkpoint directory or an fp32 graph, which is traced and calibrated once.

    Each job is an empty directory and an export record, whose `precision` and `rounding` select
    the recipe. A calibrated record may have `effort`, and `target_size_bytes` or `target_kl`.
    A quantized one may have `activations`.
    """
    logging.disable(logging.WARNING)  # ONNX Runtime's quantizer enables logging for all libraries
    set_progress_enabled(show_progress)
    records = [record for _, record in jobs]
    target_sizes = (record.get("target_size_bytes") for record in records)
    min_target_bytes = min((size for size in target_sizes if size is not None), default=None)
    # Beside the output, because the system's temporary directory may be small or memory-backed.
    with tempfile.TemporaryDirectory(dir=jobs[0][0], ignore_cleanup_errors=True) as temporary_path:
        fp32_directory = Path(temporary_path)
        if isinstance(source, ModelDirectory):
            model, reference = _load_graph(source, fp32_directory, min_target_bytes)
        else:
            model, reference = _trace_checkpoint(source, fp32_directory, min_target_bytes)
        for directory, _ in jobs:
            copy_metadata_files(fp32_directory, directory)
        if any(_get_recipe(record) is not FP32_RECIPE for record in records):
            # Validate at fp32 first, because quantization error would mask a wrong graph.
            report_stage("validating the fused fp32 graph")
            save_graph(model, fp32_directory / "model.onnx")
            validate_export(fp32_directory, reference, "fp32", FP32_RECIPE.tolerance)

        quantizers: dict[Effort, CalibratedQuantizer] = {}
        for directory, record in jobs:
            recipe, precision, results = _get_recipe(record), record["precision"], {}
            if recipe.transform is None:
                effort = EFFORTS[record.get("effort") or "normal"]
                if effort not in quantizers:
                    calibration = ensure_calibration(
                        model, fp32_directory, record, calibration_texts, effort.token_count
                    )
                    quantizers[effort] = CalibratedQuantizer(model, calibration, effort)
                results = quantizers[effort].write_export(directory, record, recipe.bit_widths)
            else:
                variant = model.clone()
                recipe.transform(variant, recipe.bit_widths)
                if has_float16_activations(record):
                    convert_to_float16(variant)
                save_graph(variant, directory / "model.onnx")
            report_stage(f"validating the {precision} graph")
            results["drift_nats_per_token"] = validate_export(
                directory, reference, precision, recipe.tolerance, has_float16_activations(record)
            )
            _write_descriptions(directory, record | results, reference)


def _get_recipe(record: Json) -> Recipe:
    return RECIPES[record["precision"], record["rounding"]]


def _write_descriptions(directory: Path, record: Json, reference: Reference) -> None:
    graph = load_graph(directory / "model.onnx").graph
    if reason := write_genai_config(graph, reference.logits.shape[-1], directory):
        record = record | {"genai_unsupported_reason": reason}
    elif has_float16_activations(record):
        select_cuda_provider(directory)
    write_json(directory / EXPORT_RECORD, record)


def _trace_checkpoint(
    checkpoint: Path, out: Path, target_size_bytes: int | None
) -> tuple[ir.Model, Reference]:
    report_stage("loading the checkpoint")
    read_config(checkpoint)  # so that an error names the checkpoint's file, not its copy
    torch_model = load_checkpoint(checkpoint)
    if target_size_bytes is not None:
        require_reachable_size(target_size_bytes, estimate_checkpoint_min_bytes(torch_model))
    copy_metadata_files(checkpoint, out, [GENAI_CONFIG])  # that file describes another graph
    config = read_config(out)
    write_missing_tokenizer(checkpoint, out, torch_model.config)
    reference = compute_reference(torch_model, Tokenizer(out, config), config, checkpoint)
    report_stage("tracing the model")
    traced_path = trace_model(torch_model, out / "traced")
    del torch_model
    gc.collect()  # tracing leaves the model in reference cycles
    return load_fused_model(traced_path, config), reference


def _load_graph(
    source: ModelDirectory, out: Path, target_size_bytes: int | None
) -> tuple[ir.Model, Reference]:
    report_stage("loading the fp32 graph")
    reference = compute_graph_reference(source)  # first, so that ONNX Runtime checks the graph
    copy_model_metadata(source, out)
    model = load_source_graph(source)
    if target_size_bytes is not None:
        require_reachable_size(target_size_bytes, estimate_graph_min_bytes(model))
    return model, reference
