"""Whether a model's accuracy is above that of uniform guessing."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.analysis.grouping import ItemGroup
from gpiqa_ort.analysis.statistics import (
    SIGNIFICANCE_LEVEL,
    Values,
    apply_holm_correction,
    compute_binomial_cdf,
)
from gpiqa_ort.benchmark.items import Item


def compute_chances(items: Sequence[Item]) -> Values:
    """Return the probability that a uniform guess is correct, for each item."""
    return np.array([1 / len(item.solutions) for item in items])


def find_languages_above_chance(
    correct: NDArray[np.bool_], chances: Values, languages: Mapping[str, ItemGroup]
) -> list[str]:
    """Apply a one-sided binomial test to each language's effective sample, with Holm's method."""

    def compute_p_value(group: ItemGroup) -> float:
        errors, design = ~correct[group.indices], group.design
        size = round(design.compute_effective_size(errors))
        error_probability = 1 - design.compute_mean(chances[group.indices])
        error_count = round(size * design.compute_mean(errors))
        return compute_binomial_cdf(error_count, size, error_probability)

    p_values = apply_holm_correction(list(map(compute_p_value, languages.values())))
    return [code for code, p in zip(languages, p_values, strict=True) if p < SIGNIFICANCE_LEVEL]
