"""Exact KL against file size, for gpiqa's exports, llama.cpp and ONNX Runtime's quantizers."""

import json
import re
import statistics

from bench.timing import GPIQA, format_median_and_range, measure_command
from bench.workspace import get_driver_command, read_items, run_command
from gpiqa_ort.common.digests import compute_file_digest

LANGUAGES = ("deu_latn", "fra_latn_fran", "hun_latn")
ITEMS_PER_LANGUAGE = 40
CHUNK_LENGTH = 128
LLAMA_TYPES = ("IQ4_NL", "Q4_1", "Q4_K_M", "Q5_0", "Q5_K_M", "Q5_1")
# By name in the tables: the variant of `Workspace.get_export`.
GPIQA_EXPORTS = {
    **{f"gpiqa --target-size {size}MB": f"{size}MB" for size in (92, 106, 112)},
    "gpiqa int4": "int4",
}
# It has 4-bit layers with no zero points, float32 scales and an 8-bit embedding, as 0.1.0's int4.
DECODE_BASELINE = "ONNX Runtime's RTN, 8-bit embedding"
OTHER_EXPORTS = {
    DECODE_BASELINE: "stock-rtn",
    "ONNX Runtime's k-quant, 8-bit embedding": "stock-k-quant",
}
BENCH_OPTIONS = ("--prompt-lengths=32", "--new-tokens=48", "--repeats=3", "--limit=1")


def run_sizes_suite(workspace, round_count):
    """Exact KL at each file size, compared with llama.cpp and ONNX Runtime's quantizers."""
    results = {f"llama.cpp {name}": measure_gguf(workspace, name) for name in LLAMA_TYPES}
    variants = GPIQA_EXPORTS | OTHER_EXPORTS
    results |= {name: measure_export(workspace, variant) for name, variant in variants.items()}
    timed_names = [*GPIQA_EXPORTS, DECODE_BASELINE]
    for name in timed_names * round_count:
        command = [*GPIQA, "bench", workspace.get_export(variants[name]), *BENCH_OPTIONS]
        command += ["--data", workspace.get_single_item_file(), "--json"]
        output = measure_command(command).output
        [row] = json.loads(output[output.index("{") :])["measurements"]
        results[name].setdefault("decode_rates", []).append(row["decode_tokens_per_second"])
        results[name].setdefault("peak_mb", []).append(row["peak_memory_bytes"] / 1e6)
    all_rows = [
        {"file": name, **_format_quality_cells(record)}
        for name, record in sorted(results.items(), key=lambda entry: entry[1]["mb"])
    ]
    return results, [
        [_format_ratio_row(name, results) for name in GPIQA_EXPORTS],
        [_format_speed_row(name, results) for name in timed_names],
        all_rows,
    ]


def get_llama_reference(workspace):
    """Return llama.cpp's file of fp32 log-probs. It also holds the token ids of the chunks."""

    def write_text(path):
        lines = (
            f"{prompt} {solutions[label]}\n"
            for items in map(read_items, map(workspace.get_language_file, LANGUAGES))
            for prompt, solutions, label in items[:ITEMS_PER_LANGUAGE]
        )
        path.write_text("".join(lines), "utf-8")

    command = _get_llama_command(workspace, "perplexity", workspace.get_gguf("f32"))
    command += ["-f", workspace.get_or_build("scored.txt", write_text), "--kl-divergence-base"]
    return workspace.get_command_output("llama-reference.kld", command)


def get_imatrix(workspace):
    text_command = get_driver_command("calibration_text", workspace.get_export("fp32"))
    command = _get_llama_command(workspace, "imatrix", workspace.get_gguf("f32"))
    command += ["-f", workspace.get_command_output("calibration.txt", text_command)]
    return workspace.get_command_output("imatrix.gguf", [*command, "--no-ppl", "-o"])


