"""COPA and XCOPA items, whose `question` column selects the premise's cause or its effect."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

RELATIONS = ("cause", "effect")


class CopaLanguage(NamedTuple):
    code: str
    cause: str
    effect: str


# By XCOPA's language code. The conjunctions must equal lm-eval's for the scores to be comparable.
_LANGUAGES = {
    "en": CopaLanguage("eng_latn", "because", "therefore"),
    "et": CopaLanguage("ekk_latn", "sest", "seetõttu"),
    "ht": CopaLanguage("hat_latn", "poukisa", "donk sa"),
    "id": CopaLanguage("ind_latn", "karena", "maka"),
    "it": CopaLanguage("ita_latn", "perché", "quindi"),
    "qu": CopaLanguage("que_latn", "imataq", "chaymi"),
    "sw": CopaLanguage("swh_latn", "kwa sababu", "kwa hiyo"),
    "ta": CopaLanguage("tam_taml", "காரணமாக", "எனவே"),
    "th": CopaLanguage("tha_thai", "เพราะ", "ดังนั้น"),
    "tr": CopaLanguage("tur_latn", "çünkü", "bu yüzden"),
    "vi": CopaLanguage("vie_latn", "bởi vì", "vì vậy"),
    "zh": CopaLanguage("cmn_hans", "因为", "所以"),
}
_LANGUAGES_BY_ALIAS = _LANGUAGES | {language.code: language for language in _LANGUAGES.values()}


def find_copa_language(language: str, is_from_column: bool, path: str) -> CopaLanguage:
    """Look up `language`, else a code in the name of `path` or of its directory."""
    candidates = [language]
    if not is_from_column:
        file = PurePath(path.lower())
        words = re.split(r"[\W_]+", file.stem)
        candidates += [*reversed(words), file.parent.name]
        if "copa" in {*words, file.parent.name}:
            candidates.append("en")
    for candidate in candidates:
        if candidate in _LANGUAGES_BY_ALIAS:
            return _LANGUAGES_BY_ALIAS[candidate]
    raise ValueError(
        "a cause or effect question needs a conjunction in the item's language; put one of "
        f"{', '.join(_LANGUAGES)} in the file name or in a language column, or add a prompt column"
    )


def format_copa_item(
    premise: str, relation: str, choices: Sequence[str], language: CopaLanguage
) -> tuple[str, list[str]]:
    """Return a prompt that ends in the conjunction for `relation`, and solutions that follow it."""
    conjunction = language.cause if relation == "cause" else language.effect
    clause = re.sub(r"[.!?\u3002]\Z", "", premise.strip())
    return f"{clause} {conjunction}", [choice[0].lower() + choice[1:] for choice in choices]
