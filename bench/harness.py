"""The suite that compares gpiqa with lm-evaluation-harness."""

import json

from bench.generation import FRENCH
from bench.timing import (
    GPIQA,
    BenchmarkCase,
    build_speedup_rows,
    build_timing_rows,
    run_interleaved,
)


def create_lm_eval_case(workspace, name, backend, model_arguments, batch_sizes):
    """The backend `gpiqa` runs in this environment, and every other in that of the baselines."""
    task = {
        "task": "french",
        "dataset_path": "csv",
        "dataset_kwargs": {
            "data_files": {"test": str(workspace.get_language_file(FRENCH))},
            "delimiter": "\t",
            "keep_default_na": False,
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_target": "label",
        "doc_to_choice": "{{[solution0, solution1]}}",
        "metric_list": [{"metric": "acc_bytes", "aggregation": "mean", "higher_is_better": True}],
    }
    task_file = workspace.get_or_build(
        "task.yaml", lambda path: path.write_text(json.dumps(task), "utf-8")
    )
    if backend == "gpiqa":
        command = [*GPIQA, "lm-eval", "run"]
    else:
        command = [workspace.get_baseline_python(), "-m", "lm_eval", "run", "--device", "cpu"]
    command += ["--tasks", task_file, "--model", backend, "--model_args", model_arguments]
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(workspace.scratch_directory / "hf"),
        "OMP_NUM_THREADS": str(workspace.thread_count),
    }
    commands = {f"batch {size}": [*command, "--batch_size", size] for size in batch_sizes}
    return BenchmarkCase(
        f"lm-eval {name}", commands, r"acc_bytes\|\W+([\d.]+)", lambda _: environment
    )


def run_harness_suite(workspace, round_count):
    """The 100 French items, compared with two of lm-eval's backends."""

    def create_gpiqa_case(name, variant):
        model = workspace.get_export(variant)
        return workspace.create_gpiqa_case(name, model, [workspace.get_language_file(FRENCH)])

    hf_arguments = f"pretrained={workspace.get_checkpoint()},dtype=float32"
    fp32_arguments = f"pretrained={workspace.get_export('fp32')}"
    genai_arguments = f"pretrained={workspace.get_export('genai-int4')}"
    cases = [
        create_gpiqa_case("fp32", "fp32"),
        create_lm_eval_case(workspace, "float32", "hf", hf_arguments, (8, 16)),
        create_lm_eval_case(workspace, "on gpiqa, fp32", "gpiqa", fp32_arguments, [1]),
        create_gpiqa_case("int4, genai's export", "genai-int4"),
        create_lm_eval_case(workspace, "genai int4", "onnxruntime-genai", genai_arguments, [1]),
    ]
    results = run_interleaved(cases, round_count)
    pairs = [
        ("gpiqa fp32", "lm-eval float32"),
        ("lm-eval on gpiqa, fp32", "lm-eval float32"),
        ("gpiqa int4, genai's export", "lm-eval genai int4"),
    ]
    return results, [build_speedup_rows(results, pairs), build_timing_rows(results, "accuracy")]
