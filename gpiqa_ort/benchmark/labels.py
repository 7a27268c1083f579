"""Parsing of labels, and inference of whether numeric labels count from 0 or from 1."""

import re
from collections.abc import Sequence

import msgspec

from gpiqa_ort.common.errors import GpiqaError

# Fewer labels than this may omit an end of their range by chance.
_MIN_AMBIGUOUS_LABEL_COUNT = 10
_NUMBER = re.compile(r"'?(\d{1,9})(?:[.,]0*)?(?:[Ee]\+?0+)?")  # also 1.0 and 1.00E+00


class LabelStatistics(msgspec.Struct):
    """The numeric labels of one source. A letter has no base and is not counted."""

    count: int = 0
    has_zero: bool = False
    has_choice_count: bool = False  # a label equals its item's number of choices

    def add_label(self, label: int, choice_count: int) -> None:
        self.count += 1
        self.has_zero |= label == 0
        self.has_choice_count |= label == choice_count

    def infer_base(self) -> int | None:
        """Return None if neither end of the range occurs."""
        if self.has_zero:
            return 0
        return 1 if self.has_choice_count else None


def parse_label(cell: object) -> tuple[int, bool]:
    """Return the label and whether it is numeric. The letter A is 0."""
    text = "" if cell is None else str(cell).strip()
    if match := _NUMBER.fullmatch(text):
        return int(match[1]), True
    if re.fullmatch("[A-Za-z]", text):
        return ord(text.upper()) - ord("A"), False
    raise ValueError(
        f"the label is {text[:30]!r}; give the correct solution's number (0, 1) or letter (A, B)"
    )


def require_unambiguous_bases(sources: Sequence[tuple[str, LabelStatistics]]) -> None:
    """Raise if base 0 is an unsafe default for a source whose base cannot be inferred."""
    bases = {statistics.infer_base() for _, statistics in sources}
    undecided = [
        (location, statistics.count)
        for location, statistics in sources
        if statistics.count and statistics.infer_base() is None
    ]
    total_count = sum(count for _, count in undecided)
    for location, count in undecided:
        if 1 in bases or (count if 0 in bases else total_count) >= _MIN_AMBIGUOUS_LABEL_COUNT:
            raise GpiqaError(
                f"{location}: no label is 0 and none equals the number of choices, so the labels "
                "may count from 0 or from 1; pass --label-base 0 or --label-base 1"
            )
