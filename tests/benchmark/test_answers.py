"""Answer extraction from generated replies."""

import pytest

from gpiqa_ort.benchmark.answers import extract_answer_official, extract_answer_robust


@pytest.mark.parametrize(
    ("reply", "expected_official", "expected_robust"),
    [
        ("The best answer is: B", 1, 1),
        ("The best answer is: **B**", 1, 1),
        ("The best answer is: $B$", 1, 1),
        ("The best answer is: (B)", 1, 1),
        (r"So \boxed{B}", 1, 1),
        ("The best answer is: A. No: the final answer is B.", 1, 1),
        ("The best answer is: Answer B", 0, 1),
        ("The correct answer is B", None, 1),
        ("B", None, 1),
        ("The best answer is: [answer_letter] where [answer_letter] is one of A or B.", 0, None),
        ("<think>The best answer is: A", 0, None),
        ("<think>The best answer is: A</think>The best answer is: B", 1, 1),
        ("A cork floats.", None, None),
        ("", None, None),
    ],
)
def test_official_and_robust_answer_extraction(reply, expected_official, expected_robust):
    assert extract_answer_official(reply, 2) == expected_official
    assert extract_answer_robust(reply, 2) == expected_robust


def test_robust_extraction_ignores_reasoning_block_opened_by_template():
    assert extract_answer_robust("The best answer is: A", 2, starts_in_reasoning=True) is None
    assert extract_answer_robust("The best answer is: A</think>The best answer is: B", 2, True) == 1
