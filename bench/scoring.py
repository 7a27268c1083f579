"""Suites for the completion format."""

import itertools

from bench.timing import (
    BenchmarkCase,
    build_speedup_rows,
    build_timing_rows,
    format_median_and_range,
    run_interleaved,
)
from bench.workspace import (
    ACCURACY_PATTERN,
    HYBRID_MODELS,
    LARGE_MODEL,
    SMALL_MODEL,
    get_driver_command,
)
from gpiqa_ort.kernels import choose_instruction_set

LLAMA_SETTINGS = ("-c 256 -np 4", "-c 64 -np 8")


def run_completion_suite(workspace, round_count):
    """100 Hungarian items, compared with llama.cpp."""
    data_paths = [workspace.get_untuned_file()]

    def create_gpiqa_case(name, variant, *options):
        model = workspace.get_export(variant)
        return workspace.create_gpiqa_case(name, model, data_paths, *options)

    def create_llama_case(tensor_type, suffix="", build="native", settings=LLAMA_SETTINGS):
        gguf = workspace.get_gguf(tensor_type)
        return workspace.create_llama_scoring_case(
            tensor_type + suffix, gguf, data_paths, settings, build
        )

    q4_settings = (*LLAMA_SETTINGS, "-c 128 -np 4 -ub 128", "-c 256 -np 4 -fa off")
    cases = [
        create_gpiqa_case("int4", "int4"),
        create_llama_case("Q4_0", settings=q4_settings),
        create_gpiqa_case("int4, genai's export", "genai-int4"),
        create_gpiqa_case("int8", "int8"),
        create_llama_case("Q8_0"),
        create_gpiqa_case("fp32", "fp32"),
        create_llama_case("f32"),
    ]
    pairs = [
        ("gpiqa int4", "llama.cpp Q4_0"),
        ("gpiqa int4, genai's export", "llama.cpp Q4_0"),
        ("gpiqa int8", "llama.cpp Q8_0"),
        ("gpiqa fp32", "llama.cpp f32"),
    ]
    if "vnni" in choose_instruction_set().name:
        cases.append(create_gpiqa_case("int4, AVX2", "int4", "--kernels=avx2"))
        cases.append(create_llama_case("Q4_0", ", AVX2", "avx2"))
        pairs.append(("gpiqa int4, AVX2", "llama.cpp Q4_0, AVX2"))
    results = run_interleaved(cases, round_count)
    return results, [build_speedup_rows(results, pairs), build_timing_rows(results, "accuracy")]


def run_startup_suite(workspace, round_count):
    """One item, compared with llama.cpp, and the extra time of a model's first run."""
    data_paths, variants = [workspace.get_single_item_file()], ("int4", "genai-int4", "fp32")
    gguf = workspace.get_gguf("Q4_0")
    cases = [workspace.create_llama_scoring_case("Q4_0", gguf, data_paths, ["-c 64 -np 4"])]
    for variant in variants:
        model = workspace.get_export(variant)
        cases += [
            workspace.create_gpiqa_case(variant, model, data_paths),
            workspace.create_gpiqa_case(
                f"{variant}, first run",
                model,
                data_paths,
                get_environment=lambda directory: {"GPIQA_CACHE": directory},
            ),
        ]
    results = run_interleaved(cases, round_count)
    rows = []
    for variant in variants:
        later, first = (results[f"gpiqa {variant}{end}"]["seconds"] for end in ("", ", first run"))
        extra_seconds = [a - b for a, b in zip(first, later, strict=True)]
        rows.append(
            {
                "model": variant,
                "seconds": format_median_and_range(later),
                "extra seconds of the first run": format_median_and_range(extra_seconds),
            }
        )
    return results, [build_speedup_rows(results, [("gpiqa int4", "llama.cpp Q4_0")]), rows]


def run_layouts_suite(workspace, round_count):
    """onnx-community's layouts, compared with the same weights as genai exports them."""
    data_paths, variants = [workspace.get_untuned_file()], ("q4", "q4f16")
    cases = [workspace.create_gpiqa_case("int4", workspace.get_export("genai-int4"), data_paths)]
    for name in variants:
        model = workspace.get_export(f"community-{name}")
        cases.append(workspace.create_gpiqa_case(name, model, data_paths))
    results = run_interleaved(cases, round_count)
    pairs = [(f"gpiqa {name}", "gpiqa int4") for name in variants]
    return results, [build_speedup_rows(results, pairs)]


def run_hybrids_suite(workspace, round_count):
    """Models with recurrent state on the packed engine, compared with the plain engine."""
    data_paths = [workspace.get_first_items(workspace.get_untuned_file(), 15)]
    cases, pairs = [], []
    for model_name, precision in itertools.product(HYBRID_MODELS, ("fp32", "int4")):
        name = f"{model_name} {precision}"
        model = workspace.get_export(f"genai-{precision}", model_name)
        cases.append(workspace.create_gpiqa_case(name, model, data_paths))
        cases.append(
            workspace.create_gpiqa_case(f"{name}, plain", model, data_paths, "--engine=plain")
        )
        pairs.append((f"gpiqa {name}", f"gpiqa {name}, plain"))
    results = run_interleaved(cases, round_count)
    return results, [build_speedup_rows(results, pairs)]


def run_inputs_suite(workspace, round_count):
    """int4 and llama.cpp Q4_0 on long items, short items and a larger model."""
    sinhala, english = map(workspace.get_language_file, ("sin_sinh", "eng_latn"))
    piqa = workspace.get_piqa_file()
    workloads = {
        "Sinhala": (SMALL_MODEL, workspace.get_first_items(sinhala, 30), "-c 512 -np 4"),
        "PIQA": (SMALL_MODEL, workspace.get_first_items(piqa, 300), "-c 128 -np 4"),
        "0.6B, English": (LARGE_MODEL, workspace.get_first_items(english, 50), "-c 256 -np 4"),
    }
    cases = []
    for name, (model_name, data_path, llama_setting) in workloads.items():
        model = workspace.get_export("quick" if model_name == LARGE_MODEL else "int4", model_name)
        gguf = workspace.get_gguf("Q4_0", model_name)
        cases.append(workspace.create_gpiqa_case(name, model, [data_path]))
        cases.append(workspace.create_llama_scoring_case(name, gguf, [data_path], [llama_setting]))
    results = run_interleaved(cases, round_count)
    pairs = [(f"gpiqa {name}", f"llama.cpp {name}") for name in workloads]
    return results, [build_speedup_rows(results, pairs), build_timing_rows(results, "accuracy")]


def run_plain_suite(workspace, round_count):
    """The plain engine, compared with one ONNX Runtime forward pass per choice."""
    cases, pairs = [], []
    for variant in ("optimum", "genai-int4"):
        for language in ("deu_latn", "eng_latn"):
            name = f"{variant}, {language[:3]}"
            model, data_path = workspace.get_export(variant), workspace.get_language_file(language)
            command = get_driver_command(
                "one_pass_per_choice", model, data_path, workspace.thread_count
            )
            cases.append(workspace.create_gpiqa_case(name, model, [data_path], "--engine=plain"))
            cases.append(BenchmarkCase(f"loop {name}", {"": command}, ACCURACY_PATTERN))
            pairs.append((f"gpiqa {name}", f"loop {name}"))
    results = run_interleaved(cases, round_count)
    return results, [build_speedup_rows(results, pairs)]
