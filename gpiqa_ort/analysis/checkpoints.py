"""Whether two runs are of one checkpoint, so that the divergence between them measures damage.

Divergence is the stricter test, so two runs count as one checkpoint unless there is evidence
against it. docs/scoring.md lists the rules.
"""

import math
from collections.abc import Iterable

from gpiqa_ort.analysis.divergence import ItemDivergence, get_primary_measure
from gpiqa_ort.analysis.grouping import ItemGroup
from gpiqa_ort.analysis.scored_items import ScoredItems
from gpiqa_ort.model.directory import ModelSummary

# Separately trained models never agree this closely, in KL per token or in drift per byte.
_MAX_COPY_DIVERGENCE = 0.01
# Uniform guessing scores at least this, even with the smallest (byte-level) vocabulary.
_UNIFORM_NATS_PER_TOKEN = math.log(256)
_FLOAT_PRECISIONS = {"fp32", "fp16"}


def is_same_checkpoint(
    models: tuple[ModelSummary, ModelSummary],
    items: tuple[ScoredItems, ScoredItems],
    all_items: ItemGroup,
    languages: Iterable[ItemGroup],
) -> bool:
    """`models` and `items` are the baseline's and then the candidate's."""
    baseline, candidate = items
    has_same_provenance = _compare_provenance(*models)
    if has_same_provenance or not candidate.likelihoods:
        return has_same_provenance is not False
    if _has_same_tokenization(baseline, candidate) and (
        has_same_provenance is None or not is_trained(candidate, all_items)
    ):
        return True
    # A checkpoint that was edited before its export has a new digest, but is still a copy.
    divergence = ItemDivergence(baseline, candidate)
    return any(
        get_primary_measure(divergence.estimate_measures(group))[1].compute_upper_bound()
        < _MAX_COPY_DIVERGENCE
        for group in languages
    )


def is_trained(items: ScoredItems, group: ItemGroup) -> bool:
    """Return whether the model predicts better than scrambled or zeroed weights can."""
    if items.beats_chance(group):
        return True
    likelihoods = items.likelihoods
    nats = likelihoods.compute_nats_per_token(group.indices, group.design) if likelihoods else None
    return nats is not None and nats < _UNIFORM_NATS_PER_TOKEN


def _compare_provenance(first: ModelSummary, second: ModelSummary) -> bool | None:
    """Return whether the recorded checkpoints are the same, or None if the records do not say."""
    if first.weights == second.weights or (first.commit and first.commit == second.commit):
        return True
    if first.checkpoint and second.checkpoint:
        return first.checkpoint == second.checkpoint
    # A third party's quantization has a source of its own, so only unquantized files count.
    is_unquantized = {first.precision, second.precision} <= _FLOAT_PRECISIONS
    if is_unquantized and first.source and second.source and first.source != second.source:
        return False
    return None


def _has_same_tokenization(first: ScoredItems, second: ScoredItems) -> bool:
    return all(
        old.scored_tokens == new.scored_tokens
        for old, new in zip(first.records, second.records, strict=True)
    )
