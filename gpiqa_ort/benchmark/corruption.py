"""Detection of text that a spreadsheet or a legacy code page has corrupted."""

import re

RETYPE_REMEDY = "format the column as Text, type the cell again and save as UTF-8 or .xlsx"
LOST_CHARACTERS = "has question marks where a legacy code page lost its characters"
# A code page corrupts much of a language's text, whereas typing errors are isolated.
MIN_SUSPECT_ITEM_FRACTION = 0.1

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_EXCEL_DATE = re.compile(rf"\d\d?-{_MONTH}(?:-\d\d)?|{_MONTH}-\d\d")
_EXCEL_ERROR = re.compile(r"#(?:NAME\?|VALUE!|REF!|DIV/0!)")
# Thai, Lao, Myanmar, Khmer, Chinese and Japanese put no space after a question mark.
_UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff"
_MARKS_BETWEEN_LETTERS = rf"[^\W\d_{_UNSPACED_SCRIPTS}]\?+([^\W\d_])"  # slow to compile


def find_spreadsheet_corruption(text: str) -> str | None:
    if _EXCEL_DATE.fullmatch(text):
        return "looks like text that a spreadsheet converted to a date"
    if _EXCEL_ERROR.fullmatch(text):
        return "is a spreadsheet error value"
    return None


def has_lost_words(text: str) -> bool:
    """Return whether `text` is mostly question marks, and several words have runs of them."""
    return _is_mostly_question_marks(text) and sum("??" in word for word in text.split()) >= 2


def may_have_lost_characters(text: str) -> bool:
    """Return whether `text` has question marks in place of all its letters, or inside words."""
    if text.count("?") < 2 or "://" in text:
        return False
    if not any(map(str.isalpha, text)):
        return _is_mostly_question_marks(text)
    # An uppercase letter starts a sentence, or an element of a chemical formula.
    return sum(not letter.isupper() for letter in re.findall(_MARKS_BETWEEN_LETTERS, text)) >= 2


def _is_mostly_question_marks(text: str) -> bool:
    return "?" in text and 2 * text.count("?") > len("".join(text.split()))
