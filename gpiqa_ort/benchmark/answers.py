"""Answer extraction. Each extractor returns the index of the selected choice, or None."""

import re
from string import ascii_uppercase

_REASONING_BLOCK = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
# Markdown, LaTeX and punctuation that may precede an answer letter.
_MARKUP = r"""(?:[\s*_`$(\[{"'\u201c\u2018:\uff1a-]|\\[a-z]*){0,20}"""


def extract_answer_official(response: str, choice_count: int) -> int | None:
    """Use the last match of the benchmark's official pattern, including its false matches."""
    letters = f"A-{ascii_uppercase[choice_count - 1]}"
    pattern = (
        rf"[Tt]he (?:[Bb]est [Aa]nswer|[Ff]inal [Aa]nswer|[Aa]nswer)[^{letters}]*([{letters}])"
        rf"|[Aa]nswer\s*:[^{letters}]*([{letters}])|\\boxed\{{([{letters}])\}}"
    )
    matches = re.findall(pattern, response)
    return ascii_uppercase.index("".join(matches[-1])) if matches else None


def extract_answer_robust(
    response: str, choice_count: int, starts_in_reasoning: bool = False
) -> int | None:
    """Use the last answer statement in `response` that is outside a reasoning block.

    `starts_in_reasoning` is True if the chat template opened a reasoning block.
    """
    if starts_in_reasoning or "</think>" in response.partition("<think>")[0]:
        response = "<think>" + response
    text = _REASONING_BLOCK.sub("\n", response)
    letters = f"A-{ascii_uppercase[choice_count - 1]}"
    # Exclude "A or B", which repeats the instruction, and the article in "A cork floats".
    boundary = rf"(?![^\W_])(?!(?:,| or| and|/) ?[{letters}]\b)"
    letter = rf"(?<![^\W_])(?!A (?!is\b|because\b|since\b|as\b)[a-z])([{letters}]){boundary}"
    option_word = rf"(?i:option|answer|choice|letter){_MARKUP}"
    statement_pattern = re.compile(
        rf"(?i:answer|(?:best|correct|right|likely) (?:option|choice))[*_]*"
        rf"(?: (?:is|would be)\b|\s*[:\uff1a]){_MARKUP}(?:{option_word})?{letter}"
        rf"|\\boxed{_MARKUP}{letter}"
        rf"|{option_word}{letter}[*_)]* is (?:the )?(?:correct|best|right|more likely)"
    )
    if matches := statement_pattern.findall(text):
        return ascii_uppercase.index("".join(matches[-1]))
    # Otherwise accept a single letter, or a leading option if no other option is mentioned.
    if letter_match := re.fullmatch(rf"{_MARKUP}([{letters}])\W*", text.strip()):
        return ascii_uppercase.index(letter_match[1])
    mentioned_letters = set(re.findall(rf"\bOption ([{letters}])\b", text))
    leading_match = re.match(rf"{_MARKUP}(?:Option )?([{letters}])[*_]*(?:[.:)]|$)", text.strip())
    if leading_match and mentioned_letters <= {leading_match[1]}:
        return ascii_uppercase.index(leading_match[1])
    return None
