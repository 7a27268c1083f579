"""Grouping and numbering the elements of an iterable."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Element = TypeVar("Element")
Key = TypeVar("Key", bound=Hashable)


def group_by(
    elements: Iterable[Element], key: Callable[[Element], str]
) -> dict[str, list[Element]]:
    """Group `elements` by `key`. The keys are sorted; each group keeps the input order."""
    groups: dict[str, list[Element]] = {}
    for element in elements:
        groups.setdefault(key(element), []).append(element)
    return dict(sorted(groups.items()))


def number_occurrences(keys: Iterable[Key]) -> Iterator[tuple[Key, int]]:
    """Yield each key with the number of equal keys that precede it."""
    counts: dict[Key, int] = {}
    for key in keys:
        counts[key] = occurrence = counts.get(key, -1) + 1
        yield key, occurrence
