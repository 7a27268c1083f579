"""NumPy references for sketches and for exact KL, computed from full logits."""

import numpy as np

from gpiqa_ort.engine.folding import BUCKET_COUNT, compute_context_keys, get_block_signs
from gpiqa_ort.engine.interface import Distributions
from gpiqa_ort.evaluation.sketches import SketchInput, encode_sketches
from tests.engine.helpers import open_engine
from tests.support.ops import compute_log_softmax


def compute_exact_kl(baseline_logits, candidate_logits):
    """Return KL(baseline || candidate) of each row, in nats."""
    baseline, candidate = map(compute_log_softmax, (baseline_logits, candidate_logits))
    return (np.exp(baseline) * (baseline - candidate)).sum(axis=-1)


def fold_logits(logits, block_signs):
    roots = np.exp(compute_log_softmax(logits) / 2)
    roots = np.pad(roots, [(0, 0), (0, -roots.shape[1] % BUCKET_COUNT)])
    return np.einsum("rk,rkb->rb", block_signs, roots.reshape(len(roots), -1, BUCKET_COUNT))


def create_sketch_fields(requests, logits, segment_count=1):
    """Return Record fields. `logits` has a row for each scored token of `requests`, in order."""
    keys = compute_context_keys(requests)
    folds = fold_logits(logits, get_block_signs(keys, logits.shape[1])).astype(np.float32)
    distributions = Distributions(folds, logits.argmax(axis=1))
    [fields] = encode_sketches([SketchInput(requests, [distributions], segment_count)])
    return fields


def compute_reference_logits(model_directory, groups):
    """Run each request alone on the unmodified graph, and return the rows of its scored tokens."""
    engine = open_engine(model_directory, engine="plain")
    return np.concatenate(
        [
            engine.run_forward(request.tokens[:-1], None)[0].numpy()[0, request.start - 1 :].copy()
            for group in groups
            for request in group
        ]
    )
