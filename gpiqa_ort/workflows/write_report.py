"""The `report` command: an HTML page and its tables, from runs and bench files."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from gpiqa_ort.analysis.thresholds import Requirements, Thresholds
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import write_text
from gpiqa_ort.common.paths import PathLike, escape_undecodable, sanitize_file_name
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.evaluation.bench_file import read_bench_file
from gpiqa_ort.evaluation.run_reader import Run, read_run
from gpiqa_ort.inputs.runs import (
    RunReference,
    partition_input_paths,
    resolve_run_path,
    resolve_run_paths,
)
from gpiqa_ort.options.definition import expand_options, select_options
from gpiqa_ort.options.verdict import DecisionKwargs, RequirementKwargs, ThresholdKwargs
from gpiqa_ort.report.comparison_json import serialize_recommendation
from gpiqa_ort.report.data import build_report_data
from gpiqa_ort.report.output_files import TableDirectory, resolve_page_path
from gpiqa_ort.report.overview import format_chance_findings
from gpiqa_ort.report.page import render_page
from gpiqa_ort.report.sections import build_sections
from gpiqa_ort.report.sections.summary import format_ranking_lines, format_verdict_lines
from gpiqa_ort.report.tables import render_csv, render_markdown


@expand_options
def write_report(
    inputs: RunReference | Sequence[RunReference],
    out: PathLike,
    *,
    tables: PathLike | None = None,
    **options: Unpack[DecisionKwargs],
) -> Json:
    """Write the page `out` from `inputs`: run directories, results of `evaluate` and bench files.

    The first run is the baseline. `tables` is a directory for every table as CSV and Markdown.
    """
    page_path = resolve_page_path(out)
    input_paths = resolve_run_paths(inputs)
    if not input_paths:
        raise GpiqaError("the list is empty; give at least one run directory or bench file")
    thresholds = Thresholds(**select_options(ThresholdKwargs, options))
    requirements = Requirements(**select_options(RequirementKwargs, options))
    run_paths, bench_paths = partition_input_paths(input_paths)
    if not run_paths and (requirements != Requirements() or options["reference"] is not None):
        raise GpiqaError(
            "--reference, --max-size, --max-peak-memory and --min-decode-rate apply to runs; "
            "give run directories before the bench files"
        )
    runs, benches = list(map(read_run, run_paths)), list(map(read_bench_file, bench_paths))
    reference = None
    if options["reference"] is not None:
        reference = _make_directory_printable(read_run(resolve_run_path(options["reference"])))
    data = build_report_data(
        list(map(_make_directory_printable, runs)), benches, thresholds, requirements, reference
    )
    sections = build_sections(data)
    page_text = render_page(data, sections)
    all_tables = [table for section in sections for table in section.tables]
    if tables:
        contents = {
            f"{sanitize_file_name(table.title.lower())}.{suffix}": render(table).encode(
                errors="backslashreplace"
            )
            for table in all_tables
            for suffix, render in (("csv", render_csv), ("md", render_markdown))
        }
        TableDirectory(Path(tables).expanduser(), page_path).replace(contents)
    write_text(page_path, page_text)
    paths = {entry.name: str(run.directory) for entry, run in zip(data.entries, runs, strict=True)}
    return {
        "recommendation": data.recommendation
        and serialize_recommendation(data.recommendation, paths),
        "findings": [*format_ranking_lines(data), *format_chance_findings(data)],
        "page": str(page_path),
        "summary": vars(all_tables[0]),
        "verdicts": format_verdict_lines(data),
    }


def _make_directory_printable(run: Run) -> Run:
    return dataclasses.replace(run, directory=Path(escape_undecodable(run.directory.resolve())))
