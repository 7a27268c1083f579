"""Synthetic records and run directories, written without a model."""

import dataclasses
import functools
import itertools
import math
from pathlib import Path

import msgspec
import numpy as np

import gpiqa_ort
from gpiqa_ort.benchmark.items import Coverage, Item
from gpiqa_ort.common import machine
from gpiqa_ort.common.files import write_json
from gpiqa_ort.engine.folding import BUCKET_COUNT
from gpiqa_ort.evaluation.completion import select_best_choice
from gpiqa_ort.evaluation.records import (
    FORMAT_VERSION,
    ItemFingerprint,
    Manifest,
    RunMetrics,
    Setup,
    create_record,
)
from gpiqa_ort.evaluation.run_reader import Run
from gpiqa_ort.evaluation.run_writer import write_records
from gpiqa_ort.evaluation.settings import create_scoring
from gpiqa_ort.model.directory import ModelSummary
from gpiqa_ort.report.results_json import build_results_json

PAPER_COVERAGE = Coverage("nonparallel", "v0.1", official=True)
LANGUAGES = ("deu_latn", "eng_latn", "hin_deva", "sin_sinh", "swh_latn")
_RUN_NUMBERS = itertools.count(1)
_describe_machine = functools.cache(machine.describe_machine)
MODEL = ModelSummary("synthetic", None, None, "fp32", [], 10**8, "0" * 32)


def make_item(index, language="eng_latn", collection="benchmark"):
    item_id, solutions = f"q{index}_{language}", ("a" * 20, "b" * 20)
    return Item(language, language, index, item_id, f"prompt {index}", solutions, 0, collection)


def make_scored_record(index, margin, language="eng_latn", shift=0.0, collection="benchmark"):
    """The correct choice's log-prob is higher by `margin` nats; `shift` is added to both."""
    logprobs = (-30.0 + margin + shift, -30.0 + shift)
    item = make_item(index, language, collection)
    return create_record(item, select_best_choice(list(logprobs)), logprobs=logprobs)


def make_scored_records(margins, **options):
    return [make_scored_record(index, margin, **options) for index, margin in enumerate(margins)]


def make_text_record(index, logprob=-30.0, language="eng_latn"):
    """The text has 40 bytes and 10 tokens."""
    item = Item(language, language, index, f"t{index}", "", (f"{index:040}",), 0, "text")
    return create_record(item, 0, logprobs=(logprob,), scored_tokens=(10,))


def add_sketch(record, kl=0.0, mismatch_count=0, token_count=20):
    """Return `record` with a sketch at `kl` nats per token from that of `add_sketch(record)`.

    The top token differs from that record's at `mismatch_count` of `token_count` positions.
    """
    sketch = np.zeros(BUCKET_COUNT, "<f2")
    sketch[0] = math.sqrt(-2 * token_count * math.expm1(-kl / 4))
    return msgspec.structs.replace(
        record,
        scored_tokens=(token_count // len(record.solutions),) * len(record.solutions),
        tokens_digest=token_count,
        sketch=sketch.tobytes(),
        top_tokens=bytes([1] * mismatch_count + [0] * (token_count - mismatch_count)),
    )


def make_sketched_records(kl=0.0, shift=0.0, item_count=50, token_count=20, **language_overrides):
    """Return records of LANGUAGES whose KL and log-prob shift vary around `kl` and `shift`.

    Each of `language_overrides` is the (kl, shift) of one language. Accuracy is 80%.
    """
    records = []
    for language in LANGUAGES:
        language_kl, language_shift = language_overrides.get(language, (kl, shift))
        for index in range(item_count):
            scale = (0.5, 1.5)[index % 2]
            margin = -3 if index % 5 == 4 else 3
            record = make_scored_record(index, margin, language, language_shift * scale)
            mismatch_count = 2 if language_kl else 0
            records.append(add_sketch(record, language_kl * scale, mismatch_count, token_count))
    return records


def make_repeated_records(margins):
    """Return one item repeated, with a different id and margin in each record."""
    return [
        msgspec.structs.replace(record, prompt="repeated")
        for record in make_scored_records(margins)
    ]


def make_prompted_record(index, prediction, stop="eos", robust_prediction=None):
    return create_record(
        make_item(index),
        prediction,
        careful_prediction=robust_prediction or prediction,
        response=str(prediction),
        new_tokens=1,
        stop=stop,
    )


def make_run(records, coverage=None, warnings=(), signed=None, **model_fields):
    """Return a run in memory. Its weights digest is unique unless `model_fields` gives one."""
    scoring = create_scoring("completion" if records[0].logprobs else "prompted", None, {})
    model = dataclasses.replace(MODEL, **{"weights": f"{next(_RUN_NUMBERS):032}"} | model_fields)
    setup = Setup(model, "packed", "CPUExecutionProvider", 1, None, 2, list(warnings), signed or {})
    coverage = coverage or Coverage("nonparallel")
    manifest = Manifest(
        FORMAT_VERSION,
        "synthetic",
        scoring,
        coverage,
        ItemFingerprint.from_items(records),
        None,
        setup,
    )
    timing = RunMetrics(1, 1, 1, len(records))
    return Run(Path("synthetic"), manifest, records, timing, _describe_machine())


def write_run(run_directory, records, coverage=None, warnings=(), signed=None, **model_fields):
    """Write a finished run, and return its results as `evaluate` does."""
    run = make_run(records, coverage, warnings, signed, **{"weights": MODEL.weights} | model_fields)
    results = build_results_json(run)
    write_json(run_directory / "run.json", run.manifest)
    write_records(run_directory, records)
    write_json(run_directory / "results.json", results)
    return results | {"folder": str(run_directory)}


def compare_records(directory, baseline_records, candidate_records, **thresholds):
    """Write two runs in `directory`, and return the JSON of their comparison."""
    baseline = write_run(directory / "baseline", baseline_records)
    candidate = write_run(directory / "candidate", candidate_records)
    [comparison] = gpiqa_ort.compare([baseline, candidate], **thresholds)["comparisons"]
    return comparison
