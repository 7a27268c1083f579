"""The suite with no baseline program: gpiqa's commands."""

import sys

from bench.timing import (
    GPIQA,
    BenchmarkCase,
    format_median_and_range,
    measure_command,
    run_interleaved,
)
from bench.workspace import get_driver_command


def format_flag(option, value):
    flag = "--" + option.replace("_", "-")
    return flag if value is True else f"{flag}={value}"


def run_commands_suite(workspace, round_count):
    """Every command, and its Python function, on small and large inputs."""
    model, checkpoint = str(workspace.get_export("int4")), str(workspace.get_checkpoint())
    single_item, xcopa = str(workspace.get_single_item_file()), str(workspace.get_xcopa_file())
    genai_model = str(workspace.get_export("genai-int4"))
    twenty_items = str(workspace.get_first_items(workspace.get_untuned_file(), 20))
    full_dataset, large_dataset = (
        str(workspace.get_full_size_dataset(size)) for size in (100, 1000)
    )

    def get_synthetic_run(data, seed, shard="1/1"):
        """Return a run directory with random scores, which avoids scoring 136,000 items."""
        name = f"synthetic-{data.rpartition('/')[2]}-{seed}-{shard.replace('/', 'of')}"
        command = get_driver_command("synthetic_run", model, data, seed, shard)
        return str(workspace.get_command_output(name, command))

    def get_synthetic_runs(data):
        return [get_synthetic_run(data, seed) for seed in range(3)]

    bundle = workspace.get_command_output(
        "bundle.zip", [*GPIQA, "bundle", model, "--data", full_dataset, "--out"]
    )
    board_options = {"data": single_item, "out": "out.zip", "platform": "linux-aarch64"}
    board_options |= {"wheels": True, "minimal": True}
    # name: (command, positional argument, options)
    invocations = {
        "run, 1 item": ("run", model, {"data": single_item}),
        "run, XCOPA, 300 items": ("run", model, {"data": xcopa}),
        "run, text, 20 kB": ("run", model, {"text": str(workspace.get_text_file())}),
        **{
            f"run, {option} {value}, {size}": ("run", genai_model, {"data": data, option: value})
            for option, value in (
                ("target", "arm-dotprod"),
                ("target", "arm-neon"),
                ("engine", "batched"),
            )
            for size, data in (("1 item", single_item), ("20 items", twenty_items))
        },
        "run, prompted, 1 item": ("run", model, {"data": single_item, "format": "prompted"}),
        "run, reading 136,000 items": (
            "run",
            model,
            {"data": large_dataset, "languages": "l0", "limit": 1},
        ),
        "run, a bundle, 1 item": ("run", str(bundle), {"languages": "l0", "limit": 1}),
        "export, int8": ("export", checkpoint, {"precision": "int8", "out": "out"}),
        "export, 100MB, calibration cached": (
            "export",
            checkpoint,
            {"target_size": "100MB", "out": "out"},
        ),
        "bench": ("bench", model, {}),
        "sweep, 1 model, 1 item": ("sweep", [model], {"data": single_item, "out": "out"}),
        "bundle, 13,600 items": ("bundle", [model], {"data": full_dataset, "out": "out.zip"}),
        "bundle, minimal aarch64 wheels": ("bundle", [model], board_options),
        "merge, 13,600 items": (
            "merge",
            [get_synthetic_run(full_dataset, 0, f"{index}/2") for index in (1, 2)],
            {"out": "out"},
        ),
        "convert, 13,600 items": ("convert", get_synthetic_run(full_dataset, 0), {}),
    }
    for size, data in (("1", single_item), ("13,600", full_dataset), ("136,000", large_dataset)):
        invocations[f"compare, 3 × {size}"] = ("compare", get_synthetic_runs(data), {})
        invocations[f"report, 3 × {size}"] = (
            "report",
            get_synthetic_runs(data),
            {"out": "out.html"},
        )

    cases = [BenchmarkCase(name, {"": [*GPIQA, name]}) for name in ("--help", "cache")]
    cache_script = "import gpiqa_ort; gpiqa_ort.cache()"
    cases.append(BenchmarkCase("cache (Python)", {"": [sys.executable, "-c", cache_script]}))
    for name, (command, positional, options) in invocations.items():
        arguments = [positional] if isinstance(positional, str) else positional
        flags = [format_flag(option, value) for option, value in options.items()]
        function = {"run": "evaluate", "report": "write_report"}.get(command, command)
        script = f"import gpiqa_ort; gpiqa_ort.{function}({positional!r}, **{options!r})"
        cases.append(BenchmarkCase(name, {"": [*GPIQA, command, *arguments, *flags]}))
        cases.append(BenchmarkCase(f"{name} (Python)", {"": [sys.executable, "-c", script]}))
        if {"wheels", "target_size"} & set(options) or (command == "run" and "1 item" in name):
            measure_command(cases[-2].commands[""])  # populates the cache
    results = run_interleaved(cases, round_count)
    results |= run_interleaved(
        [workspace.create_gpiqa_case("run, 2,720 items", model, [full_dataset], "--limit=20")], 1
    )
    rows = [
        {
            "command": name.removeprefix("gpiqa "),
            "seconds": format_median_and_range(record["seconds"]),
            "peak MB": str(record["peak_mb"]),
            "Python: seconds": format_median_and_range(python_record["seconds"])
            if (python_record := results.get(f"{name} (Python)"))
            else "",
            "Python: peak MB": str(python_record["peak_mb"]) if python_record else "",
        }
        for name, record in results.items()
        if "(Python)" not in name
    ]
    return results, [rows]
