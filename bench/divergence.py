"""The accuracy of the KL estimate that run directories give."""

import json
import subprocess

from bench.timing import ENVIRONMENT, GPIQA
from bench.workspace import get_driver_command
from gpiqa_ort.evaluation.run_reader import read_run
from gpiqa_ort.evaluation.sketches import compare_sketches

LANGUAGES = ("eng_latn", "hun_latn", "sin_sinh")
PRECISIONS = ("fp32", "int8", "int4")
ITEM_LIMIT = 25


def run_divergence_suite(workspace, round_count):
    """KL and top-1 agreement from stored sketches, beside the exact values."""
    models, results = list(map(workspace.get_export, PRECISIONS)), {}

    def get_records(model, data):
        command = [*GPIQA, "run", model, f"--data={data}", f"--limit={ITEM_LIMIT}", "--out"]
        name = f"divergence-{model.name}-{data.stem}"
        return read_run(workspace.get_command_output(name, command)).records

    for language in LANGUAGES:
        data = workspace.get_language_file(language)
        baseline, *candidates = (get_records(model, data) for model in models)
        command = get_driver_command("exact_kl", data, str(ITEM_LIMIT), *models)
        exact_values = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
        for precision, candidate, (kl, agreement) in zip(
            PRECISIONS[1:], candidates, exact_values, strict=True
        ):
            divergences = compare_sketches(baseline, candidate)
            token_count = divergences.token_counts.sum()
            results[f"{precision}, {language}"] = {
                "exact_kl": kl,
                "estimated_kl": divergences.kl_sums.sum() / token_count,
                "exact_top1": agreement,
                "stored_top1": divergences.top1_match_counts.sum() / token_count,
            }
    rows = [
        {
            "export and language": name,
            "exact KL": f"{record['exact_kl']:.4f}",
            "estimate / exact": f"{record['estimated_kl'] / record['exact_kl']:.2f}",
            "exact top-1 %": f"{100 * record['exact_top1']:.1f}",
            "stored top-1 %": f"{100 * record['stored_top1']:.1f}",
        }
        for name, record in sorted(results.items())
    ]
    return results, [rows]
