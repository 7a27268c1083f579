"""Conversion of rows to validated items. A cell's text is not trimmed or converted."""

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import msgspec
from msgspec.structs import replace

from gpiqa_ort.benchmark import copa, corruption
from gpiqa_ort.benchmark.documents import split_document
from gpiqa_ort.benchmark.items import MAX_CHOICES, Collection, Item
from gpiqa_ort.benchmark.labels import LabelStatistics, parse_label
from gpiqa_ort.benchmark.languages import (
    canonicalize_language,
    get_known_languages,
    normalize_language,
)
from gpiqa_ort.benchmark.tables import MAX_CELL_CHARACTERS, InvalidCell, Row, Rows, is_blank
from gpiqa_ort.common.errors import GpiqaError

_SURROGATE = re.compile("[\ud800-\udfff]")
# What pandas, R, databases and spreadsheets write for a missing value, in lowercase.
_MISSING_VALUE = re.compile(r"|nan?|n/a|<na>|null|none|\\n|#.*|\W+")
_AMBIGUOUS_LANGUAGE_CODES = ("nan", "na")  # Min Nan and Nauruan, or a missing value


class ParseOptions(msgspec.Struct, frozen=True):
    location: str  # for error messages
    source: str  # for `Item.source`
    default_language: str
    collection: Collection = "custom"
    is_official: bool = False
    is_spreadsheet_format: bool = False
    labels: Sequence[str] | None = None  # the content of a labels file
    label_base: int | None = None  # None infers it


class ParsedItems(msgspec.Struct, frozen=True):
    items: list[Item]  # `id` is empty where the source has none
    label_statistics: LabelStatistics
    label_base: int


def parse_items(rows: Rows, options: ParseOptions) -> ParsedItems:
    parser = _ItemParser(options)
    with contextlib.closing(rows):
        for row in rows:
            try:
                parser.add_row(row)
            except ValueError as error:
                raise GpiqaError(f"{options.location}, row {row.number}: {error}") from error
    return parser.finish()


