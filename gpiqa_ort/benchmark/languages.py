"""Language codes and the metadata of each language variety.

Rows labelled by `paper` contain the metadata from Chang et al. (arXiv:2510.24081, CC BY-SA 4.0),
with North and South America merged as in their figures. Varieties added in v1 have no published
metadata: their name, region and family are model-labelled, and their resource level is unknown.
"""

import csv
import functools
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

OTHER = "other"
UNKNOWN = "unknown"
UNGROUPED_REGION = "Oceania"  # the paper includes it only in the overall accuracy
_SEPARATORS = re.compile(r"[\s_./\-\u00ad\u200b-\u200f\u2010-\u2015\u2212\ufeff]+")


@dataclass(frozen=True)
class LanguageMetadata:
    """Field names are keys in results.json."""

    name: str
    region: str = OTHER
    family: str = OTHER
    resource_level: str = OTHER
    model_labelled: bool = False


@functools.cache
def get_known_languages() -> dict[str, LanguageMetadata]:
    text = Path(__file__).with_name("languages.tsv").read_text(encoding="utf-8")
    return {
        row["code"]: LanguageMetadata(
            row["name"],
            row["region"] or OTHER,
            row["family"],
            row["resource_level"] or UNKNOWN,
            row["labelled_by"] == "model",
        )
        for row in csv.DictReader(text.splitlines(), delimiter="\t")
    }


def get_language_metadata(code: str) -> LanguageMetadata:
    return get_known_languages().get(code) or LanguageMetadata(code)


@functools.lru_cache(1024)
def normalize_language(spelling: str) -> str:
    """Return a key that is equal for spellings that differ only in case and separators."""
    return _SEPARATORS.sub("_", unicodedata.normalize("NFKC", spelling).lower()).strip("_")


def canonicalize_language(spelling: str) -> str:
    """Return the known code that `spelling` is a variant of, else `spelling` unchanged."""
    code = normalize_language(spelling)
    return code if code in get_known_languages() else spelling


def infer_language(file_stem: str) -> str:
    """Return the longest known code in `file_stem`, else `file_stem` without its split prefix."""
    stem = file_stem.lower().removeprefix("nonparallel_").removeprefix("parallel_")
    delimited_stem = re.sub(r"\W", "_", f"_{stem}_")
    matching_codes = (code for code in get_known_languages() if f"_{code}_" in delimited_stem)
    return max(matching_codes, key=len, default=stem)
