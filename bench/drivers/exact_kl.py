"""Prints exact KL and top-1 agreement from a baseline, on stock ONNX Runtime's logits."""

import json
import sys
from pathlib import Path

import numpy as np

from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.engine.loading import load_engine
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation.completion import encode_items
from gpiqa_ort.model.directory import open_graph


def compute_logprobs(engine, request):
    logits = engine.run_forward(request.tokens[:-1], None)[0].numpy()[0, request.start - 1 :].copy()
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


data, limit, *model_directories = sys.argv[1:]
models = [open_graph(Path(directory, "model.onnx")) for directory in model_directories]
runtime = RuntimeOptions({"engine": "plain"}).resolve_defaults()
engines = [load_engine(model, runtime).engine for model in models]
items = load_items(data, Selection(limit=int(limit))).items
kl_sums, match_counts, token_count = np.zeros(len(models) - 1), np.zeros(len(models) - 1), 0
for encoded in encode_items(items, models[0].load_tokenizer(), models[0].config):
    for request in encoded.requests:
        baseline, *candidates = (compute_logprobs(engine, request) for engine in engines)
        token_count += len(baseline)
        for index, candidate in enumerate(candidates):
            kl_sums[index] += (np.exp(baseline) * (baseline - candidate)).sum()
            match_counts[index] += (baseline.argmax(axis=1) == candidate.argmax(axis=1)).sum()
print(json.dumps((np.stack([kl_sums, match_counts], axis=1) / token_count).tolist()))
