"""lm-eval's own Global PIQA tasks, configured to read local data_paths."""

import json
from pathlib import Path

import lm_eval
import yaml

from tests.support.environment import run_gpiqa


def read_task_template(task_group):
    return yaml.safe_load(
        (
            Path(lm_eval.__file__).parent / "tasks/global_piqa" / task_group / "_template"
        ).read_bytes()
    )


def run_lm_eval(model, data_paths, output_directory):
    tasks = []
    for path in data_paths:
        options = {"data_files": {"test": str(path)}, "delimiter": "\t", "keep_default_na": False}
        task = read_task_template("nonparallel_cloze") | {
            "dataset_path": "csv",
            "dataset_kwargs": options,
        }
        task["task"] = "global_piqa_nonparallel_cloze_" + path.stem.removeprefix("nonparallel_")
        tasks.append(output_directory / f"{path.stem}.yaml")
        tasks[-1].write_text(yaml.safe_dump(task), "utf-8")
    arguments = ["--model", "gpiqa", "--model_args", f"pretrained={model}", "--tasks", *tasks]
    offline_environment = {"HF_HOME": output_directory / "hf", "HF_HUB_OFFLINE": 1}
    run_gpiqa(
        "lm-eval",
        "run",
        *arguments,
        "--output_path",
        output_directory / "lm-eval",
        env=offline_environment,
    )
    [results_path] = output_directory.glob("lm-eval/**/results*.json")
    return json.loads(results_path.read_bytes())["results"]
