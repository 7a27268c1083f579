"""The `convert` command: a finished run as lm-eval's results JSON."""

from gpiqa_ort.common.files import resolve_output_path, write_json
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.evaluation.run_reader import read_run
from gpiqa_ort.inputs.runs import RunReference, resolve_run_path
from gpiqa_ort.report.lm_eval_json import build_lm_eval_json


def convert(run: RunReference, out: PathLike | None = None) -> Json:
    """Return `run` as lm-eval's results JSON, and write it to `out` if given.

    `run` is a run directory or what `evaluate` returned.
    """
    output_path = (
        None if out is None else resolve_output_path(out, b'"gpiqa_signature"', "converted run")
    )
    converted = build_lm_eval_json(read_run(resolve_run_path(run)))
    if output_path:
        write_json(output_path, converted)
    return converted
