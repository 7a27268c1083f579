"""The `compare` command: paired comparison of finished runs with a baseline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from gpiqa_ort.analysis.comparison import Comparator
from gpiqa_ort.analysis.pairing import select_languages
from gpiqa_ort.analysis.recommendation import Candidate, recommend_run
from gpiqa_ort.analysis.thresholds import Requirements, Thresholds
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.paths import deduplicate_names
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.evaluation.bench_file import read_bench_file
from gpiqa_ort.evaluation.run_reader import Run, read_run
from gpiqa_ort.inputs.runs import (
    RunReference,
    partition_input_paths,
    resolve_run_path,
    resolve_run_paths,
)
from gpiqa_ort.options.commands import CompareKwargs
from gpiqa_ort.options.definition import expand_options, select_options
from gpiqa_ort.options.verdict import RequirementKwargs, ThresholdKwargs
from gpiqa_ort.report.comparison_json import (
    serialize_comparison,
    serialize_ranking,
    serialize_recommendation,
    serialize_requirements,
    serialize_run_header,
    serialize_thresholds,
)


@expand_options
def compare(runs: Sequence[RunReference], **options: Unpack[CompareKwargs]) -> Json:
    """Compare each of `runs`, a run directory or what `evaluate` returned, with the first.

    `runs` may also list bench files. Each entry of `comparisons` has a `verdict`: equivalent,
    worse, better or cannot tell. `recommendation` has the `run` to ship, or None, and the `reason`.
    """
    thresholds = Thresholds(**select_options(ThresholdKwargs, options))
    requirements = Requirements(**select_options(RequirementKwargs, options))
    run_paths, bench_paths = partition_input_paths(resolve_run_paths(runs))
    benches = list(map(read_bench_file, bench_paths))
    if len(run_paths) < 2:
        raise GpiqaError("give at least two runs: the baseline, then one or more candidates")

    def read_selected_run(path: Path) -> Run:
        return select_languages(read_run(path), options["languages"])

    baseline, reference = read_selected_run(run_paths[0]), None
    if options["reference"] is not None:
        reference = read_selected_run(resolve_run_path(options["reference"]))
    comparator = Comparator(baseline, thresholds, reference)
    names = deduplicate_names(
        (path if path.is_dir() else path.parent).resolve().name for path in run_paths
    )
    candidates = [Candidate(names[0], baseline.manifest.setup.model, None)]

    def compare_candidate(name: str, path: Path) -> Json:
        """Only one candidate's records are in memory at a time."""
        run = read_selected_run(path)
        comparison = comparator.compare(run)
        candidates.append(Candidate(name, run.manifest.setup.model, comparison))
        return serialize_comparison(run, comparison, thresholds)

    comparisons = list(map(compare_candidate, names[1:], run_paths[1:]))
    baseline_header = serialize_run_header(baseline)
    paths = dict(zip(names, (run["run"] for run in (baseline_header, *comparisons)), strict=True))
    recommendation = recommend_run(candidates, benches, requirements)
    assert recommendation.ranking
    return {
        "recommendation": serialize_recommendation(recommendation, paths),
        "ranking": serialize_ranking(recommendation.ranking, paths),
        "baseline": baseline_header,
        "reference": serialize_run_header(reference) if reference else None,
        "thresholds": serialize_thresholds(thresholds),
        "requirements": serialize_requirements(requirements),
        "comparisons": comparisons,
    }
