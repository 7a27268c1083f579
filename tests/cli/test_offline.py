"""With a local model and local data, no command uses the network or needs a writable home."""

from tests.support.directories import build_mount_command
from tests.support.environment import (
    GPIQA,
    TWO_CHOICES,
    read_records,
    run_command,
    wrap_without_network,
)

# A sitecustomize module that logs socket calls, and the telemetry setting at onnxruntime import.
AUDIT_HOOK_SOURCE = """
import os, sys

def log_event(event, arguments):
    is_ort_import = event == "import" and arguments[0] == "onnxruntime"
    if event in {"socket.connect", "socket.getaddrinfo", "socket.sendto"} or is_ort_import:
        with open(os.environ["AUDIT_LOG"], "a") as log:
            print(event, os.environ.get("ORT_DISABLE_TELEMETRY"), file=log)

sys.addaudithook(log_event)
"""


def test_commands_use_no_network_and_disable_telemetry(model_factory, llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK_SOURCE, "utf-8")
    (home := tmp_path / "home").mkdir()
    env_prefix = [
        "env",
        "-i",
        f"HOME={home}",
        f"PYTHONPATH={tmp_path}",
        f"AUDIT_LOG={tmp_path / 'log'}",
    ]
    for arguments in (
        ["export", model_factory.get_checkpoint("llama"), "--out", "model"],
        ["run", "model", "--data", TWO_CHOICES, "--out", "a"],
        ["run", "model", "--data", TWO_CHOICES, "--format", "prompted", "--max-new-tokens", 2],
        ["bundle", "model", "--data", TWO_CHOICES, "--out", "a.zip"],
        ["bench", "a.zip", "--prompt-lengths", 4, "--repeats", 1, "--out", "bench.json"],
        ["compare", "a", "a"],
        ["report", "a", "bench.json", "--out", "a.html"],
    ):
        run_command(wrap_without_network([*env_prefix, *GPIQA, *arguments]), cwd=tmp_path)
    assert set((tmp_path / "log").read_text("utf-8").splitlines()) == {"import 1"}
    written_directories = {
        path.relative_to(home).parts[1] for path in home.rglob("*") if path.is_file()
    }
    assert written_directories <= {"gpiqa", "matplotlib"}


def test_run_succeeds_with_read_only_model_and_home(llama, llama_copy, evaluate_model, tmp_path):
    (home := tmp_path / "home").mkdir()
    # Read-only mounts, because root ignores file permissions.
    script = (
        'for d in "$1" "$2"; do mount --bind -o ro "$d" "$d" || exit 9; done; shift 2; exec "$@"'
    )
    command = ["env", "-i", f"HOME={home}", *GPIQA, "run", llama_copy]
    command += ["--data", TWO_CHOICES, "--out", tmp_path / "out"]
    process = run_command([*build_mount_command(script), home, llama_copy, *command])
    assert "engine: packed" in process.stdout
    assert read_records(tmp_path / "out") == read_records(evaluate_model(llama))
