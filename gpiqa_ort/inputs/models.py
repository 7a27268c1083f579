"""Resolve a path or a Hub id to ONNX models."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gpiqa_ort.bundles.archive import Bundle, open_bundle
from gpiqa_ort.common.cache import ensure_cache_entry, pin_enclosing_entry
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, require_choice
from gpiqa_ort.common.paths import PathLike, to_path_list
from gpiqa_ort.inputs.export_settings import (
    ACTIVATIONS,
    PRECISIONS,
    ExportVariant,
    QuantizerSettings,
    apply_activations,
)
from gpiqa_ort.inputs.exports import create_export_records, run_exporter, seal_export
from gpiqa_ort.model.checkpoint import Checkpoint
from gpiqa_ort.model.directory import ModelDirectory, open_graph
from gpiqa_ort.model.sources import find_tokenizer_directory, matches_graph, open_source
from gpiqa_ort.options.definition import select_options
from gpiqa_ort.options.model import ModelKwargs

ModelSource = ModelDirectory | Checkpoint | Bundle


class ModelResolver:
    """Applies the model options among a command's `options`."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = select_options(ModelKwargs, options)
        self._command_options = options
        if self._options["precision"] is not None:
            require_choice("precision", self._options["precision"], PRECISIONS)
        if self._options["activations"] is not None:
            require_choice("activations", self._options["activations"], ACTIVATIONS)
        for name in ("onnx_file", "tokenizer"):
            if options.get(name) == "":  # such as an unset shell variable
                raise GpiqaError(f"--{name.replace('_', '-')} is empty; give a value or omit it")

    def resolve_source(self, model: PathLike | ModelDirectory) -> ModelSource:
        """Download or unpack `model`. A checkpoint is not exported yet."""
        if isinstance(model, ModelDirectory):
            return model
        if model == "":
            raise GpiqaError("the model path is empty; give a directory, a bundle or a Hub id")
        pin_enclosing_entry(Path(model).expanduser())  # a cached export may be given by its path
        onnx_file = self._options["onnx_file"]
        source = open_bundle(Path(model).expanduser()) or open_source(
            model, onnx_file, self._tokenizer_directory
        )
        if onnx_file and isinstance(source, Checkpoint):
            raise GpiqaError(f"{source.source} has no ONNX files; use --precision instead")
        if onnx_file and isinstance(source, Bundle):
            return _filter_bundle(source, onnx_file)
        return source

    def resolve_sources(self, models: PathLike | Sequence[PathLike]) -> list[ModelSource]:
        """For a command that takes several models, where `bundled` applies only to bundles."""
        sources = list(map(self.resolve_source, to_path_list(models)))
        if self._options["bundled"] and not any(isinstance(source, Bundle) for source in sources):
            raise GpiqaError("--bundled selects a model of a bundle, and none was given; omit it")
        return sources

    def select_model(self, source: ModelSource) -> ModelDirectory:
        """Return the one model that the options select. A checkpoint is exported into the cache."""
        if isinstance(source, Checkpoint):
            variant = ExportVariant(self._options["precision"] or "fp32")
            [variant] = apply_activations([variant], self._command_options)
            return self.apply_tokenizer(_export_to_cache(source, variant))
        models = source.models if isinstance(source, Bundle) else [source]
        options = self._options
        matches = filter_models(
            models, options["bundled"], options["precision"], options["activations"]
        )
        if len(matches) > 1:
            raise _create_selection_error("several models fit the options", models)
        return self.apply_tokenizer(matches[0])

    def apply_tokenizer(self, model: ModelDirectory) -> ModelDirectory:
        add_bos = self._options["add_bos"]
        if not self._tokenizer_directory and add_bos is None:
            return model
        directory = self._tokenizer_directory or model.tokenizer_directory
        return replace(model, tokenizer_directory=directory, add_bos=add_bos)

    @functools.cached_property
    def _tokenizer_directory(self) -> Path | None:
        tokenizer = self._options["tokenizer"]
        return find_tokenizer_directory(tokenizer) if tokenizer else None


def filter_models(
    models: Sequence[ModelDirectory],
    name: str | None = None,
    precision: str | None = None,
    activations: str | None = None,
) -> list[ModelDirectory]:
    """Return the `models` that match each argument other than None. Raise if none do."""
    matches = [
        model
        for model in models
        if name in {None, model.name}
        and (precision is None or precision == model.graph_info.precision)
        and (activations is None or activations == model.graph_info.activations)
    ]
    if not matches:
        raise _create_selection_error("no model fits the options", models)
    return matches


def _filter_bundle(bundle: Bundle, onnx_file: str) -> Bundle:
    """Keep the models whose graph `onnx_file` matches. Raise if there are none."""
    matches = [
        model
        for model in bundle.models
        if matches_graph(model.graph.relative_to(model.root).as_posix(), onnx_file)
    ]
    if not matches:
        raise _create_selection_error(f"the bundle has no ONNX file {onnx_file!r}", bundle.models)
    return replace(bundle, models=matches)


def _create_selection_error(cause: str, models: Sequence[ModelDirectory]) -> GpiqaError:
    available = ", ".join(map(_describe_model, models))
    return GpiqaError(f"{cause}; available: {available}. Select with --bundled NAME or --precision")


def _describe_model(model: ModelDirectory) -> str:
    graph_info = model.graph_info
    suffix = " with fp16 activations" * (
        graph_info.activations == "fp16" and not graph_info.is_float
    )
    return f"{model.name} ({graph_info.precision}{suffix})"


def _export_to_cache(checkpoint: Checkpoint, variant: ExportVariant) -> ModelDirectory:
    [record] = create_export_records(checkpoint, [variant], QuantizerSettings())

    def write_export(directory: Path) -> None:
        run_exporter(checkpoint, [(directory, record)])
        seal_export(directory)

    export_directory = ensure_cache_entry("exports", compute_json_digest(record), write_export)
    return open_graph(export_directory / "model.onnx", name=checkpoint.source)
