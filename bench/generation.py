"""Suites for the prompted format, at int4."""

from bench.timing import BenchmarkCase, build_speedup_rows, build_timing_rows, run_interleaved
from bench.workspace import LARGE_MODEL, get_driver_command

MEAN_PROMPT_TOKEN_COUNT = 134  # of the English file
NEW_TOKENS_PATTERN = r"new.tokens\W+(\d+)"
ENGLISH, FRENCH = "eng_latn", "fra_latn_fran"


def create_gpiqa_case(
    workspace, name, model, item_count, max_new_tokens, *options, language=ENGLISH
):
    options = ["--format=prompted", "--json", "--limit", item_count, *options]
    options += ["--max-new-tokens", max_new_tokens]
    data_paths = [workspace.get_language_file(language)]
    return workspace.create_gpiqa_case(
        name, model, data_paths, *options, metric_pattern=r'"decode_tokens": (\d+)'
    )


def get_prompt_file(workspace, item_count, language=ENGLISH):
    model, data_path = workspace.get_export("int4"), workspace.get_language_file(language)
    command = get_driver_command("render_prompts", model, data_path, item_count)
    return workspace.get_command_output(f"prompts-{language}-{item_count}.json", command)


def get_server_commands(workspace, prompt_file, max_new_tokens, ignore_eos, *batch_sizes):
    server, gguf = workspace.get_llama_program("server"), workspace.get_gguf("Q4_0")
    command = get_driver_command("llama_server", server, gguf, workspace.thread_count)
    arguments = [prompt_file, max_new_tokens, ignore_eos]
    return {f"server, {size} parallel": [*command, size, *arguments] for size in batch_sizes}


def get_batched_bench_commands(workspace, item_count, max_new_tokens, *batch_sizes):
    """llama-batched-bench skips sampling, so its time is a lower bound for llama.cpp."""
    command = [workspace.get_llama_program("batched-bench"), "-m", workspace.get_gguf("Q4_0")]
    command += ["-t", workspace.thread_count]
    command += ["-npp", MEAN_PROMPT_TOKEN_COUNT, "-ntg", max_new_tokens]
    return {
        f"batched-bench, {size} parallel": [
            *command,
            *("-c", size * (MEAN_PROMPT_TOKEN_COUNT + max_new_tokens)),
            *("-npl", ",".join([str(size)] * (item_count // size))),
        ]
        for size in batch_sizes
    }


def run_pairs(case_pairs, round_count):
    """Time each (gpiqa case, baseline case), and return the results and their tables."""
    cases = {case.name: case for pair in case_pairs for case in pair}
    results = run_interleaved(cases.values(), round_count)
    pairs = [(candidate.name, baseline.name) for candidate, baseline in case_pairs]
    return results, [build_speedup_rows(results, pairs), build_timing_rows(results, "new tokens")]


def run_prompted_suite(workspace, round_count):
    """100 greedy completions, and one sampled sequence, compared with llama.cpp."""
    model, prompt_file = workspace.get_export("int4"), get_prompt_file(workspace, 100, FRENCH)
    server_commands = get_server_commands(workspace, prompt_file, 128, "no", 16, 32)
    server_case = BenchmarkCase("llama.cpp greedy", server_commands, NEW_TOKENS_PATTERN)
    models = {"greedy": model, "greedy, genai's export": workspace.get_export("genai-int4")}
    case_pairs = [
        (
            create_gpiqa_case(workspace, name, path, 100, 128, "--temperature=0", language=FRENCH),
            server_case,
        )
        for name, path in models.items()
    ]
    case_pairs += [
        (
            create_gpiqa_case(workspace, "1 × 512", model, 1, 512, "--ignore-eos"),
            BenchmarkCase("llama.cpp 1 × 512", get_batched_bench_commands(workspace, 1, 512, 1)),
        ),
    ]
    return run_pairs(case_pairs, round_count)


def run_generation_suite(workspace, round_count):
    """Fixed-length batches, compared with llama.cpp, and greedy ones, with onnxruntime-genai."""
    model, genai_model = workspace.get_export("int4"), workspace.get_export("genai-int4")
    genai_command = get_driver_command(
        "genai_generate",
        genai_model,
        get_prompt_file(workspace, 32),
        128,
        python=workspace.get_baseline_python(),
    )
    genai_commands = {f"batch {size}": [*genai_command, size] for size in (1, 16)}
    case_pairs = [
        (
            create_gpiqa_case(workspace, "32 × 128", model, 32, 128, "--ignore-eos"),
            BenchmarkCase(
                "llama.cpp 32 × 128",
                get_batched_bench_commands(workspace, 32, 128, 32)
                | get_server_commands(workspace, get_prompt_file(workspace, 32), 128, "yes", 32),
            ),
        ),
        (
            create_gpiqa_case(workspace, "4 × 1,024", model, 4, 1024, "--ignore-eos"),
            BenchmarkCase("llama.cpp 4 × 1,024", get_batched_bench_commands(workspace, 4, 1024, 4)),
        ),
        (
            create_gpiqa_case(
                workspace, "greedy, genai's export", genai_model, 32, 128, "--temperature=0"
            ),
            BenchmarkCase("onnxruntime-genai", genai_commands, NEW_TOKENS_PATTERN),
        ),
    ]
    return run_pairs(case_pairs, round_count)


def run_memory_suite(workspace, round_count):
    """Peak memory with --memory 1.5GB when every completion has 2,048 tokens."""
    workloads = [
        ("SmolLM2, 46 KB a token, 20 items", workspace.get_export("int4"), 20),
        ("0.6B, 229 KB a token, 2 items", workspace.get_export("quick", LARGE_MODEL), 2),
    ]
    cases = [
        create_gpiqa_case(workspace, *workload, 2048, "--ignore-eos", "--memory=1.5GB")
        for workload in workloads
    ]
    records = run_interleaved(cases, round_count)
    results = {name: {"peak_mb": record["peak_mb"]} for name, record in records.items()}
    rows = [{"run": name, "peak MB": str(record["peak_mb"])} for name, record in results.items()]
    return results, [rows]