class _ItemParser:
    """Parses one source row by row, then applies the checks that depend on all its rows."""

    def __init__(self, options: ParseOptions) -> None:
        self._options = options
        self._items: list[Item] = []
        self._row_numbers: list[int] = []
        self._numeric_label_flags: list[bool] = []
        self._label_statistics = LabelStatistics()
        self._uses_labels_file = False
        self._matching_choices: list[int] = []  # for each label that equals a choice's text
        self._column_languages: set[str] = set()
        # The language assigned to rows that lack one -> the first such row's number.
        self._defaulted_languages: dict[str, int] = {}
        self._suspect_counts: Counter[str] = Counter()  # by language
        self._first_suspect_errors: dict[str, str] = {}

    def add_row(self, row: Row) -> None:
        is_text = row.columns.text is not None
        if self._items and is_text != (self._items[0].collection == "text"):
            raise ValueError("text and multiple-choice items are mixed; use a file for each")
        if row.columns.text is None:
            self._add_choice_item(row)
        else:
            self._add_document(row, row.cells[row.columns.text])

    def _add_document(self, row: Row, cell: object) -> None:
        """Add an item for each chunk. Prose may be of any length, and may contain "???"."""
        text = cell if isinstance(cell, str) else self._parse_text("text", cell)
        if is_blank(text):
            return
        _reject_surrogates("text", text)
        language = self._parse_language(row) or self._options.default_language
        source, item_id = self._options.source, _parse_id(row)
        for chunk in split_document(text):
            index = len(self._items)
            self._items.append(Item(source, language, index, item_id, "", (chunk,), 0, "text"))
            self._row_numbers.append(row.number)

    def _add_choice_item(self, row: Row) -> None:
        options, columns = self._options, row.columns
        prompt_cells = [row.cells[index] for index in columns.prompt]
        choice_labels: Sequence[object] = ()
        if columns.choice_list is not None:
            solution_cells, choice_labels = _parse_choice_list(row.cells[columns.choice_list])
        else:
            solution_cells = [row.cells[index] for index in columns.solutions]
        prompt_parts = [self._parse_text("prompt", cell) for cell in prompt_cells]
        solutions = self._parse_solutions(solution_cells, columns.choice_list is not None)

        column_language = self._parse_language(row)
        language = column_language or options.default_language
        if columns.is_copa and (relation := prompt_parts[1].strip().lower()) in copa.RELATIONS:
            copa_language = copa.find_copa_language(
                language, bool(column_language), options.location
            )
            prompt, solutions = copa.format_copa_item(
                prompt_parts[0], relation, solutions, copa_language
            )
            language = column_language or copa_language.code
        elif prompt_parts[0] in prompt_parts[-1]:  # a query may include its context already
            prompt = prompt_parts[-1]
        else:
            prompt = " ".join(filter(None, prompt_parts))

        label, is_numeric = self._parse_label(row, choice_labels)
        if columns.label_may_be_text and columns.label is not None:
            label_text = str(row.cells[columns.label]).strip()
            self._matching_choices += (
                [solutions.index(label_text)] if label_text in solutions else []
            )
        if is_numeric:
            self._label_statistics.add_label(label, len(solutions))
        item = Item(
            options.source,
            language,
            len(self._items),
            _parse_id(row),
            prompt,
            tuple(solutions),
            label,
            options.collection,
        )
        self._record_suspect_text(item, row.number)
        self._items.append(item)
        self._row_numbers.append(row.number)
        self._numeric_label_flags.append(is_numeric)

    def finish(self) -> ParsedItems:
        options, items = self._options, self._items
        if not items:
            raise GpiqaError(f"{options.location} contains no items")
        if self._uses_labels_file and len(options.labels or ()) != len(items):
            raise GpiqaError(
                f"{options.location} has {len(items)} items, but its labels file has "
                f"{len(options.labels or ())} labels; give one label per item"
            )
        self._validate_languages()
        language_counts = Counter(item.language for item in items)
        for language, suspect_count in self._suspect_counts.items():
            if suspect_count >= corruption.MIN_SUSPECT_ITEM_FRACTION * language_counts[language]:
                raise GpiqaError(self._first_suspect_errors[language])
        label_base = options.label_base
        if label_base is None:
            label_base = self._label_statistics.infer_base() or 0
        if items[0].collection != "text":
            self._apply_label_base(label_base)
        if len(self._matching_choices) == len(items) and self._matching_choices != [
            item.label for item in items
        ]:
            raise GpiqaError(
                f"{options.location}: every answer is also the text of a choice, so it may be "
                "that text or an index; name the column `label`, and fill it with indices"
            )
        return ParsedItems(items, self._label_statistics, label_base)

    def _parse_text(self, name: str, cell: object) -> str:
        if isinstance(cell, InvalidCell):
            raise ValueError(f"{name} {cell.reason}")
        if not isinstance(cell, str):
            if is_blank(cell):
                return ""
            if isinstance(cell, Integral) and not isinstance(cell, bool):
                return str(cell)
            raise ValueError(f"{name} is a {type(cell).__name__}, not text; store it as text")
        _validate_string(name, cell)
        if self._options.is_official:
            return cell
        reason = corruption.LOST_CHARACTERS if corruption.has_lost_words(cell) else None
        if self._options.is_spreadsheet_format:
            reason = reason or corruption.find_spreadsheet_corruption(cell)
        if reason:
            raise ValueError(_describe_corruption(name, cell, reason))
        return cell

    def _parse_solutions(self, cells: Sequence[object], is_choice_list: bool) -> list[str]:
        solutions = [self._parse_text(f"solution{index}", cell) for index, cell in enumerate(cells)]
        while len(solutions) > 2 and not solutions[-1]:
            solutions.pop()
        for index, solution in enumerate(solutions):
            if not solution or not (self._options.is_official or solution.strip()):
                raise ValueError(f"solution{index} is empty; fill it in or remove the row")
        # A list states its own length, whereas an empty cell may be an omission.
        if self._items and not is_choice_list and len(solutions) != len(self._items[0].solutions):
            raise ValueError(
                f"{len(solutions)} choices, but row {self._row_numbers[0]} has "
                f"{len(self._items[0].solutions)}; fill in the empty solution, or give each "
                "item's choices as a list"
            )
        return solutions

    def _parse_language(self, row: Row) -> str | None:
        """Return the language in the row's language column, or None if there is none."""
        options, index = self._options, row.columns.language
        if options.is_official:
            return None
        if index is None:
            if options.default_language not in get_known_languages():
                self._defaulted_languages.setdefault(options.default_language, row.number)
            return None
        cell = row.cells[index]
        text = "" if isinstance(cell, InvalidCell) else _parse_identifier("language", cell).lower()
        if not _MISSING_VALUE.fullmatch(text):
            language = canonicalize_language(text)
            self._column_languages.add(language)
            return language
        code = text if text in _AMBIGUOUS_LANGUAGE_CODES else None
        self._defaulted_languages.setdefault(code or options.default_language, row.number)
        return code

    def _parse_label(self, row: Row, choice_labels: Sequence[object]) -> tuple[int, bool]:
        if row.columns.label is not None:
            cell = row.cells[row.columns.label]
        elif len(self._items) < len(labels := self._options.labels or ()):
            cell = labels[len(self._items)]
            self._uses_labels_file = True
        else:
            raise ValueError("the labels file ends before this item; give one label per item")
        if isinstance(cell, InvalidCell):
            raise ValueError(f"the label {cell.reason}")
        if not choice_labels:
            return parse_label(cell)
        if cell not in choice_labels:
            raise ValueError(f"the label is {cell!r}; give one of {list(choice_labels)}")
        return choice_labels.index(cell), False

    def _record_suspect_text(self, item: Item, row_number: int) -> None:
        if self._options.is_official:
            return
        for index, text in enumerate([item.prompt, *item.solutions], -1):
            if corruption.may_have_lost_characters(text):
                name = "prompt" if index < 0 else f"solution{index}"
                reason = _describe_corruption(name, text, corruption.LOST_CHARACTERS)
                error = f"{self._options.location}, row {row_number}: {reason}"
                self._first_suspect_errors.setdefault(item.language, error)
                self._suspect_counts[item.language] += 1
                return

    def _validate_languages(self) -> None:
        """Reject rows with no language, unless all rows have the same language regardless."""
        languages = {*self._column_languages, *self._defaulted_languages}
        if self._defaulted_languages and len(set(map(normalize_language, languages))) > 1:
            raise GpiqaError(
                f"{self._options.location}, row {min(self._defaulted_languages.values())}: the "
                "language is missing (a blank, merged or error cell), but other rows have one; "
                "give every row its language"
            )
        for code in sorted(self._column_languages & get_known_languages().keys()):
            other_spellings = {code.partition("_")[0], get_known_languages()[code].name.lower()}
            if spellings := other_spellings & self._column_languages:
                row_number = next(
                    number
                    for number, item in zip(self._row_numbers, self._items, strict=True)
                    if item.language in spellings
                )
                raise GpiqaError(
                    f"{self._options.location}, row {row_number}: the language {min(spellings)!r} "
                    f"may be {code}, which other rows have; use one spelling for each language"
                )

    def _apply_label_base(self, label_base: int) -> None:
        for index, item in enumerate(self._items):
            base = label_base if self._numeric_label_flags[index] else 0
            if not base <= item.label < base + len(item.solutions):
                raise GpiqaError(
                    f"{self._options.location}, row {self._row_numbers[index]}: label "
                    f"{item.label} is out of range ({base} to {base + len(item.solutions) - 1}); "
                    "correct it, and count all labels from the same base"
                )
            if base:
                self._items[index] = replace(item, label=item.label - base)


