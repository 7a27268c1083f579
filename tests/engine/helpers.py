"""Engine calls and random inputs that the engine tests share."""

import numpy as np

from gpiqa_ort.engine.interface import GenerationRequest, Prompt, Request
from gpiqa_ort.engine.loading import load_engine
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.model.directory import open_graph
from tests.support import oracle
from tests.support.model_factory import VOCABULARY

EOS_ID = 1
COMMON_PREFIX = list(range(10, 30))


def open_engine(model_directory, **runtime_options):
    runtime = RuntimeOptions(**runtime_options).resolve_defaults()
    return load_engine(open_graph(model_directory / "model.onnx"), runtime).engine


def score_groups(engine, groups):
    """Return the log-probs of each group, in input order."""
    scores = {index: scores for batch in engine.score(groups) for index, scores in batch.items()}
    return [[score.logprob for score in scores[index]] for index in range(len(groups))]


def compute_reference_logprobs(checkpoint, group):
    return [
        oracle.compute_logprob(checkpoint, request.tokens.tolist(), request.start)
        for request in group
    ]


def generate_completions(engine, prompts, sampling, throughput=None, **request_options):
    request = GenerationRequest(prompts, sampling, {EOS_ID}, **request_options)
    completions = {}
    for finished in engine.generate(request, throughput):
        completions |= finished
    return [completions[index] for index in range(len(prompts))]


def make_random_groups(group_count):
    """Return groups of three requests. The vocabulary is small, so prefixes often coincide."""
    rng = np.random.default_rng(0)

    def draw_tokens(max_length):
        return rng.integers(2, 6, rng.integers(1, max_length), np.int32)

    contexts = [draw_tokens(60) for _ in range(group_count)]
    return [
        [Request(np.concatenate([context, draw_tokens(20)]), len(context)) for _ in range(3)]
        for context in contexts
    ]


def make_random_prompts(prompt_count, max_new_tokens):
    rng = np.random.default_rng(1)
    suffixes = (rng.integers(VOCABULARY, size=rng.integers(1, 90)) for _ in range(prompt_count))
    return [
        Prompt(np.int32([*COMMON_PREFIX, *suffix]), max_new_tokens, (7, index))
        for index, suffix in enumerate(suffixes)
    ]
