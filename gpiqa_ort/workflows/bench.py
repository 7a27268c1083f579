"""The `bench` command: latency and memory of the unmodified graph on stock ONNX Runtime."""

import logging
from collections.abc import Sequence
from typing import Unpack

import msgspec
import onnxruntime

from gpiqa_ort.benchmark.items import ItemSet
from gpiqa_ort.benchmark.sources import SAMPLE, Data, Selection
from gpiqa_ort.bundles.archive import Bundle
from gpiqa_ort.common import machine
from gpiqa_ort.common.cache import cache_scope
from gpiqa_ort.common.errors import GpiqaError, require_at_least
from gpiqa_ort.common.files import resolve_output_path, write_json
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.common.subprocesses import run_in_subprocess
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation import latency
from gpiqa_ort.evaluation.bench_file import BENCH_FORMAT_VERSION, BenchFile, BenchPlan
from gpiqa_ort.inputs.items import resolve_items
from gpiqa_ort.inputs.models import ModelResolver
from gpiqa_ort.model.directory import ModelDirectory
from gpiqa_ort.options.bench import BenchPlanKwargs
from gpiqa_ort.options.commands import BenchKwargs
from gpiqa_ort.options.data import DataKwargs
from gpiqa_ort.options.definition import expand_options, select_options

_DEFAULT_PROMPT_LENGTHS = (32, 128, 512)
logger = logging.getLogger(__name__)


@expand_options
@cache_scope()
def bench(
    model: PathLike | ModelDirectory,
    out: PathLike | None = None,
    *,
    data: Data | ItemSet | None = None,
    **options: Unpack[BenchKwargs],
) -> Json:
    """Measure each thread count and prompt length in a new process; return the bench file's JSON.

    It also times `limit` items of each language in `data`: by default a bundle's, else the sample.
    """
    output_path = None if out is None else resolve_output_path(out, b'"gpiqa bench"', "bench file")
    plan = create_bench_plan(options)
    runtimes = [
        RuntimeOptions(options, engine="plain", threads=thread_count)
        for thread_count in to_int_list(options["threads"]) or [machine.get_default_thread_count()]
    ]
    providers = [runtime.resolve_defaults().provider for runtime in runtimes]
    resolver = ModelResolver(options)
    source = resolver.resolve_source(model)
    if data is None and not isinstance(source, Bundle):
        data = SAMPLE
    selection = Selection.from_options(**select_options(DataKwargs, options))
    items = resolve_items(data, selection, source).items
    onnx_model = resolver.select_model(source)
    prompt_lengths = resolve_prompt_lengths(options, onnx_model.config.context_limit)

    logger.info("timing %s on stock ONNX Runtime", onnx_model.name)
    measurements = [
        run_in_subprocess(f"{latency.__name__}:measure_latency", onnx_model, runtime, length, plan)
        for runtime in runtimes
        for length in prompt_lengths
    ]
    language_latencies, warning = run_in_subprocess(
        f"{latency.__name__}:measure_language_latencies", onnx_model, runtimes[-1], items, plan
    )
    if warning:
        logger.warning(warning)
    bench_file = BenchFile(
        "gpiqa bench",
        BENCH_FORMAT_VERSION,
        onnx_model.build_summary(),
        providers[0].name,
        onnxruntime.__version__,
        machine.describe_machine(),
        plan,
        measurements,
        language_latencies,
    )
    if output_path:
        write_json(output_path, bench_file)
    return dict(msgspec.to_builtins(bench_file))


def create_bench_plan(options: BenchPlanKwargs) -> BenchPlan:
    """Raise if one of `options` is invalid for every model."""
    plan = BenchPlan(options["new_tokens"], options["repeats"], options["warmup"])
    require_at_least("new-tokens", plan.new_tokens, 1)
    require_at_least("repeats", plan.repeats, 1)
    require_at_least("warmup", plan.warmup, 0)
    require_at_least("a prompt length", min(to_int_list(options["prompt_lengths"]), default=1), 1)
    return plan


def to_int_list(values: int | Sequence[int]) -> list[int]:
    return [values] if isinstance(values, int) else list(values or ())


def resolve_prompt_lengths(options: BenchPlanKwargs, context_limit: int) -> list[int]:
    """Return the requested lengths, or else the default lengths clamped to `context_limit`."""
    new_token_count = options["new_tokens"]
    max_length = context_limit - new_token_count
    lengths = to_int_list(options["prompt_lengths"]) or sorted(
        {max(1, min(length, max_length)) for length in _DEFAULT_PROMPT_LENGTHS}
    )
    if max(lengths) > max_length:
        raise GpiqaError(
            f"{max(lengths)} prompt and {new_token_count} new tokens don't fit the model's context "
            f"of {context_limit}; lower --prompt-lengths or --new-tokens"
        )
    return lengths
