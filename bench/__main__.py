"""Runs suites, and writes their JSON, their tables in docs/performance.md, and the charts."""

import argparse
import dataclasses
import datetime
import json
import re
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

from bench import divergence, generation, harness, scoring, sizes, standalone
from bench.workspace import LLAMA_SDIST_VERSION, Workspace
from gpiqa_ort.common import machine
from gpiqa_ort.common.version import __version__
from gpiqa_ort.kernels import choose_instruction_set
from gpiqa_ort.report.tables import Table, render_markdown

ROOT = Path(__file__).parents[1]
# name: (function, default round count)
SUITES = {
    "completion": (scoring.run_completion_suite, 3),
    "harness": (harness.run_harness_suite, 2),
    "startup": (scoring.run_startup_suite, 5),
    "layouts": (scoring.run_layouts_suite, 3),
    "hybrids": (scoring.run_hybrids_suite, 2),
    "inputs": (scoring.run_inputs_suite, 2),
    "plain": (scoring.run_plain_suite, 2),
    "prompted": (generation.run_prompted_suite, 2),
    "generation": (generation.run_generation_suite, 2),
    "memory": (generation.run_memory_suite, 1),
    "commands": (standalone.run_commands_suite, 1),
    "sizes": (sizes.run_sizes_suite, 3),
    "divergence": (divergence.run_divergence_suite, 1),
}
CHART_CASES = (
    *("gpiqa int4", "gpiqa int8", "gpiqa fp32"),
    *("llama.cpp Q4_0", "llama.cpp Q8_0", "llama.cpp f32"),
)


def write_results(suite, round_count, results, tables):
    host, kernels = machine.describe_machine(), choose_instruction_set().name
    metadata = {
        "date": datetime.date.today().isoformat(),
        "machine": dataclasses.asdict(host),
        "kernels": kernels,
        "versions": {
            "gpiqa": __version__,
            "onnxruntime": version("onnxruntime"),
            "llama-cpp-python": LLAMA_SDIST_VERSION,
        },
    }
    text = json.dumps(metadata | {"results": results}, indent=1)
    (ROOT / f"bench/results/{suite}.json").write_text(text + "\n", "utf-8")
    markdown = "\n".join(render_markdown(Table.from_rows(suite, rows)) for rows in tables)
    rounds = "1 round" if round_count == 1 else f"{round_count} rounds"
    markdown += f"\nRelease {__version__}, `{kernels}` kernels, {host.cores} cores, {rounds}.\n"
    print(markdown, flush=True)
    page = ROOT / "docs/performance.md"
    table_pattern = re.compile(rf"(<!-- {suite} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        table_pattern.sub(lambda match: match[1] + markdown + match[2], page.read_text("utf-8")),
        "utf-8",
    )


def read_results(suite):
    return json.loads((ROOT / f"bench/results/{suite}.json").read_bytes())["results"]


def draw_speed_chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.add_subplot(
        xlabel="seconds for 100 Hungarian items, whole process (shorter is better)"
    )
    seconds = [statistics.median(results[name]["seconds"]) for name in CHART_CASES]
    colors = ["#0072b2" if name.startswith("gpiqa") else "#aaa" for name in CHART_CASES]
    axes.bar_label(axes.barh(CHART_CASES, seconds, color=colors), fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main():
    suite_help = "\n".join(f"{name:12}{function.__doc__}" for name, (function, _) in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m bench", epilog=suite_help, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="+", choices=SUITES, metavar="SUITE")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "gpiqa-bench"))
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data")
    parser.add_argument("--rounds", type=int)
    arguments = parser.parse_args()
    workspace = Workspace(arguments.scratch, arguments.data, machine.get_default_thread_count())
    for name in arguments.suites:
        run_suite, default_round_count = SUITES[name]
        round_count = arguments.rounds or default_round_count
        write_results(name, round_count, *run_suite(workspace, round_count))
    if "completion" in arguments.suites:
        draw_speed_chart(read_results("completion"), ROOT / "docs/images/speed.png")
    if "sizes" in arguments.suites:
        sizes.draw_size_chart(read_results("sizes"), ROOT / "docs/images/sizes.png")


if __name__ == "__main__":
    main()
