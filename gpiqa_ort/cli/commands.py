"""The commands. Each one calls its workflow and prints the result."""

import sys
from pathlib import Path
from typing import Annotated, Unpack

import click

import gpiqa_ort
from gpiqa_ort.cli.flags import Argument, CommandGroup
from gpiqa_ort.cli.gate import FailIfWorseFlag, FailUnlessEquivalentFlag, enforce_gate
from gpiqa_ort.cli.output import print_result
from gpiqa_ort.common.errors import require_extra
from gpiqa_ort.options.commands import (
    BenchKwargs,
    BundleKwargs,
    CompareKwargs,
    EvaluateKwargs,
    SingleExportKwargs,
    SweepKwargs,
)
from gpiqa_ort.options.data import DATA_PANEL, ReleaseKwargs
from gpiqa_ort.options.definition import Option
from gpiqa_ort.options.verdict import DecisionKwargs

ModelArgument = Annotated[
    str, Argument("An ONNX directory or file, a checkpoint, a Hub id or a bundle.")
]
ModelListArgument = Annotated[
    list[str], Argument("ONNX directories or files, checkpoints, Hub ids or bundles.")
]
DataFlag = Annotated[
    list[str] | None,
    Option(
        "A file, a directory, global-piqa (default) or sample. Repeatable.",
        panel=DATA_PANEL,
    ),
]
NewDirectoryFlag = Annotated[Path, Option("A new directory.")]
JsonFlag = Annotated[bool, Option("Print JSON instead of tables.", flag="--json")]


@click.group(cls=CommandGroup, context_settings={"max_content_width": 100})
@click.version_option(gpiqa_ort.__version__, message="gpiqa %(version)s")
def app() -> None:
    """Evaluate small, quantized language models on Global PIQA with ONNX Runtime."""


@app.add_function
def run(
    model: ModelArgument,
    data: DataFlag = None,
    out: Annotated[Path | None, Option("The run directory; by default, one in runs/.")] = None,
    as_json: JsonFlag = False,
    **options: Unpack[EvaluateKwargs],
) -> None:
    """Evaluate a model; print accuracy and throughput. The same command resumes."""
    result = gpiqa_ort.evaluate(model, data, out, **options)
    print_result(result, None if as_json else "build_run_view")


@app.add_function
def export(
    model: Annotated[str, Argument("A Hub id or a path: a checkpoint, or an fp32 ONNX model.")],
    out: NewDirectoryFlag,
    precision: Annotated[str | None, Option("fp32 (default), fp16, int8 or int4.")] = None,
    as_json: JsonFlag = False,
    **options: Unpack[SingleExportKwargs],
) -> None:
    """Export a checkpoint or an fp32 graph to a standard ONNX directory."""
    result = gpiqa_ort.export(model, out, precision, **options)
    print_result(result, None if as_json else "build_export_view")


@app.add_function
def compare(
    runs: Annotated[
        list[Path], Argument("Run directories, the baseline first, and any bench files.")
    ],
    fail_if_worse: FailIfWorseFlag = False,
    fail_unless_equivalent: FailUnlessEquivalentFlag = False,
    as_json: JsonFlag = False,
    **options: Unpack[CompareKwargs],
) -> None:
    """Compare runs with the first, item by item, and recommend one."""
    result = gpiqa_ort.compare(runs, **options)
    print_result(result, None if as_json else "build_comparison_view")
    enforce_gate(result, fail_if_worse, fail_unless_equivalent)


@app.add_function
def bench(
    model: ModelArgument,
    out: Annotated[Path | None, Option("A JSON file, for `gpiqa report`.")] = None,
    data: Annotated[
        list[str] | None,
        Option("Items to time by language; the sample by default.", panel=DATA_PANEL),
    ] = None,
    as_json: JsonFlag = False,
    **options: Unpack[BenchKwargs],
) -> None:
    """Measure latency and memory of the unmodified graph on stock ONNX Runtime."""
    result = gpiqa_ort.bench(model, out, data=data, **options)
    print_result(result, None if as_json else "build_bench_view", out)


