"""Writes a run of random scores and sketches, as input for timing the commands that read runs."""

import sys

import numpy as np

from gpiqa_ort import evaluate
from gpiqa_ort.engine.folding import BUCKET_COUNT
from gpiqa_ort.engine.interface import Distributions, Score
from gpiqa_ort.engine.packed.engine import PackedEngine

model, data, seed, shard, run_directory = sys.argv[1:]
rng = np.random.default_rng(int(seed))


def generate_random_score(request):
    token_count = len(request.tokens) - request.start
    folds = np.zeros((token_count, BUCKET_COUNT), np.float32)
    folds[:, 0], folds[:, 1] = 1, rng.normal(0, 0.1, token_count)
    top_token_ids = rng.integers(2, size=token_count, dtype=np.int32)
    return Score(rng.normal(-60, 5), False, Distributions(folds, top_token_ids))


def generate_random_scores(self, groups, with_distributions):
    for index, group in enumerate(groups):
        yield {index: list(map(generate_random_score, group))}


PackedEngine.score = generate_random_scores
evaluate(model, data, run_directory, shard=shard)
