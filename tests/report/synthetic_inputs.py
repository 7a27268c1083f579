"""Synthetic runs with a chosen KL in each language, and synthetic bench files."""

import dataclasses

import msgspec
import numpy as np

from gpiqa_ort.common.files import write_json
from gpiqa_ort.engine.folding import BUCKET_COUNT
from gpiqa_ort.evaluation.bench_file import LatencyPercentiles, read_bench_file
from tests.support.environment import ROOT
from tests.support.synthetic_runs import make_scored_record, write_run

FORMAT_V1 = ROOT / "tests/data/format_v1"
_TOKEN_COUNT = 20
MODELS = {
    "fp32": {"size_bytes": 538 * 10**6},
    "int8": {"size_bytes": 152 * 10**6, "bits": [8], "block_sizes": [64]},
    "int4": {"size_bytes": 99 * 10**6, "bits": [4], "block_sizes": [32]},
}


def add_sketch(record, kl):
    """Add a sketch that is about `kl` nats per token from that of a record whose `kl` is 0."""
    sketch = np.zeros(BUCKET_COUNT, "<f2")
    sketch[0] = np.sqrt(kl * _TOKEN_COUNT / 2)
    choice_count = len(record.solutions)
    return msgspec.structs.replace(
        record,
        scored_tokens=(_TOKEN_COUNT // choice_count,) * choice_count,
        tokens_digest=1,
        sketch=sketch.tobytes(),
        top_tokens=bytes([kl > 0] + [0] * (_TOKEN_COUNT - 1)),
    )


def make_sketched_records(kl_by_language, item_count=40, collection="benchmark"):
    """Accuracy is 100% in English and 50% in any other language."""
    rng = np.random.default_rng(0)
    return [
        add_sketch(
            make_scored_record(
                index, 2 if code == "eng_latn" or index % 2 else -2, code, collection=collection
            ),
            kl * rng.uniform(0.8, 1.2),
        )
        for code, kl in kl_by_language.items()
        for index in range(item_count)
    ]


def make_text_records(kl, item_count=12):
    """Each text has 20 bytes and a log-prob of -28."""
    return [
        add_sketch(
            msgspec.structs.replace(
                make_scored_record(index, 2, "manual"),
                prompt="",
                solutions=(f"<b>passage {index:05}</b>",),
                logprobs=(-28.0,),
                collection="text",
            ),
            kl,
        )
        for index in range(item_count)
    ]


def write_precision_run(directory, precision, records, **options):
    """Write a run of one checkpoint's export at `precision`, and return its directory."""
    fields = {"source": "acme/tiny-chat", "checkpoint": "c", "weights": precision}
    fields |= MODELS[precision] | options
    write_run(directory / precision, records, precision=precision, **fields)
    return directory / precision


def write_bench(path, weights, cpu, settings, first_token_samples=(10, 10, 10, 10, 10)):
    """`settings` maps a prompt length to its decode rate and its peak memory in MB."""
    template = read_bench_file(FORMAT_V1 / "bench.json")

    def create_percentiles(samples):
        return LatencyPercentiles(*np.percentile(samples, [50, 90, 99]).tolist(), list(samples))

    measurements = [
        dataclasses.replace(
            template.measurements[0],
            threads=2,
            prompt_tokens=prompt_length,
            first_token_ms=create_percentiles(first_token_samples),
            next_token_ms=create_percentiles([1000 / decode_rate] * 5),
            decode_tokens_per_second=decode_rate,
            peak_memory_bytes=peak_mb * 10**6,
        )
        for prompt_length, (decode_rate, peak_mb) in settings.items()
    ]
    bench = dataclasses.replace(
        template,
        model=dataclasses.replace(template.model, name=weights, weights=weights),
        machine=dataclasses.replace(template.machine, cpu=cpu),
        measurements=measurements,
    )
    write_json(path, bench)
    return path
