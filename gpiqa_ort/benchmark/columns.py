"""Resolution of a header into the indices of the item columns."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_lowercase

import msgspec

from gpiqa_ort.benchmark.items import MAX_CHOICES
from gpiqa_ort.common.errors import GpiqaError

EXPECTED_COLUMNS = "prompt, solution0, solution1 and label"

_SYNONYMS = {"goal": "prompt", "exampleid": "id"}
# Other data sets' names, by priority. Each applies only if the standard column is absent.
_CONTEXT_NAMES = ("ctx", "context", "premise", "passage", "article")
_QUESTION_NAMES = ("query", "question", "questionstem")
_CHOICE_LIST_NAMES = ("choices", "endings", "solutions", "options")
_LABEL_NAMES = ("gold", "answerkey", "answer")
_SOLUTION_PREFIXES = ("solution", "sol", "choice", "option", "ending", "answer")
_ITEM_COLUMN = re.compile(
    "|".join(
        [
            "prompt|label|language|id|text",
            *_CONTEXT_NAMES,
            *_QUESTION_NAMES,
            *_CHOICE_LIST_NAMES,
            *_LABEL_NAMES,
            rf"(?:{'|'.join(_SOLUTION_PREFIXES)})(?:\d+|[a-z])|[a-z]",
        ]
    )
)
_CHOICE_ITEM_COLUMN = re.compile(
    "|".join(
        ["prompt|a|b", *_CHOICE_LIST_NAMES, rf"(?:{'|'.join(_SOLUTION_PREFIXES)})(?:\d+|[ab])"]
    )
)
_MAPPABLE_NAME = re.compile(r"prompt|solution\d+|choices|label|language|id|text")


class Columns(msgspec.Struct, frozen=True):
    """Column indices. Exactly one of `solutions`, `choice_list` and `text` is set."""

    prompt: tuple[int, ...] = ()  # one column, or a context column and a question column
    solutions: tuple[int, ...] = ()
    choice_list: int | None = None
    label: int | None = None
    language: int | None = None
    id: int | None = None
    is_copa: bool = False
    text: int | None = None
    label_may_be_text: bool = False  # `answer` may contain the correct choice instead of its index


@functools.lru_cache(1024)
def normalize_column_name(header_cell: str) -> str:
    name = re.sub(r"[\W_]+", "", header_cell).lower()
    return _SYNONYMS.get(name, name)


def validate_column_mapping(mapping: Mapping[str, str]) -> None:
    for name, header_cell in mapping.items():
        if not _MAPPABLE_NAME.fullmatch(name):
            raise GpiqaError(
                "the NAME of --column NAME=HEADER must be prompt, solution0, solution1, ..., "
                f"choices, label, language, id or text; got {name!r}"
            )
        if sum(_fold(other) == _fold(header_cell) for other in mapping.values()) > 1:
            raise GpiqaError(f"--column maps two names to {header_cell!r}; map one of them only")


@dataclass(frozen=True)
class ColumnResolver:
    mapping: Mapping[str, str] = field(default_factory=dict)  # column name -> header cell
    has_labels_file: bool = False

    @property
    def header_remedy(self) -> str:
        if "text" in self.mapping:
            return "name the column text, or map it with --column text=HEADER"
        return f"name the columns {EXPECTED_COLUMNS}, or map them with --column NAME=HEADER"

    def get_names(self, header: Sequence[object]) -> list[str]:
        """Return each column's normalized name; "" for a column that `mapping` overrides."""
        mapped_names = {_fold(header_cell): name for name, header_cell in self.mapping.items()}
        names = [normalize_column_name(str(cell)) for cell in header]
        return [
            mapped_names.get(_fold(cell), "" if name in self.mapping else name)
            for cell, name in zip(header, names, strict=True)
        ]

    def find_item_columns(self, header: Sequence[object]) -> dict[str, int]:
        """Map each name in `header` that may belong to an item column to its index."""
        names = enumerate(self.get_names(header))
        return {name: index for index, name in names if _ITEM_COLUMN.fullmatch(name)}

    def is_text_header(self, header: Sequence[object]) -> bool:
        """Return whether `header` names unlabelled text. Beside choices, `text` is ignored."""
        names = self.get_names(header)
        return "text" in names and (
            "text" in self.mapping or not any(map(_CHOICE_ITEM_COLUMN.fullmatch, names))
        )

    def resolve(self, location: str, header: Sequence[object]) -> Columns:
        """Raise `GpiqaError`, naming `location`, if a column is missing or duplicated."""
        names = self.get_names(header)

        def find_column(*candidates: str) -> int | None:
            name = next((name for name in candidates if name in names), None)
            if name and name != "id" and names.count(name) > 1:
                raise GpiqaError(f"{location}: two columns for {name!r}; remove or rename one")
            return names.index(name) if name else None

        def require_column(name: str) -> int:
            if (index := find_column(name)) is None:
                header_text = ", ".join(str(cell) for cell in header if cell)[:200]
                raise GpiqaError(
                    f"{location}: no column {self.mapping.get(name, name)!r} "
                    f"(found: {header_text}); {self.header_remedy}"
                )
            return index

        for name in self.mapping:
            require_column(name)
        language, id_column = find_column("language"), find_column("id")
        if self.is_text_header(header):
            return Columns(language=language, id=id_column, text=require_column("text"))
        prompt: tuple[int, ...] = ()
        if "prompt" not in names:
            prompt_parts = find_column(*_CONTEXT_NAMES), find_column(*_QUESTION_NAMES)
            prompt = tuple(index for index in prompt_parts if index is not None)
        prompt = prompt or (require_column("prompt"),)

        solution_names = [] if "choices" in self.mapping else self._find_solutions(location, names)
        choice_list = None if solution_names else find_column(*_CHOICE_LIST_NAMES)
        if not solution_names and choice_list is None:
            require_column("solution0")
        solutions = tuple(map(require_column, solution_names))

        label = find_column("label", *(() if self.has_labels_file else _LABEL_NAMES))
        if label is None and not self.has_labels_file:
            require_column("label")
        is_copa = [names[index] for index in prompt] == ["premise", "question"]
        may_be_text = label is not None and names[label] in {"answer", "gold"}
        return Columns(
            prompt,
            solutions,
            choice_list,
            label,
            language,
            id_column,
            is_copa,
            label_may_be_text=may_be_text,
        )

    def _find_solutions(self, location: str, names: Sequence[str]) -> list[str]:
        """Return the names that the solution columns must have: a sequence with no gap."""
        for prefix in (*_SOLUTION_PREFIXES, ""):
            numbers = _find_column_numbers(prefix, names) if prefix else set()
            if numbers:
                first = 1 if 0 not in numbers and (len(numbers) > 1 or prefix != "solution") else 0
                suffixes = [str(first + offset) for offset in range(max(2, len(numbers)))]
            elif f"{prefix}a" in names and f"{prefix}b" in names:
                # The "s" of a plural, as in "choices", is a letter only after an "r".
                letters = ascii_lowercase if f"{prefix}r" in names else ascii_lowercase[:18]
                suffixes = list(letters[: sum(prefix + letter in names for letter in letters)])
            else:
                continue
            if len(suffixes) > MAX_CHOICES:
                raise GpiqaError(
                    f"{location}: {len(suffixes)} solution columns; the limit is {MAX_CHOICES}"
                )
            is_mapped = any(name.startswith("solution") for name in self.mapping)
            if prefix == "solution" and not is_mapped and _find_column_numbers("sol", names):
                raise GpiqaError(
                    f"{location}: both solutionN and solN columns; {self.header_remedy}"
                )
            return [prefix + suffix for suffix in suffixes]
        return []


def _find_column_numbers(prefix: str, names: Sequence[str]) -> set[int]:
    matches = (re.fullmatch(rf"{prefix}(\d{{1,9}})", name) for name in names)
    return {int(match[1]) for match in matches if match}


def _fold(header_cell: object) -> str:
    return str(header_cell).strip().casefold()