def _parse_choice_list(cell: object) -> tuple[Sequence[object], Sequence[object]]:
    """Return the texts in a list of choices, and their labels if it has any, as ARC's do."""
    if isinstance(cell, str):
        cell = _parse_serialized_list(cell)
    labels: object = ()
    if isinstance(cell, Mapping):
        labels = cell.get("label", ())
        cell = cell.get("text")
    choices = _convert_to_list(cell)
    texts, choice_labels = choices, _convert_to_list(labels)
    if all(isinstance(choice, Mapping) for choice in choices):
        choice_labels = [choice["label"] for choice in choices if "label" in choice]
        texts = [choice.get("text") for choice in choices]
    if not 2 <= len(texts) <= MAX_CHOICES or len(choice_labels) not in {0, len(texts)}:
        raise ValueError(f'choices must be a list of 2 to {MAX_CHOICES} texts, such as ["a", "b"]')
    return texts, choice_labels


def _parse_serialized_list(text: str) -> object:
    """Parse JSON, or the Python literal that pandas writes to CSV. Return None for other text."""
    _validate_string("choices", text)
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str, parse_int=str)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return None


def _convert_to_list(value: object) -> list[Any]:
    if hasattr(value, "tolist"):  # a NumPy array, which pandas uses for a list
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else []


def _parse_id(row: Row) -> str:
    cell = None if row.columns.id is None else row.cells[row.columns.id]
    return "" if isinstance(cell, InvalidCell) else _parse_identifier("id", cell)


def _parse_identifier(name: str, cell: object) -> str:
    text = "" if is_blank(cell) else str(cell).strip()
    _validate_string(name, text)
    return text


def _validate_string(name: str, text: str) -> None:
    if len(text) > MAX_CELL_CHARACTERS:
        raise ValueError(f"{name} is over the limit of {MAX_CELL_CHARACTERS:,} characters")
    _reject_surrogates(name, text)


def _reject_surrogates(name: str, text: str) -> None:
    if _SURROGATE.search(text):
        raise ValueError(f"{name} contains a lone Unicode surrogate; export the text again")


def _describe_corruption(name: str, text: str, reason: str) -> str:
    return f"{name} ({text[:30]!r}) {reason}; {corruption.RETYPE_REMEDY}"
