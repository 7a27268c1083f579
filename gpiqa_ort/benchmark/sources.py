"""Loading of items from their sources, and selection of the items that a run scores."""

import contextlib
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from gpiqa_ort.benchmark import official
from gpiqa_ort.benchmark.columns import ColumnResolver, validate_column_mapping
from gpiqa_ort.benchmark.discovery import find_item_files
from gpiqa_ort.benchmark.documents import read_document
from gpiqa_ort.benchmark.items import Coverage, Item, ItemSet
from gpiqa_ort.benchmark.labels import require_unambiguous_bases
from gpiqa_ort.benchmark.languages import get_known_languages, infer_language, normalize_language
from gpiqa_ort.benchmark.official import Release, infer_split
from gpiqa_ort.benchmark.parsing import ParsedItems, ParseOptions, parse_items
from gpiqa_ort.benchmark.readers import (
    RECORD_SUFFIXES,
    SUPPORTED_SUFFIXES,
    is_unsupported_table,
    read_file,
)
from gpiqa_ort.benchmark.readers.python_objects import read_python_object
from gpiqa_ort.benchmark.readers.saved_dataset import is_saved_dataset, read_saved_dataset
from gpiqa_ort.benchmark.readers.text import iter_text_chunks
from gpiqa_ort.common.errors import GpiqaError, require_at_least
from gpiqa_ort.common.paths import PathLike

HUB = "global-piqa"
SAMPLE = "sample"
_SOURCE_REMEDY = f"give a file, a directory, {HUB} or {SAMPLE} as data"

# An iterable is a `Dataset`, a `DatasetDict`, a DataFrame or a list of mappings.
Source = PathLike | Iterable[object]
Data = Source | Sequence[Source]


@dataclass(frozen=True)
class Selection:
    split: str | None = None
    version: str | None = None
    languages: tuple[str, ...] = ()
    limit: int | None = None
    label_base: int | None = None  # the label of the first choice; None infers it for each source
    columns: Mapping[str, str] = field(default_factory=dict)  # column name -> header in the file
    text_paths: tuple[PathLike, ...] = ()

    @staticmethod
    def from_options(
        split: str | None,
        benchmark_version: str | None,
        languages: str | Sequence[str],
        limit: int | None,
        label_base: int | None = None,
        columns: Mapping[str, str] | None = None,
        text: PathLike | Sequence[PathLike] | None = None,
    ) -> "Selection":
        """Validate the options of `DataKwargs`. `languages` may be comma-separated."""
        require_at_least("limit", limit, 1)
        if label_base not in {None, 0, 1}:
            raise GpiqaError(f"label base must be 0 or 1; got {label_base!r}")
        validate_column_mapping(columns or {})
        joined_codes = languages if isinstance(languages, str) else ",".join(languages)
        codes = tuple(joined_codes.lower().replace(",", " ").split())
        text_paths = (text,) if isinstance(text, str | os.PathLike) else tuple(text or ())
        if not all(isinstance(path, str | os.PathLike) for path in text_paths):
            raise GpiqaError("text takes file paths; give objects with a text column as data")
        return Selection(
            split, benchmark_version, codes, limit, label_base, dict(columns or {}), text_paths
        )


@dataclass(frozen=True)
class _LoadedSource:
    """The items of one file or Python object."""

    identity: Hashable  # equal for two references to the same file or object
    options: ParseOptions
    parsed: ParsedItems
    split: str | None = None
    release: Release | None = None  # set only if the file is verified to be official

    @property
    def is_user_data(self) -> bool:
        return self.release is None and self.options.collection != "sample"

    @property
    def is_text(self) -> bool:
        return self.parsed.items[0].collection == "text"


def load_items(data: Data, selection: Selection) -> ItemSet:
    """Load the items of `data`, followed by the unlabelled text of `selection.text_paths`."""
    Release.from_options(selection.split, selection.version)
    is_source_list = isinstance(data, list | tuple) and not (data and isinstance(data[0], Mapping))
    references: Sequence[Source] = data if is_source_list else [data]  # type: ignore[assignment]
    # Beside data, only the mapping of `text` describes the text files.
    text_columns = {
        name: header
        for name, header in selection.columns.items()
        if selection.text_paths and (name == "text" or not references)
    }
    data_columns = {
        name: header for name, header in selection.columns.items() if name not in text_columns
    }
    data_selection = replace(selection, columns=data_columns)
    sources = [
        source for reference in references for source in _load_sources(reference, data_selection)
    ]
    sources += [_load_text_file(path, text_columns) for path in selection.text_paths]
    _validate_sources(sources, selection)

    names = _deduplicate_names(source.options.source for source in sources)
    labelled_sources = [source for source in sources if not source.is_text]
    releases = {
        source.release for source in labelled_sources if source.options.collection == "benchmark"
    }
    release = next(iter(releases)) if len(releases) == 1 else None
    coverage = Coverage(
        split=next((source.split for source in labelled_sources if source.split), None),
        version=release.version if release else None,
        official=release is not None,
        complete=release is not None
        and sum(source.release is not None for source in sources) == release.variety_count,
        one_based_sources=[
            name
            for name, source in zip(names, sources, strict=True)
            if source.parsed.label_base == 1 and source.parsed.label_statistics.count
        ],
    )
    return select_items(ItemSet(_combine_items(sources, names), coverage), selection)


