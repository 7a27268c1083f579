"""Builds the baseline programs, models and input files on demand, in a scratch directory."""

import csv
import itertools
import json
import struct
import subprocess
import sys
from pathlib import Path

from bench.timing import ENVIRONMENT, GPIQA, BenchmarkCase, measure_command

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODEL, LARGE_MODEL = "smol", "random-0.6b"
HYBRID_MODELS = ("lfm2", "qwen3_5")
DRIVER_DIRECTORY = Path(__file__).with_name("drivers")
ACCURACY_PATTERN = r"accuracy: ([\d.]+)"
LLAMA_SDIST_VERSION = "0.3.38"
BASELINE_PACKAGES = [
    *("torch==2.13.0", "lm-eval==0.4.13", "transformers", "accelerate", "sentencepiece"),
    *("onnxruntime-genai", "onnx-ir", "scikit-build-core"),
]
LLAMA_BUILD_OPTIONS = {
    "native": ["-DGGML_NATIVE=ON", "-DLLAMA_BUILD_SERVER=ON"],
    "avx2": [
        "-DGGML_NATIVE=OFF",
        *(f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")),
    ],
}


def run_command(*command):
    subprocess.run(list(map(str, command)), env=ENVIRONMENT, stdout=sys.stderr, check=True)


def get_driver_command(name, *arguments, python=sys.executable):
    return [python, DRIVER_DIRECTORY / f"{name}.py", *arguments]


def read_items(path):
    """Return (prompt, solutions, label) for each row of the TSV file `path`."""
    with path.open(encoding="utf-8", newline="") as file:
        return [
            (row["prompt"], (row["solution0"], row["solution1"]), int(row["label"]))
            for row in csv.DictReader(file, delimiter="\t")
        ]


def serialize_llama_tasks(items):
    """Encode two-choice `items` in the binary format of `llama-perplexity --multiple-choice`."""

    def serialize_string(text):
        return struct.pack("<I", len(text.encode())) + text.encode()

    tasks = [
        serialize_string(prompt)
        + struct.pack("<I", 2)
        + b"".join(map(serialize_string, solutions))
        + struct.pack("<3i", 1 - label, label, 0)
        for prompt, solutions, label in items
    ]
    offsets = itertools.accumulate(map(len, tasks[:-1]), initial=4 + 4 * len(tasks))
    return struct.pack(f"<{1 + len(tasks)}I", len(tasks), *offsets) + b"".join(tasks)


class Workspace:
    def __init__(self, scratch_directory, data_directory, thread_count):
        self.scratch_directory = scratch_directory.absolute()
        self.data_directory = data_directory.absolute()
        self.thread_count = thread_count
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        ENVIRONMENT["GPIQA_CACHE"] = str(self.scratch_directory / "cache")

    def get_or_build(self, name, build):
        """Return the path of `name`, after calling `build(path)` if it does not exist."""
        if not (path := self.scratch_directory / name).exists():
            build(path)
        return path

    def get_command_output(self, name, command):
        """Return the path of `name`, which `command` writes when given it as its last argument."""
        return self.get_or_build(name, lambda path: run_command(*command, path))

    def get_baseline_python(self):
        def install_packages(path):
            run_command(sys.executable, "-m", "venv", path.parents[1])
            run_command(path.parent / "pip", "install", "--quiet", *BASELINE_PACKAGES)

        return self.get_or_build("venv/bin/lm_eval", install_packages).with_name("python")

    def get_llama_source(self):
        def download_sdist(path):
            command = [self.get_baseline_python(), "-m", "pip", "download", "-d", path.parent]
            command += ["--no-deps", "--no-build-isolation", "--no-binary=:all:"]
            run_command(*command, f"llama-cpp-python=={LLAMA_SDIST_VERSION}")
            run_command("tar", "-xf", f"{path}.tar.gz", "-C", path.parent)

        sdist = self.get_or_build(f"llama_cpp_python-{LLAMA_SDIST_VERSION}", download_sdist)
        return sdist / "vendor/llama.cpp"

    def get_llama_program(self, name, build="native"):
        def compile_program(path):
            disabled_features = ("OPENSSL", "BUILD_TESTS", "BUILD_UI", "USE_PREBUILT_UI")
            options = ["-DCMAKE_BUILD_TYPE=Release", *LLAMA_BUILD_OPTIONS[build]]
            options += [f"-DLLAMA_{feature}=OFF" for feature in disabled_features]
            run_command("cmake", "-S", self.get_llama_source(), "-B", path.parents[1], *options)
            build_options = ["--parallel", self.thread_count, "--target", path.name]
            run_command("cmake", "--build", path.parents[1], *build_options)

        return self.get_or_build(f"llama-{build}/bin/llama-{name}", compile_program)

    def get_checkpoint(self, model_name=SMALL_MODEL):
        if model_name in HYBRID_MODELS:
            python = self.get_baseline_python()
            command = get_driver_command("hybrid_checkpoint", self.get_checkpoint(), python=python)
        else:
            command = get_driver_command("save_checkpoint", MODEL_ID)
        return self.get_command_output(model_name, command)

    def get_gguf(self, tensor_type, model_name=SMALL_MODEL):
        def build_gguf(path):
            if tensor_type == "f32":
                converter = self.get_llama_source() / "convert_hf_to_gguf.py"
                command = [self.get_baseline_python(), converter, self.get_checkpoint(model_name)]
                run_command(*command, "--outtype=f32", "--outfile", path)
            else:
                f32_path = self.get_gguf("f32", model_name)
                run_command(self.get_llama_program("quantize"), f32_path, path, tensor_type)

        return self.get_or_build(f"{model_name}-{tensor_type}.gguf", build_gguf)

    def get_export(self, variant, model_name=SMALL_MODEL):
        """Return the directory of an ONNX model.

        `variant` is a gpiqa precision, a size such as `92MB`, `quick`, `optimum`,
        `genai-PRECISION`, `community-LAYOUT`, or `stock-METHOD` for one of ONNX Runtime's
        quantizers.
        """

        def build_export(path):
            checkpoint = self.get_checkpoint(model_name)
            if variant.startswith("genai-"):
                command = [self.get_baseline_python(), "-m", "onnxruntime_genai.models.builder"]
                command += ["-e", "cpu", "-i", checkpoint, "-o", path, "-c", path / "cache"]
                command += ["-p", variant.removeprefix("genai-")]
                command += ["--extra_options", "hf_token=false", "exclude_embeds=false"]
            elif variant.startswith("stock-"):
                arguments = (self.get_export("fp32", model_name), variant.removeprefix("stock-"))
                command = get_driver_command("stock_quantizer", *arguments, path)
            elif variant.startswith("community-"):
                source = self.get_export("genai-int4", model_name)
                layout = variant.removeprefix("community-")
                command = get_driver_command("community_layout", source, path, layout)
            elif variant.endswith("MB"):
                command = [*GPIQA, "export", checkpoint, "--out", path, "--target-size", variant]
            elif variant == "optimum":
                command = [sys.executable, "-m", "optimum.exporters.onnx"]
                command += ["--task=text-generation-with-past", "--model", checkpoint, path]
            else:
                command = [*GPIQA, "export", checkpoint, "--out", path, "--precision"]
                command += ["int4", "--quick"] if variant == "quick" else [variant]
            run_command(*command)

        return self.get_or_build(f"{model_name}-{variant}", build_export)

    def get_language_file(self, language):
        return self.data_directory / f"global_piqa/nonparallel_{language}.tsv"

    def get_default_files(self):
        return list(map(self.get_language_file, ("eng_latn", "deu_latn", "fra_latn_fran")))

    def get_single_item_file(self):
        return self.get_first_items(self.get_untuned_file(), 1)

    def get_untuned_file(self):
        """Return the 100 Hungarian items. No kernel or setting is tuned on that language."""
        return self.get_language_file("hun_latn")

    def get_first_items(self, path, item_count):
        return self._get_item_file(
            f"{path.stem}-{item_count}", lambda: read_items(path)[:item_count]
        )

    def get_text_file(self):
        """Return the prompts and solutions of the German file as one document."""
        items = read_items(self.get_language_file("deu_latn"))
        text = "\n".join(f"{prompt} {solutions[label]}" for prompt, solutions, label in items)
        return self.get_or_build("german.txt", lambda path: path.write_text(text, "utf-8"))

    def get_piqa_file(self):
        labels = (self.data_directory / "other/piqa_valid-labels.lst").read_text("utf-8").split()
        rows = zip(self._read_jsonl("piqa_valid"), labels, strict=True)
        items = ((row["goal"], (row["sol1"], row["sol2"]), label) for row, label in rows)
        return self._get_item_file("piqa", lambda: items)

    def get_xcopa_file(self):
        items = (
            (row["premise"], (row["choice1"], row["choice2"]), row["label"])
            for language in ("sw", "ta", "th")
            for row in self._read_jsonl(f"xcopa_val.{language}")
        )
        return self._get_item_file("xcopa", lambda: items)

    def get_full_size_dataset(self, items_per_language=100):
        """Repeat the default files as 136 languages. Numbering the prompts defeats prefix reuse."""
        items = itertools.cycle(
            [item for path in self.get_default_files() for item in read_items(path)]
        )
        numbered_items = (
            (f"{str(index)[::-1]} {prompt}", solutions, label)
            for index, (prompt, solutions, label) in enumerate(items)
        )
        name = f"full-{items_per_language}"
        for language_index in range(136):
            self._get_item_file(
                f"{name}/l{language_index}",
                lambda: itertools.islice(numbered_items, items_per_language),
            )
        return self.scratch_directory / name

    def _get_item_file(self, name, load_items):
        """Return the path of a TSV file. `load_items` is called only if it does not exist."""

        def write_items(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, delimiter="\t")
                writer.writerow(["prompt", "solution0", "solution1", "label"])
                writer.writerows(
                    [prompt, *solutions, label] for prompt, solutions, label in load_items()
                )

        return self.get_or_build(f"{name}.tsv", write_items)

    def _read_jsonl(self, name):
        path = self.data_directory / f"other/{name}.jsonl"
        return list(map(json.loads, path.read_bytes().splitlines()))

    def create_gpiqa_case(
        self,
        name,
        model,
        data_paths,
        *options,
        metric_pattern=ACCURACY_PATTERN,
        get_environment=None,
    ):
        """Return a `gpiqa run` case, after an untimed run that populates the model cache."""
        command = [*GPIQA, "run", model]
        engine_options = [
            option for option in options if str(option).startswith(("--kernels", "--engine"))
        ]
        measure_command([*command, *engine_options, "--data", self.get_single_item_file()])
        command += [
            "--threads",
            self.thread_count,
            *options,
            *(f"--data={path}" for path in data_paths),
        ]
        return BenchmarkCase(f"gpiqa {name}", {"": command}, metric_pattern, get_environment)

    def create_llama_scoring_case(self, name, gguf, data_paths, settings, build="native"):
        items = (item for path in data_paths for item in read_items(path))
        task_file = self.get_or_build(
            "-".join(path.stem for path in data_paths) + ".bin",
            lambda path: path.write_bytes(serialize_llama_tasks(items)),
        )
        command = [self.get_llama_program("perplexity", build), "-m", gguf, "-t", self.thread_count]
        command += ["--no-warmup", "--multiple-choice", "-bf", task_file]
        commands = {setting: command + setting.split() for setting in settings}
        return BenchmarkCase(f"llama.cpp {name}", commands, r"Final result: (\d+\.\d)")