def measure_gguf(workspace, tensor_type):
    def quantize_model(path):
        command = [workspace.get_llama_program("quantize"), "--imatrix", get_imatrix(workspace)]
        run_command(*command, workspace.get_gguf("f32"), path, tensor_type, workspace.thread_count)

    def write_log(path):
        command = _get_llama_command(workspace, "perplexity", gguf)
        command += ["--kl-divergence", "--kl-divergence-base", get_llama_reference(workspace)]
        path.write_text(measure_command(command).output, "utf-8")

    gguf = workspace.get_or_build(f"imatrix-{tensor_type}.gguf", quantize_model)
    log = workspace.get_or_build(f"kl-{tensor_type}.log", write_log).read_text("utf-8")
    kl, error = re.search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", log).groups()
    return {
        "mb": gguf.stat().st_size / 1e6,
        "kl": float(kl),
        "kl_standard_error": float(error),
        "top1": float(re.search(r"Same top p: +([\d.]+)", log)[1]) / 100,
    }


def measure_export(workspace, variant):
    def get_command(model):
        arguments = (get_llama_reference(workspace), model, workspace.thread_count)
        return get_driver_command("chunk_kl", *arguments)

    reference = workspace.get_command_output(
        "onnx-reference.npy", get_command(workspace.get_export("fp32"))
    )
    model = workspace.get_export(variant)
    files = sorted(model.glob("model.onnx*"))
    name = f"kl-{variant}-{'-'.join(compute_file_digest(file)[:8] for file in files)}.json"
    path = workspace.get_command_output(name, [*get_command(model), reference])
    return {"mb": sum(file.stat().st_size for file in files) / 1e6} | json.loads(path.read_bytes())


def _get_llama_command(workspace, program, gguf):
    options = ["-c", CHUNK_LENGTH, "-b", 4 * CHUNK_LENGTH, "-t", workspace.thread_count]
    return [workspace.get_llama_program(program), "-m", gguf, *options]


def _format_quality_cells(record):
    return {
        "MB": f"{record['mb']:.1f}",
        "KL": f"{record['kl']:.4f}",
        "top-1 %": f"{100 * record['top1']:.1f}",
    }


def _format_ratio_row(name, results):
    """Sizes are compared in whole MB, which admits a slightly larger file of llama.cpp's."""
    record = results[name]
    candidates = [
        other_name
        for other_name, other in results.items()
        if other_name.startswith("llama.cpp") and round(other["mb"]) <= round(record["mb"])
    ]
    row = {"export": name.removeprefix("gpiqa "), **_format_quality_cells(record)}
    if best_name := min(candidates, key=lambda name: results[name]["kl"], default=None):
        best = results[best_name]
        row |= {
            "llama.cpp's best": best_name.removeprefix("llama.cpp "),
            "its MB": f"{best['mb']:.1f}",
            "its KL": f"{best['kl']:.4f}",
            "KL ratio": f"{record['kl'] / best['kl']:.2f}",
        }
    return row


def _format_speed_row(name, results):
    rates, baseline_rates = results[name]["decode_rates"], results[DECODE_BASELINE]["decode_rates"]
    ratios = [rate / baseline for rate, baseline in zip(rates, baseline_rates, strict=True)]
    return {
        "file": name,
        "peak MB": f"{max(results[name]['peak_mb']):.0f}",
        "decode tokens/s": f"{statistics.median(rates):.0f}",
        "relative decode rate": format_median_and_range(ratios),
    }


def draw_size_chart(results, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="file size, MB", yscale="log")
    axes.set_ylabel("KL from fp32, nats per token (lower is better)")
    llama_names = [name for name in results if name.startswith("llama.cpp")]
    for label, names, style, color in (
        ("gpiqa --target-size", GPIQA_EXPORTS.keys() - {"gpiqa int4"}, "o-", "#0072b2"),
        ("gpiqa --precision int4", ["gpiqa int4"], "D", "#56b4e9"),
        ("llama.cpp with an imatrix", llama_names, "s-", "#e69f00"),
        ("ONNX Runtime's RTN and k-quant", OTHER_EXPORTS, "x", "#777"),
    ):
        points = sorted((results[name]["mb"], results[name]["kl"], name) for name in names)
        if names is llama_names:  # keep those that no smaller one beats
            points = [
                point
                for index, point in enumerate(points)
                if all(point[1] < smaller[1] for smaller in points[:index])
            ]
            for size, kl, name in points:
                text = name.removeprefix("llama.cpp ")
                axes.annotate(text, (size, kl), (6, 1), textcoords="offset points", fontsize=7)
        sizes, kls, _ = zip(*points, strict=True)
        axes.plot(sizes, kls, style, color=color, label=label, markersize=5)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e4e4e4")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
