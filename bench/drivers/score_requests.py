"""Scores tokenized requests on one thread, and prints their log-probs and the token count.

The model is an ONNX file for the plain engine, or a directory of rewritten graphs for the packed
engine. count_instructions.c reports at the start and at the end of scoring.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np

from gpiqa_ort.engine.interface import Request

MARKER_DESCRIPTOR = 987654321
MEMORY_BUDGET_BYTES = 1 << 30


def load_packed_engine(directory):
    from gpiqa_ort.engine.packed.engine import PackedEngine
    from gpiqa_ort.engine.packed.model import PackedModel

    metadata = json.loads((directory / "packed.json").read_bytes())
    model = PackedModel(directory / "body.onnx", directory / "head.onnx", metadata)
    model.set_thread_count(1)  # opens the sessions, which the plain engine also does at start-up
    return PackedEngine(model, 1, MEMORY_BUDGET_BYTES)


def load_plain_engine(graph):
    from gpiqa_ort.engine.plain import PlainEngine
    from gpiqa_ort.model.decoder import Decoder
    from gpiqa_ort.model.directory import open_graph
    from gpiqa_ort.model.provider import Provider
    from gpiqa_ort.model.session import create_scoring_session_options, open_model_session

    model, provider = open_graph(graph), Provider()
    session = open_model_session(model, create_scoring_session_options(model, 1), provider)
    decoder = Decoder(session, model.config, provider)
    return PlainEngine(decoder, provider, model.graph_info, MEMORY_BUDGET_BYTES)


def report_instruction_count():
    with contextlib.suppress(OSError):
        os.close(MARKER_DESCRIPTOR)


model_path, requests_path = map(Path, sys.argv[1:])
groups = [
    [Request(np.int32(tokens), start) for tokens, start in group]
    for group in json.loads(requests_path.read_bytes())
]
engine = (load_packed_engine if model_path.is_dir() else load_plain_engine)(model_path)
report_instruction_count()
scores = {}
for batch in engine.score(groups, with_distributions=True):
    scores |= batch
report_instruction_count()
logprobs = [score.logprob for index in sorted(scores) for score in scores[index]]
print(json.dumps({"logprobs": logprobs, "tokens": engine.processed_token_count}))
