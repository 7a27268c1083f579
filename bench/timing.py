"""Times whole processes in interleaved rounds, and formats the results as table rows.

Import no large library here: a child process inherits this process's RSS as its initial peak.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
GPIQA = [sys.executable, "-m", "gpiqa_ort"]


@dataclass
class Sample:
    seconds: float
    peak_mb: float
    output: str


def measure_command(command, get_environment=None):
    """Run `command` in a new working directory, so that it cannot resume an earlier run."""
    with tempfile.TemporaryDirectory() as working_directory, tempfile.TemporaryFile() as log_file:
        env = ENVIRONMENT | (get_environment(working_directory) if get_environment else {})
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=working_directory,
            env=env,
            stdout=log_file,
            stderr=log_file,
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        log_file.seek(0)
        output = log_file.read().decode(errors="replace")
    if process.returncode:
        sys.exit(f"{command} failed:\n{output[-3000:]}")
    return Sample(seconds, usage.ru_maxrss * 1024 / 1e6, output)


@dataclass
class BenchmarkCase:
    name: str
    commands: dict  # by setting; the first round runs all of them, later rounds only the fastest
    metric_pattern: str = ""  # regex that extracts a result, such as accuracy, from the output
    get_environment: Callable | None = None  # maps the working directory to extra variables
    samples: list = field(default_factory=list)
    seconds_by_setting: dict = field(default_factory=dict)  # of the first round

    def run_round(self):
        samples = {
            setting: measure_command(command, self.get_environment)
            for setting, command in self.commands.items()
        }
        fastest = min(samples, key=lambda setting: samples[setting].seconds)
        if not self.samples:
            self.seconds_by_setting = {
                setting: round(sample.seconds, 2) for setting, sample in samples.items()
            }
        self.commands = {fastest: self.commands[fastest]}
        self.samples.append(samples[fastest])
        print(
            f"{self.name}: {samples[fastest].seconds:.2f} s {fastest}", file=sys.stderr, flush=True
        )

    def to_record(self):
        output = self.samples[-1].output
        matches = re.findall(self.metric_pattern, output) if self.metric_pattern else []
        return {
            "seconds": [round(sample.seconds, 3) for sample in self.samples],
            "peak_mb": round(max(sample.peak_mb for sample in self.samples)),
            "setting": next(iter(self.commands)),
            "seconds_by_setting": self.seconds_by_setting,
            "metric": matches[-1] if matches else "",
        }


def run_interleaved(cases, round_count):
    for _ in range(round_count):
        for case in cases:
            case.run_round()
    return {case.name: case.to_record() for case in cases}


def format_median_and_range(values):
    median = f"{statistics.median(values):.2f}"
    return median if len(values) == 1 else f"{median} ({min(values):.2f}–{max(values):.2f})"


def compute_speedups(candidate, baseline):
    """Return one ratio per round, so that changes in machine load affect both records equally."""
    pairs = zip(candidate["seconds"], baseline["seconds"], strict=True)
    return [baseline_seconds / candidate_seconds for candidate_seconds, baseline_seconds in pairs]


def build_timing_rows(results, metric_name):
    return [
        {
            "program": name,
            "setting": record["setting"],
            "seconds": format_median_and_range(record["seconds"]),
            "peak MB": str(record["peak_mb"]),
            metric_name: record["metric"],
        }
        for name, record in results.items()
    ]


def build_speedup_rows(results, pairs):
    """`pairs` contains (candidate, baseline) keys of `results`."""
    return [
        {
            "gpiqa": candidate.removeprefix("gpiqa "),
            "baseline": baseline,
            "speedup": format_median_and_range(
                compute_speedups(results[candidate], results[baseline])
            ),
        }
        for candidate, baseline in pairs
    ]
