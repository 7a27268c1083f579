"""Paired statistics and drift, compared with values computed by hand."""

import msgspec
import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.evaluation.records import create_record
from tests.support.synthetic_runs import (
    compare_records,
    make_item,
    make_prompted_record,
    make_scored_record,
    make_scored_records,
)


def test_paired_statistics_do_not_depend_on_record_order(tmp_path):
    baseline = make_scored_records([1] * 9 + [-1] + [1] * 90)
    candidate = make_scored_records([-1] * 9 + [1] * 91)
    comparison = compare_records(tmp_path, baseline, candidate[::-1])
    assert (comparison["lost"], comparison["gained"], comparison["difference"]) == (9, 1, -8)
    assert comparison["mcnemar_p"] == pytest.approx(0.0215, abs=5e-5)
    # Bonett and Price: -8/102 ± 1.96 √((12/102 - (8/102)²) / 102)
    assert comparison["interval"] == pytest.approx([-14.32, -1.36], abs=0.01)
    assert comparison["drift"] == pytest.approx(
        {
            "nats_per_choice": 0.1,
            "nats_per_byte": 0.005,
            "shift_per_byte": -0.004,
            "margin": 0.01,
            "margin_share": 0.2,
        }
    )


def test_drift_with_fractional_logprobs_and_mixed_choice_counts(tmp_path):
    three_choice_item = msgspec.structs.replace(
        make_item(1), solutions=("aa", "bbbb", "cccc"), label=2
    )

    def make_records(two_choice_logprobs, three_choice_logprobs):
        return [
            create_record(make_item(0), 0, logprobs=two_choice_logprobs),
            create_record(three_choice_item, 2, logprobs=three_choice_logprobs),
        ]

    baseline = make_records((-1.5, -2.5), (-4, -6, -2))
    candidate = make_records((-1.25, -2.75), (-3.5, -6, -2.25))
    assert compare_records(tmp_path, baseline, candidate)["drift"] == pytest.approx(
        {
            "nats_per_choice": (0.5 / 2 + 0.75 / 3) / 2,
            "nats_per_byte": (0.5 / 40 + 0.75 / 10) / 2,
            "shift_per_byte": (0 + 0.25 / 10) / 2,
            "margin": (0.5 / 20 + 0.25 / 4) / 2,
            "margin_share": (0.5 / 20 + 0.25 / 4) / (1 / 20 + 4 / 4),
        }
    )


def test_language_regressions_are_corrected_for_multiple_comparisons(tmp_path):
    def make_records(error_counts):
        return [
            make_scored_record(100 * language + index, -1 if index < count else 1, f"l{language}")
            for language, count in enumerate(error_counts)
            for index in range(20)
        ]

    comparison = compare_records(tmp_path, make_records([0] * 30), make_records([6, 14] + [0] * 28))
    regressions = [(row["language"], row["significant"]) for row in comparison["hurt_most"]]
    assert regressions == [("l1", True), ("l0", False)]


def test_different_items_or_formats_raise(tmp_path):
    with pytest.raises(GpiqaError, match=r"different items: 1 of .*prompt 2"):
        compare_records(tmp_path, make_scored_records([1, 1]), make_scored_records([1, 1, 1]))
    with pytest.raises(GpiqaError, match="one format and metric"):
        compare_records(tmp_path, make_scored_records([1]), [make_prompted_record(0, 0)])