def select_items(item_set: ItemSet, selection: Selection) -> ItemSet:
    """Apply the `languages` and the `limit` of `selection`."""
    items = _filter_languages(item_set.items, selection.languages)
    counts: dict[str, dict[str, int]] = {}
    selected = []
    for item in items:
        language_counts = counts.setdefault(item.collection, {})
        language_counts[item.language] = language_counts.get(item.language, 0) + 1
        if selection.limit is None or language_counts[item.language] <= selection.limit:
            selected.append(item)

    previous = item_set.coverage  # a bundle's items have been selected once already
    for collection, language_counts in counts.items():
        for language, count in language_counts.items():
            language_counts[language] = previous.original_counts.get(collection, {}).get(
                language, count
            )
    is_limited = len(selected) < sum(sum(by_language.values()) for by_language in counts.values())
    sources = {item.source for item in selected}
    coverage = replace(
        previous,
        complete=previous.complete and _count_labelled(selected) == _count_labelled(item_set.items),
        # A stored coverage may be limited and have no counts.
        limited=is_limited or (previous.limited and not previous.original_counts),
        limit=min(filter(None, [previous.limit, selection.limit]), default=None)
        if is_limited
        else None,
        original_counts=counts if is_limited else {},
        one_based_sources=[source for source in previous.one_based_sources if source in sources],
    )
    return ItemSet(selected, coverage)


def _count_labelled(items: list[Item]) -> int:
    return sum(item.collection != "text" for item in items)


def _filter_languages(items: list[Item], languages: Sequence[str]) -> list[Item]:
    if not languages:
        return items
    available = {normalize_language(item.language): item.language for item in items}
    for language in languages:
        if normalize_language(language) not in available:
            codes = sorted(available.values())
            suggestions = [code for code in codes if code[:2] == language[:2]] or codes[:8]
            raise GpiqaError(f"the data has no language {language!r}; try {', '.join(suggestions)}")
    requested = set(map(normalize_language, languages))
    # Text such as notes.txt has no language code, so a selection of codes does not describe it.
    text_languages = {item.language for item in items if item.collection == "text"}
    uncoded_languages = text_languages - get_known_languages().keys()
    if not requested.isdisjoint(map(normalize_language, uncoded_languages)):
        uncoded_languages = set()
    return [
        item
        for item in items
        if normalize_language(item.language) in requested
        or (item.collection == "text" and item.language in uncoded_languages)
    ]


def _load_sources(reference: Source, selection: Selection) -> list[_LoadedSource]:
    resolver = ColumnResolver(selection.columns)
    if not isinstance(reference, str | os.PathLike):
        options = ParseOptions("the data", "python", "unknown", label_base=selection.label_base)
        rows = read_python_object(options.location, reference, resolver)
        return [_LoadedSource(id(reference), options, parse_items(rows, options))]
    if reference == SAMPLE:
        options = ParseOptions(SAMPLE, SAMPLE, "unknown", "sample", label_base=0)
        rows = read_file(Path(__file__).with_name("sample.tsv"), ColumnResolver())
        return [_LoadedSource(SAMPLE, options, parse_items(rows, options))]
    if reference == HUB:
        hub_release = Release.from_options(selection.split, selection.version)
        files = official.download_release(
            hub_release, list(map(normalize_language, selection.languages))
        )
        return [_load_file(file, selection, hub_release) for file in files]

    if not os.fspath(reference).strip():  # `Path("")` is the working directory
        raise GpiqaError(f"the data path is empty; {_SOURCE_REMEDY}")
    path = Path(reference).expanduser()
    if not path.is_dir():
        if path.is_file() and selection.split and infer_split(path) not in {None, selection.split}:
            raise GpiqaError(f"{path} is not of the {selection.split} split; omit --split")
        return [_load_file(path, selection)]
    if is_saved_dataset(path):
        name = _escape_file_name(path.name)
        options = ParseOptions(
            str(path), name, infer_language(name), label_base=selection.label_base
        )
        rows = read_saved_dataset(path, resolver)
        return [_LoadedSource(path.resolve(), options, parse_items(rows, options))]
    files, release = find_item_files(path, selection.split, selection.version, resolver)
    return [_load_file(file, selection, release) for file in files]