@app.add_function
def sweep(
    models: ModelListArgument,
    data: DataFlag = None,
    out: Annotated[
        Path, Option("A directory, runs/sweep by default; finished steps in it are reused.")
    ] = Path("runs/sweep"),
    fail_if_worse: FailIfWorseFlag = False,
    fail_unless_equivalent: FailUnlessEquivalentFlag = False,
    as_json: JsonFlag = False,
    **options: Unpack[SweepKwargs],
) -> None:
    """Export, run, bench, compare and report at each precision or size."""
    result = gpiqa_ort.sweep(models, data, out, **options)
    print_result(result, None if as_json else "build_report_view")
    enforce_gate(result["comparison"], fail_if_worse, fail_unless_equivalent)


@app.add_function
def report(
    inputs: Annotated[list[Path], Argument("Run directories and bench files; the baseline first.")],
    out: Annotated[Path, Option("An HTML file.")],
    tables: Annotated[
        Path | None, Option("A directory for the tables as CSV and Markdown.")
    ] = None,
    as_json: JsonFlag = False,
    **options: Unpack[DecisionKwargs],
) -> None:
    """Write one self-contained HTML page."""
    result = gpiqa_ort.write_report(inputs, out, tables=tables, **options)
    print_result(result, None if as_json else "build_report_view", out)


@app.add_function
def bundle(
    models: ModelListArgument,
    out: Annotated[Path, Option("A ZIP file.")],
    data: DataFlag = None,
    as_json: JsonFlag = False,
    **options: Unpack[BundleKwargs],
) -> None:
    """Pack models and items into one archive, for an offline machine."""
    result = gpiqa_ort.bundle(models, data, out, **options)
    print_result(result, None if as_json else "build_bundle_view", out)


@app.add_function
def fetch(
    out: Annotated[Path, Option("A new directory, to pass as --data later.")],
    as_json: JsonFlag = False,
    **options: Unpack[ReleaseKwargs],
) -> None:
    """Download the benchmark into a directory, for offline runs."""
    print_result(gpiqa_ort.fetch(out, **options), None if as_json else "build_fetch_view")


@app.add_function
def merge(
    runs: Annotated[list[Path], Argument("The run directory of every shard.")],
    out: NewDirectoryFlag,
    as_json: JsonFlag = False,
) -> None:
    """Merge the shards of a run."""
    print_result(gpiqa_ort.merge(runs, out), None if as_json else "build_run_view")


@app.add_function
def convert(
    run: Annotated[Path, Argument("A run directory.")],
    out: Annotated[Path | None, Option("Also write the JSON to this file.")] = None,
) -> None:
    """Print a run as lm-eval's results JSON."""
    print_result(gpiqa_ort.convert(run, out), None, out)


@app.add_function
def cache(
    prune: Annotated[
        bool, Option("Remove the least recently used entries beyond the limit.")
    ] = False,
    max_size: Annotated[str | None, Option("Prune to this size, such as 500MB.")] = None,
    clear: Annotated[bool, Option("Remove every entry.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the cache's size, or prune it. Entries in use are never removed."""
    result = gpiqa_ort.cache(prune=prune, max_size=max_size, clear=clear)
    print_result(result, None if as_json else "build_cache_view")


@app.command(
    "lm-eval",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    add_help_option=False,
)
@click.pass_context
def run_lm_eval(context: click.Context) -> None:
    """Run lm-eval's own command line, with `--model gpiqa` available."""
    require_extra("lm-eval", "gpiqa lm-eval", "lm_eval")
    from lm_eval.__main__ import cli_evaluate

    import gpiqa_ort.workflows.harness  # noqa: F401

    sys.argv = ["lm-eval", *context.args]
    cli_evaluate()
