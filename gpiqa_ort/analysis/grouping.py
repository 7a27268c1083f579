"""Grouping a run's items by collection, by language metadata, and into clusters."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, get_args

import msgspec
import numpy as np

from gpiqa_ort.analysis.statistics import Indices, SamplingDesign
from gpiqa_ort.benchmark.items import Collection, Coverage, Item
from gpiqa_ort.benchmark.languages import UNGROUPED_REGION, get_language_metadata
from gpiqa_ort.common.iterables import group_by, number_occurrences

Grouping = Literal["regions", "resource_levels", "families", "languages"]
CollectionLabel = Literal["Global PIQA", "subset", "custom", "sample", "text"]
_GROUP_KEYS: dict[Grouping, Callable[[str], str]] = {
    "regions": lambda code: get_language_metadata(code).region,
    "resource_levels": lambda code: get_language_metadata(code).resource_level,
    "families": lambda code: get_language_metadata(code).family,
    "languages": lambda code: code,
}


class ItemGroup(msgspec.Struct, frozen=True):
    """Some of a collection's items, such as one language's, and their sampling design."""

    indices: Indices
    design: SamplingDesign


def group_by_collection(items: Sequence[Item]) -> dict[Collection, list[int]]:
    """Return the item indices of each collection. The first collection is the headline."""
    groups = group_by(range(len(items)), lambda index: items[index].collection)
    return {name: groups[name] for name in get_args(Collection) if name in groups}


def group_by_metadata(items: Sequence[Item], grouping: Grouping) -> dict[str, Indices]:
    """Return the item indices of each group of `grouping`, sorted by group name."""
    groups: dict[str, list[int]] = {}
    for code, indices in group_by(range(len(items)), lambda index: items[index].language).items():
        groups.setdefault(_GROUP_KEYS[grouping](code), []).extend(indices)
    if grouping == "regions":
        groups.pop(UNGROUPED_REGION, None)
    return {name: np.array(groups[name]) for name in sorted(groups)}


def group_items(
    items: Sequence[Item], design: SamplingDesign, grouping: Grouping
) -> dict[str, ItemGroup]:
    return {
        name: ItemGroup(indices, design.select_items(indices))
        for name, indices in group_by_metadata(items, grouping).items()
    }


def build_sampling_design(items: Sequence[Item], coverage: Coverage) -> SamplingDesign:
    """Cluster each item with its repeats and its translations."""

    def get_translation_key(item: Item) -> int | str:
        """Return the id without its language code, or the row index in the parallel split."""
        is_parallel = coverage.split == "parallel" and item.collection == "benchmark"
        if is_parallel and item.language not in item.id:
            return item.index
        return item.id.replace(item.language, "")

    first_indices: dict[Hashable, int] = {}
    original_indices = [
        first_indices.setdefault(item.content, index) for index, item in enumerate(items)
    ]
    # Distinct items of one language are not translations of each other, even if their ids match.
    occurrences = number_occurrences(
        (items[index].language, get_translation_key(items[index]))
        for index in first_indices.values()
    )
    clusters = {
        index: (key, occurrence)
        for index, ((_, key), occurrence) in zip(first_indices.values(), occurrences, strict=True)
    }
    return SamplingDesign(
        [item.language for item in items], [clusters[index] for index in original_indices]
    )


def get_collection_label(collection: Collection, coverage: Coverage) -> CollectionLabel:
    if collection == "benchmark":
        return "Global PIQA" if coverage.complete else "subset"
    return collection