def _load_file(path: Path, selection: Selection, release: Release | None = None) -> _LoadedSource:
    if not path.is_file():
        raise GpiqaError(f"{path} does not exist; {_SOURCE_REMEDY}")
    split, stem = infer_split(path), _escape_file_name(path.stem)
    language = stem.removeprefix(f"{split}_") if release else infer_language(stem)
    has_benchmark_name = release is not None or is_benchmark_file_name(path)
    labels_path = path.with_name(f"{path.stem}-labels.lst")
    labels = "".join(iter_text_chunks(labels_path)).split() if labels_path.exists() else None
    options = ParseOptions(
        location=str(path),
        source=_escape_file_name(path.name),
        default_language=language,
        collection="benchmark" if has_benchmark_name else "custom",
        is_official=release is not None,
        is_spreadsheet_format=path.suffix.lower() not in RECORD_SUFFIXES,
        labels=labels,
        label_base=0 if release else selection.label_base,
    )
    resolver = ColumnResolver({} if release else selection.columns, labels is not None)
    parsed = parse_items(read_file(path, resolver, verbatim=release is not None), options)
    identity = (release, path.name) if release else path.resolve()
    return _LoadedSource(identity, options, parsed, split if has_benchmark_name else None, release)


def is_benchmark_file_name(path: Path) -> bool:
    stem = _escape_file_name(path.stem)
    language = infer_language(stem)
    is_split_and_language = normalize_language(stem) == f"{infer_split(path)}_{language}"
    return is_split_and_language and language in get_known_languages()


def load_cached_items() -> list[Item]:
    """Return the items of each readable benchmark file in the Hub cache, with no request."""
    items = []
    for release, file in official.iter_cached_files():
        with contextlib.suppress(GpiqaError):
            items += _load_file(file, Selection(), release).parsed.items
    return list(dict.fromkeys(items))


def _load_text_file(reference: PathLike, columns: Mapping[str, str]) -> _LoadedSource:
    path = Path(reference).expanduser()
    if not path.is_file():
        raise GpiqaError(f"{str(reference)[:200]!r} is not a file; give each file as a --text")
    options, parsed = read_text_file(path, ColumnResolver({"text": "text", **columns}))
    return _LoadedSource(path.resolve(), options, parsed)


def read_text_file(path: Path, resolver: ColumnResolver) -> tuple[ParseOptions, ParsedItems]:
    """Read the text column of a table, or any other file as one document."""
    if path.suffix.lower() in SUPPORTED_SUFFIXES or is_unsupported_table(path):
        rows = read_file(path, resolver)
    else:
        rows = read_document(path)
    language = infer_language(_escape_file_name(path.stem))
    options = ParseOptions(str(path), _escape_file_name(path.name), language, "text")
    return options, parse_items(rows, options)


def _escape_file_name(name: str) -> str:
    """Replace the bytes of `name` that are not UTF-8 with escapes, which JSON can store."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _validate_sources(sources: Sequence[_LoadedSource], selection: Selection) -> None:
    if not sources:
        raise GpiqaError(f"no data was given; {_SOURCE_REMEDY}")
    first_source = next((source for source in sources if not source.is_text), sources[0])
    first_choice_counts = {len(item.solutions) for item in first_source.parsed.items}
    identities: set[Hashable] = set()
    for source in sources:
        location, items = source.options.location, source.parsed.items
        if source.identity in identities:
            raise GpiqaError(f"{location} is given twice; give each source once")
        identities.add(source.identity)
        if not source.is_text and not any(
            len(item.solutions) in first_choice_counts for item in items
        ):
            raise GpiqaError(
                f"{location} has {len(items[0].solutions)} choices, but "
                f"{first_source.options.location} has {min(first_choice_counts)}; "
                "run each number of choices separately"
            )
    user_sources = [source for source in sources if source.is_user_data]
    if not user_sources and (selection.columns or selection.label_base == 1):
        raise GpiqaError("--column and --label-base apply only to your own data; omit them")
    if selection.label_base is None:
        require_unambiguous_bases(
            [(source.options.location, source.parsed.label_statistics) for source in user_sources]
        )


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    """Number the repeated names, because a record's key is its source and its index."""
    unique_names: dict[str, None] = {}
    for name in names:
        candidates = itertools.chain(
            [name], (f"{name} ({number})" for number in itertools.count(2))
        )
        unique_names[next(name for name in candidates if name not in unique_names)] = None
    return list(unique_names)


def _combine_items(sources: Sequence[_LoadedSource], names: Sequence[str]) -> list[Item]:
    """Concatenate the items, with one spelling per language and a default for each missing id."""
    spellings: dict[str, set[str]] = {}
    for language in {item.language for source in sources for item in source.parsed.items}:
        spellings.setdefault(normalize_language(language), set()).add(language)
    items = []
    for source, name in zip(sources, names, strict=True):
        for item in source.parsed.items:
            key = normalize_language(item.language)
            language = key if len(spellings[key]) > 1 else item.language
            if (name, language) != (item.source, item.language):
                item = msgspec.structs.replace(item, source=name, language=language)
            items.append(item if item.id else msgspec.structs.replace(item, id=item.digest))
    return items
