"""The counts and warnings that qualify an accuracy. Every view of a run takes them from here."""

from collections.abc import Sequence

from gpiqa_ort.analysis.outcomes import OutcomeCounts
from gpiqa_ort.report.language_labels import create_language_labels

_MAX_LISTED_LANGUAGES = 8
# By field of OutcomeCounts.
_COUNT_DESCRIPTIONS = {
    "unparsed": "replies with no parsed answer",
    "truncated_responses": "replies cut off at the token limit",
    "ties": "ties, given to the first choice",
    "truncated_prompts": "prompts cut from the left to fit the context",
    "repeats": "repeats of an earlier item, scored as published",
    "straddled": "items where a token straddles prompt and solution",
    "context_limited": "replies with less room than --max-new-tokens",
    "extraction_mismatches": "replies where the careful reading differs",
}


def format_count_notes(*run_counts: OutcomeCounts) -> list[str]:
    """Return a line for each nonzero count of one run, or of a baseline and its candidate."""
    return [
        f"{description}: {' to '.join(map(str, values))}"
        for name, description in _COUNT_DESCRIPTIONS.items()
        if any(values := [getattr(counts, name) for counts in run_counts])
    ]


def join_words(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_language_names(codes: Sequence[str], max_count: int = _MAX_LISTED_LANGUAGES) -> str:
    names = list(create_language_labels(codes).values())
    if len(names) > max_count:
        names[max_count - 1 :] = [f"{len(names) - max_count + 1} other languages"]
    return join_words(names)


def format_chance_note(
    languages_above_chance: Sequence[str], language_count: int, subject: str = "The model"
) -> str:
    """Say in which of `language_count` languages accuracy is significantly above guessing."""
    count = len(languages_above_chance)
    if not count:
        scope = f" in any of the {language_count} languages" * (language_count > 1)
        return f"{subject} is not measurably better than chance{scope}, on these items."
    names = format_language_names(languages_above_chance, max_count=count)
    if count == language_count:
        return f"{subject} beats chance in {names if count == 1 else f'all {count} languages'}."
    return (
        f"{subject} beats chance in only {count} of {language_count} languages: {names}. "
        "In the rest, its accuracy cannot be told from guessing."
    )


def format_run_notes(warnings: Sequence[str], one_based_sources: Sequence[str]) -> list[str]:
    notes = [f"warning: {warning}" for warning in warnings]
    if one_based_sources:
        notes.append(f"labels counted from 1: {', '.join(one_based_sources)}")
    return notes
