"""Benchmark items, item sets and their coverage of the benchmark."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from gpiqa_ort.common.digests import compute_json_digest

MAX_CHOICES = 26
Collection = Literal["benchmark", "custom", "sample", "text"]


class Item(msgspec.Struct, frozen=True, gc=False):  # never part of a reference cycle
    source: str
    language: str
    index: int  # zero-based index among the items of `source`
    id: str
    prompt: str
    solutions: tuple[str, ...]
    label: int
    collection: Collection

    def __post_init__(self) -> None:
        if self.collection == "text":
            if len(self.solutions) != 1 or not self.solutions[0]:
                raise ValueError("solutions of a text item must contain one non-empty string")
        elif not 2 <= len(self.solutions) <= MAX_CHOICES or not all(self.solutions):
            raise ValueError(f"solutions must contain 2 to {MAX_CHOICES} non-empty strings")

    def __str__(self) -> str:
        text = self.solutions[0] if self.collection == "text" else self.prompt
        return f"{self.source}, item {self.index} ({self.language}, {text[:40]!r})"

    @property
    def content(self) -> tuple[str, str, tuple[str, ...], int]:
        """The fields that identify an item, independent of its `source` and `index`."""
        return self.language, self.prompt, self.solutions, self.label

    @property
    def text(self) -> str:
        """The prompt and all solutions, joined by spaces."""
        return " ".join([self.prompt, *self.solutions])

    @property
    def digest(self) -> str:
        return compute_json_digest(self.content)[:16]


@dataclass(frozen=True)
class Coverage:
    """The part of the benchmark that an item set covers. Field names are stored JSON keys."""

    split: str | None = None
    version: str | None = None  # known only for official files
    official: bool = False  # all benchmark items are from the pinned revision
    complete: bool = False  # official, with every row of every variety
    limited: bool = False  # the limit excluded items of at least one variety
    limit: int | None = None  # the per-language limit, if it excluded any item
    # Item counts before `limit`, by collection and language. Empty if no item was excluded.
    original_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    one_based_sources: list[str] = field(default_factory=list)  # their labels count from 1


class ItemSet(msgspec.Struct, frozen=True):
    items: list[Item]
    coverage: Coverage
