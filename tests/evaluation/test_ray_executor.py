"""The Ray executor. Ray runs only in a private network namespace, with usage statistics off."""

import json
import sys

from gpiqa_ort.common.machine import get_default_thread_count
from tests.support.environment import (
    GPIQA,
    ROOT,
    make_item,
    read_records,
    run_command,
    wrap_without_network,
)

RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": 0}


def test_task_of_killed_actor_is_retried(model_factory, evaluate_model, tmp_path):
    model = model_factory.get_export("llama", "int4")
    options = {"format": "prompted", "max_new_tokens": 200}
    script = ROOT / "tests/support/kill_ray_actor.py"
    command = [sys.executable, script, model, "sample", tmp_path / "ray"]
    run_command(wrap_without_network([*command, json.dumps(options)]), env=RAY_ENVIRONMENT)
    baseline = evaluate_model(model, "sample", **options)
    results = json.loads((tmp_path / "ray/results.json").read_bytes())
    assert read_records(tmp_path / "ray") == read_records(baseline)
    assert results["signature"] == baseline["signature"]
    assert results["timing"]["starts"] == get_default_thread_count() + 1


def test_actor_error_is_reported_as_one_line(llama, tmp_path):
    (data_path := tmp_path / "long.jsonl").write_text(
        json.dumps(make_item("p", "x " * 2000, "y")), "utf-8"
    )
    command = wrap_without_network([*GPIQA, "run", llama, "--data", data_path, "--ray", "local"])
    process = run_command(command, status=1, env=RAY_ENVIRONMENT, cwd=tmp_path)
    assert process.stderr.splitlines()[-1].startswith("error: long.jsonl, item 0")
    assert "Traceback" not in process.stderr
