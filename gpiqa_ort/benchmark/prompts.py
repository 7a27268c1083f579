"""The prompted format's template, which must match the benchmark's protocol byte for byte."""

from string import ascii_uppercase

from gpiqa_ort.benchmark.items import Item


def format_user_message(item: Item) -> str:
    """Use the nonparallel split's template for two choices, else the parallel split's."""
    letters = ascii_uppercase[: len(item.solutions)]
    if len(letters) == 2:
        question = (
            "Given the following situation, which option is more likely to be correct?\n\n"
            f"Situation:\n{item.prompt} ..."
        )
        letter_list = "A or B"
    else:
        question = item.prompt
        letter_list = f"{', '.join(letters[:-1])}, or {letters[-1]}"
    options = [
        f"Option {letter}: {solution}"
        for letter, solution in zip(letters, item.solutions, strict=True)
    ]
    instruction = (
        'Your response should end with "The best answer is: [answer_letter]" '
        f"where [answer_letter] is one of {letter_list}."
    )
    return "\n\n".join([question, *options, instruction])
