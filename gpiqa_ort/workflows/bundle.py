"""The `bundle` command: models and items in one archive, for an offline machine."""

import importlib.metadata
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from gpiqa_ort.benchmark.sources import Data, Selection
from gpiqa_ort.bundles.archive import (
    INSTRUCTIONS_FILE,
    WHEELS_DIRECTORY,
    Bundle,
    BundledModel,
    is_bundle_archive,
    write_bundle,
)
from gpiqa_ort.bundles.library import ensure_library
from gpiqa_ort.bundles.package_wheel import build_package_wheel, copy_package_wheel
from gpiqa_ort.bundles.platforms import WheelTarget
from gpiqa_ort.bundles.text_files import REQUIREMENTS_FILE, format_instructions, format_licences
from gpiqa_ort.bundles.wheels import (
    NON_MINIMAL_PACKAGES,
    download_dependencies,
    format_requirements,
    read_requirements,
)
from gpiqa_ort.common.cache import cache_scope
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import annotate_write_errors, resolve_output_path
from gpiqa_ort.common.paths import (
    PathLike,
    deduplicate_names,
    escape_undecodable,
    sanitize_file_name,
)
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.common.temporary import scratch_directory
from gpiqa_ort.inputs.items import resolve_items
from gpiqa_ort.inputs.models import ModelResolver, ModelSource, filter_models
from gpiqa_ort.kernels import KernelLibraryError
from gpiqa_ort.model.checkpoint import Checkpoint
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.options.commands import BundleKwargs
from gpiqa_ort.options.data import DataKwargs
from gpiqa_ort.options.definition import expand_options, select_options

logger = logging.getLogger(__name__)


@expand_options
@cache_scope()
def bundle(
    models: PathLike | Sequence[PathLike],
    data: Data | None,
    out: PathLike,
    **options: Unpack[BundleKwargs],
) -> Json:
    """Write `models` and `data` to the archive `out`, and return a summary of its content.

    With `wheels`, it also holds this package and its dependencies for the target platform.
    With `minimal` too, it holds only the dependencies of `evaluate`, `bench` and `compare`.
    """
    output_path = resolve_output_path(out, is_bundle_archive, "bundle")
    platform, python_version = options["platform"], options["python_version"]
    has_wheel_option = platform or python_version or options["own_wheel"] or options["minimal"]
    if has_wheel_option and not options["wheels"]:
        raise GpiqaError(
            "--minimal, --platform, --python-version and --own-wheel need --wheels; add it"
        )
    target = WheelTarget.from_options(platform, python_version) if options["wheels"] else None
    resolver = ModelResolver(options)
    sources = resolver.resolve_sources(models)
    selection = Selection.from_options(**select_options(DataKwargs, options))
    item_set = resolve_items(data, selection, sources[0])

    with scratch_directory() as wheel_directory:
        with annotate_write_errors(wheel_directory.parent):
            wheels = _collect_wheels(target, wheel_directory, options) if target else []
        wheel_names = [wheel.name for wheel in wheels]
        plain_engine_only = bool(wheels) and wheels[0].stem.endswith("-any")
        onnx_models = [
            model for source in sources for model in _select_models(source, resolver, options)
        ]
        names = deduplicate_names(escape_undecodable(model.name) for model in onnx_models)
        instructions = format_instructions(
            escape_undecodable(output_path.name),
            names,
            target,
            wheel_names,
            is_minimal=options["minimal"],
            plain_engine_only=plain_engine_only,
        )
        files: dict[str, Path | bytes] = {
            INSTRUCTIONS_FILE: instructions.encode(),
            "LICENSES.txt": escape_undecodable(format_licences(onnx_models, item_set)).encode(),
            **{f"{WHEELS_DIRECTORY}/{wheel.name}": wheel for wheel in wheels},
        }
        if wheels:
            files[REQUIREMENTS_FILE] = format_requirements(wheels).encode()
        bundled_models = []
        directory_names = deduplicate_names(map(sanitize_file_name, names))
        for model, name, directory_name in zip(onnx_models, names, directory_names, strict=True):
            prefix = f"models/{directory_name}"
            files |= {f"{prefix}/{file_name}": path for file_name, path in model.files.items()}
            graph_name = model.graph.relative_to(model.root).as_posix()
            bundled_models.append(BundledModel(name, f"{prefix}/{graph_name}", model.origin))
        size_bytes = write_bundle(output_path, bundled_models, item_set, files)
    return {
        "file": str(output_path),
        "size_bytes": size_bytes,
        "models": names,
        "items": len(item_set.items),
        "wheels": wheel_names,
        "plain_engine_only": plain_engine_only,
    }


def _collect_wheels(target: WheelTarget, directory: Path, options: BundleKwargs) -> list[Path]:
    """Put the wheels for `target` in `directory`, and return their paths, gpiqa_ort's first."""
    own_wheel = None
    if options["own_wheel"]:
        own_wheel = copy_package_wheel(Path(options["own_wheel"]), target, directory)
    requirements = (
        read_requirements(own_wheel) if own_wheel else importlib.metadata.requires("gpiqa_ort")
    )
    excluded_names = NON_MINIMAL_PACKAGES if options["minimal"] else frozenset()
    # Before the build, which takes longer than a missing wheel takes to fail.
    roots = ["pip", *(requirements or [])]
    dependencies = download_dependencies(roots, target, excluded_names, directory)
    package_wheel = own_wheel or build_package_wheel(target, _try_ensure_library(target), directory)
    return [package_wheel, *dependencies]


def _try_ensure_library(target: WheelTarget) -> Path | None:
    try:
        return ensure_library(target.platform)
    except KernelLibraryError as error:
        logger.warning(
            "the target will get only the plain engine, because the C library was not built for "
            "%s: %s. Fix that, or give a wheel of gpiqa for it as --own-wheel",
            target.platform,
            error,
        )
        return None


def _select_models(
    source: ModelSource, resolver: ModelResolver, options: BundleKwargs
) -> list[ModelDirectory]:
    if isinstance(source, Checkpoint):
        return [resolver.select_model(source)]
    formats = options["precision"], options["activations"]
    if isinstance(source, Bundle):
        models = filter_models(source.models, options["bundled"], *formats)
    else:
        models = filter_models([source], None, *formats)
    return list(map(resolver.apply_tokenizer, models))
