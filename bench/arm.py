"""The packed engine beside the aarch64 ONNX Runtime, on an emulated Cortex-A76.

Usage: python -m bench.arm [--scratch DIRECTORY] [--model NAME=DIRECTORY]...

It needs the aarch64 overlay that `make test` installs, and aarch64-linux-gnu-gcc. Emulation takes
about 0.2 s per token, so the inputs are small. Tokenizing and rewriting the graph run on the host;
a user's first run rewrites the graph once and caches it.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bench.timing import ENVIRONMENT
from bench.workspace import DRIVER_DIRECTORY, Workspace, get_driver_command, run_command
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.common.files import write_json
from gpiqa_ort.evaluation.completion import encode_items
from gpiqa_ort.graph.pipeline import write_packed_graphs
from gpiqa_ort.kernels import InstructionSet, choose_instruction_set
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.options.runtime import TARGETS

ROOT = Path(__file__).parents[1]
EMULATED_PYTHON = Path(sys.prefix, "overlays/aarch64/python")
CPU_MODEL = "cortex-a76"
EMULATED_ISA = InstructionSet("neondot", index=0, nr=16, target="arm-dotprod")
COUNTED_ITEM_COUNT = 3  # the first items of the file
COMPARED_ITEM_COUNT = 18  # its shortest items


class ArmBenchmark:
    """The measurements of one model. Each step's output is kept in the scratch directory."""

    def __init__(self, workspace, name, model_directory):
        self.workspace, self.name = workspace, name
        self.model = open_graph(model_directory / "model.onnx")

    def count_instructions(self):
        requests = self._get_requests("counted", lambda groups: groups[:COUNTED_ITEM_COUNT])
        plain = self._score_emulated(self.model.graph, requests)
        packed = self._score_emulated(self._get_packed_graphs(EMULATED_ISA), requests)
        counts = {"plain": plain["instructions"], "packed": packed["instructions"]}
        ratios = {key: counts["packed"][key] / count for key, count in counts["plain"].items()}
        return {"items": COUNTED_ITEM_COUNT, "tokens": packed["tokens"], **counts, "ratio": ratios}

    def compare_targets(self):
        """Return the mean absolute error of a choice's log-prob, by target, in nats."""

        def select_shortest(groups):
            groups.sort(key=lambda group: sum(len(tokens) for tokens, _ in group))
            return groups[:COMPARED_ITEM_COUNT]

        requests = self._get_requests("compared", select_shortest)
        expected = np.array(self._score_emulated(self.model.graph, requests)["logprobs"])
        errors = {}
        for target in TARGETS:
            graphs = self._get_packed_graphs(choose_instruction_set(target=target))
            command = get_driver_command("score_requests", graphs, requests)
            output = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
            errors[target] = np.abs(output["logprobs"] - expected)
        return {
            "choices": len(expected),
            "mean_absolute_error": {target: errors[target].mean() for target in TARGETS},
            "arm_dotprod_closer_than_x86": int((errors["arm-dotprod"] < errors["x86"]).sum()),
        }

    def _get_requests(self, label, select_groups):
        def write_requests(path):
            items = load_items(self.workspace.get_language_file("eng_latn"), Selection()).items
            groups = [
                [(request.tokens.tolist(), request.start) for request in encoded.requests]
                for encoded in encode_items(items, self.model.load_tokenizer(), self.model.config)
            ]
            path.write_text(json.dumps(select_groups(groups)), "utf-8")

        return self.workspace.get_or_build(f"arm-{self.name}-{label}.json", write_requests)

    def _get_packed_graphs(self, isa):
        def write_graphs(path):
            path.parent.mkdir(exist_ok=True)
            write_json(path, write_packed_graphs(self.model, path.parent, isa))

        name = f"arm-{self.name}-{isa.name}-{isa.target}/packed.json"
        return self.workspace.get_or_build(name, write_graphs).parent

    def _score_emulated(self, model_path, requests):
        def write_output(path):
            environment = {"QEMU_CPU": CPU_MODEL, "QEMU_PLUGIN": str(get_plugin(self.workspace))}
            python_path = f"{ROOT}:{get_aarch64_tokenizers(self.workspace)}"
            environment |= {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"}
            if model_path.is_dir():
                environment["GPIQA_KERNELS"] = str(get_aarch64_library(self.workspace))
            process = subprocess.run(
                get_driver_command("score_requests", model_path, requests, python=EMULATED_PYTHON),
                env=ENVIRONMENT | environment,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                raise RuntimeError(process.stderr)
            start, end = map(int, re.findall(r"^instructions: (\d+)", process.stderr, re.MULTILINE))
            counts = {"start_up": start, "scoring": end - start, "total": end}
            write_json(path, json.loads(process.stdout) | {"instructions": counts})

        name = f"{requests.stem}-{'packed' if model_path.is_dir() else 'plain'}.json"
        return json.loads(self.workspace.get_or_build(name, write_output).read_bytes())


def get_plugin(workspace):
    command = ["cc", "-O2", "-shared", "-fPIC", DRIVER_DIRECTORY / "count_instructions.c", "-o"]
    return workspace.get_command_output("count_instructions.so", command)


def get_aarch64_tokenizers(workspace):
    """The plain engine imports the package, and the overlay does not have it."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "tokenizers<1"]
    command += ["--only-binary=:all:", "--platform=manylinux2014_aarch64", "--target"]
    return workspace.get_command_output("aarch64-tokenizers", command)


def get_aarch64_library(workspace):
    def build_library(path):
        options = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"]
        run_command("cmake", "-S", ROOT, "-B", path.parent, *options)
        run_command("cmake", "--build", path.parent)

    return workspace.get_or_build("aarch64/libgpiqa_kernels.so", build_library)


def main():
    parser = argparse.ArgumentParser("python -m bench.arm", description=__doc__.splitlines()[0])
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "gpiqa-bench"))
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data")
    parser.add_argument(
        "--model",
        action="append",
        metavar="NAME=DIRECTORY",
        help="Repeatable; default: genai-int4 and int4. Targets are compared on the first.",
    )
    arguments = parser.parse_args()
    workspace = Workspace(arguments.scratch, arguments.data, 1)
    models = dict(entry.split("=", 1) for entry in arguments.model or ()) or {
        variant: workspace.get_export(variant) for variant in ("genai-int4", "int4")
    }
    benchmarks = [ArmBenchmark(workspace, name, Path(path)) for name, path in models.items()]
    results = {
        "instructions": {entry.name: entry.count_instructions() for entry in benchmarks},
        "targets": {benchmarks[0].name: benchmarks[0].compare_targets()},
    }
    metadata = {"cpu": CPU_MODEL, "versions": {"onnxruntime": version("onnxruntime")}}
    text = json.dumps(metadata | {"results": results}, indent=1)
    (ROOT / "bench/results/arm.json").write_text(text + "\n", "utf-8")
    print(text)


if __name__ == "__main__":
    main()
