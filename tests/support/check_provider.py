"""Checks a provider against the CPU, and times it beside transformers: `make test-gpu`."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnxruntime import OrtValue

from gpiqa_ort import evaluate
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.engine.interface import GenerationRequest, Prompt, SamplingParams
from gpiqa_ort.engine.loading import load_engine
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation.run_reader import read_run
from gpiqa_ort.evaluation.sketches import compare_sketches
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.provider import Provider, find_provider

# Mean absolute error per choice, in nats. GPUs do not quantize activations to int8.
TOLERANCES = {"fp32": 0.05, "fp16": 0.5, "int8": 1.5, "int4": 1.5}
MAX_KL_NATS = 0.02  # per token, from the sketches
MIN_FP32_MATCH_RATE = 0.9  # of whole replies; rounding changes a token at a near tie
MIN_GREEDY_MATCH_RATE = 0.5  # of other precisions, whose rounding changes many sampled tokens
MIN_TOKEN_MATCH_RATE = 0.97  # on equal logits
SAMPLINGS = {
    "greedy": SamplingParams(),
    "top-p": SamplingParams(0.8, 0.95),
    "top-k": SamplingParams(1.0, 0.9, 20),
}
COMPLETION_ITEM_COUNT, REPLY_COUNT, REPLY_TOKENS = 13_600, 1024, 128
PEER_SCRIPT = Path(__file__).with_name("transformers_peer.py")


def check_scores(model, data, provider, directory):
    """Yield (description, whether it passed)."""
    actual = evaluate(model, data, directory / "actual", provider=provider, progress=False)
    evaluate(model, data, directory / "expected", progress=False)
    yield (
        f"{actual['engine']} engine, {actual['share_of_nodes_on_cpu']:.0%} of nodes on the CPU, "
        f"warnings: {actual['warnings']}",
        actual["engine"] == "batched" and not any("CPU" in text for text in actual["warnings"]),
    )
    runs = [read_run(directory / name).records for name in ("actual", "expected")]
    logprobs = [np.concatenate([record.logprobs for record in records]) for records in runs]
    mean_error = np.abs(logprobs[0] - logprobs[1]).mean()
    tolerance = TOLERANCES[actual["model"]["precision"]]
    yield f"error {mean_error:.2g} nats per choice", mean_error <= tolerance
    divergences = compare_sketches(*runs)
    mean_kl = divergences.kl_sums.sum() / divergences.token_counts.sum()
    yield f"KL {mean_kl:.2g} nats per token", mean_kl <= MAX_KL_NATS


def generate_replies(engine, prompts, sampling, interrupted_step=None):
    """Return the tokens of each reply. After `interrupted_step`, resume with a new stream."""
    stream, replies = engine.generate(GenerationRequest(prompts, sampling)), {}
    for completions in itertools.islice(stream, interrupted_step):
        replies |= {index: completion.tokens for index, completion in completions.items()}
    if pending := [index for index in range(len(prompts)) if index not in replies]:
        outputs = stream.get_partial_outputs()
        partial_outputs = {new: outputs[old] for new, old in enumerate(pending) if old in outputs}
        pending_prompts = [prompts[index] for index in pending]
        request = GenerationRequest(pending_prompts, sampling, partial_outputs=partial_outputs)
        for completions in engine.generate(request):
            replies |= {pending[index]: reply.tokens for index, reply in completions.items()}
    return [replies[index] for index in range(len(prompts))]


def check_replies(model, data, provider):
    """Use fewer slots than prompts, and resume midway. Yield (description, whether it passed)."""
    directory = open_graph(Path(model, "model.onnx"))
    engine, reference = (
        load_engine(directory, RuntimeOptions(provider=name).resolve_defaults()).engine
        for name in (provider, "cpu")
    )
    while engine.name == "batched" and engine.sizer.limits.max_sequence_count > 8:
        engine.sizer.limits = engine.sizer.limits.halve()
    items = load_items(data, Selection()).items
    texts = [item.prompt for item in items[:: max(1, len(items) // 32)]]
    prompts = [
        Prompt(np.int32(token_ids), 2 + index % 7, (0, index))
        for index, token_ids in enumerate(directory.load_tokenizer().encode(texts))
        if token_ids
    ]
    is_fp32 = directory.graph_info.precision == "fp32"
    min_rate = MIN_FP32_MATCH_RATE if is_fp32 else MIN_GREEDY_MATCH_RATE
    for name in SAMPLINGS if is_fp32 else ["greedy"]:
        sampling = SAMPLINGS[name]
        actual = generate_replies(engine, prompts, sampling, interrupted_step=4)
        expected = generate_replies(reference, prompts, sampling)
        rate = np.mean([first == second for first, second in zip(actual, expected, strict=True)])
        yield f"{rate:.0%} of {name} replies match", rate >= min_rate


def check_sampler(provider_name):
    """Sample from the same logits, both flat and peaked, on the provider and on the CPU."""
    rng = np.random.default_rng(0)
    logits = np.float16(rng.normal(size=(128, 20_000)) * rng.uniform(0.5, 6, (128, 1)))
    uniforms = rng.random(len(logits))
    for name, sampling in SAMPLINGS.items():
        actual, expected = (
            LogitsReducer(provider).sample_tokens(
                OrtValue.ortvalue_from_numpy(logits), None, sampling, uniforms
            )
            for provider in (find_provider(provider_name), Provider())
        )
        rate = np.mean(actual == expected)
        yield f"{rate:.0%} of {name} tokens match", rate >= MIN_TOKEN_MATCH_RATE


def count_failures(subject, checks):
    failure_count = 0
    for description, is_passed in checks:
        print(f"{'ok' if is_passed else 'FAILED'}: {subject}: {description}", flush=True)
        failure_count += not is_passed
    return failure_count


def write_repeated_items(data, item_count, path):
    """Repeat the items of `data`. Numbering the prompts makes each item distinct."""
    items = itertools.islice(itertools.cycle(load_items(data, Selection()).items), item_count)
    with path.open("w", encoding="utf-8") as file:
        for index, item in enumerate(items):
            solutions = {f"solution{number}": text for number, text in enumerate(item.solutions)}
            fields = {"prompt": f"{str(index)[::-1]} {item.prompt}", "label": item.label}
            print(json.dumps(fields | solutions | {"language": item.language}), file=file)
    return path


def time_process(*arguments):
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def print_timings(model, data, provider, checkpoint, directory):
    prompted_options = ["--format", "prompted", "--max-new-tokens", REPLY_TOKENS, "--ignore-eos"]
    jobs = {
        f"{COMPLETION_ITEM_COUNT:,} items, completion": (COMPLETION_ITEM_COUNT, [], 0),
        f"{REPLY_COUNT:,} replies x {REPLY_TOKENS} tokens, sampled": (
            *(REPLY_COUNT, prompted_options, REPLY_TOKENS),
        ),
    }
    print(f"\n{model}, seconds for the whole process; gpiqa's is the median of 3\n")
    print("| job | gpiqa | transformers |\n|---|--:|--:|")
    for name, (item_count, options, new_token_count) in jobs.items():
        path = write_repeated_items(data, item_count, directory / f"{item_count}.jsonl")
        command = ["-m", "gpiqa_ort", "run", model, "--data", path, "--provider", provider]
        seconds = np.median(
            [time_process(*command, *options, "--out", f"{path}.{index}") for index in range(3)]
        )
        peer_seconds = time_process(PEER_SCRIPT, checkpoint, path, new_token_count)
        print(f"| {name} | {seconds:.1f} | {peer_seconds:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("provider")
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--checkpoint", help="time the first model beside this checkpoint")
    arguments = parser.parse_args()
    provider, data, failure_count = arguments.provider, arguments.data, 0
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as directory:
            checks = check_scores(model, data, provider, Path(directory))
            failure_count += count_failures(model, checks)
        failure_count += count_failures(model, check_replies(model, data, provider))
    failure_count += count_failures("sampler", check_sampler(provider))
    if arguments.checkpoint:
        with tempfile.TemporaryDirectory() as directory:
            model = arguments.models[0]
            print_timings(model, data, provider, arguments.checkpoint, Path(directory))
    if failure_count:
        sys.exit(f"{provider} failed {failure_count} checks")


if __name__ == "__main__":
    main()
