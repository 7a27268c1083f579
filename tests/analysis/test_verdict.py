"""Each verdict rule: its decision, its cause, and the sentence that explains it."""

import re

import pytest

from gpiqa_ort.analysis.comparison import Comparator
from gpiqa_ort.analysis.thresholds import Thresholds
from gpiqa_ort.analysis.verdict import Cause
from gpiqa_ort.report.verdict_text import format_reason
from tests.support.synthetic_runs import (
    add_sketch,
    compare_records,
    make_prompted_record,
    make_run,
    make_scored_record,
    make_scored_records,
    make_sketched_records,
    make_text_record,
)

STABLE = [3, -3, 3] * 33  # margins that no test case changes
REASON_FRAGMENTS = {
    Cause.ACCURACY_CHANGED: "accuracy moved",
    Cause.LIMIT_EXCEEDED: "%); accuracy moved",
    Cause.BASELINE_DEGRADED: "closer to the original model",
    Cause.WITHIN_LIMITS: "log-probs drifted",
    Cause.INTERVAL_TOO_WIDE: "40 of 40 replies differ",
    Cause.UNPARSED_INCREASED: "20 replies lost their answer and 0 gained one",
    Cause.RESPONSES_UNCHANGED: "every reply is the same",
}


def compare_headlines(baseline, candidate, **thresholds):
    return (
        Comparator(make_run(baseline), Thresholds(**thresholds))
        .compare(make_run(candidate))
        .headline
    )


def assert_verdict(baseline, candidate, thresholds, decision, cause):
    comparison = compare_headlines(baseline, candidate, **thresholds)
    assert (comparison.verdict.decision.value, comparison.verdict.cause) == (decision, cause)
    assert REASON_FRAGMENTS[cause] in format_reason(comparison, Thresholds(**thresholds))


@pytest.mark.parametrize(
    ("baseline_margins", "candidate_margins", "shift", "thresholds", "decision", "cause"),
    [
        (STABLE, STABLE, 0, {}, "equivalent", Cause.WITHIN_LIMITS),
        # The accuracy interval is wider than the margin, but it includes 0.
        ([*STABLE, 0.1], [*STABLE, -0.1], -0.2, {}, "equivalent", Cause.WITHIN_LIMITS),
        (STABLE, STABLE, -2, {}, "worse", Cause.LIMIT_EXCEEDED),
        (STABLE, STABLE, -2, {"max_drift": 0.2}, "equivalent", Cause.WITHIN_LIMITS),
        (STABLE, STABLE, 2, {}, "better", Cause.BASELINE_DEGRADED),
        (STABLE + [0.1] * 20, STABLE + [-0.1] * 20, 0, {}, "worse", Cause.ACCURACY_CHANGED),
        (
            STABLE + [0.1] * 20,
            STABLE + [-0.1] * 20,
            0,
            {"margin": 30},
            "equivalent",
            Cause.WITHIN_LIMITS,
        ),
        (STABLE + [-0.1] * 20, STABLE + [0.1] * 20, 0, {}, "better", Cause.ACCURACY_CHANGED),
        # Both runs are at chance.
        ([3, -3] * 900, [-3, 3] * 900, 0, {"margin": 5}, "worse", Cause.LIMIT_EXCEEDED),
    ],
)
def test_verdict_without_sketches(
    baseline_margins, candidate_margins, shift, thresholds, decision, cause
):
    baseline = make_scored_records(baseline_margins)
    candidate = make_scored_records(candidate_margins, shift=shift)
    assert_verdict(baseline, candidate, thresholds, decision, cause)


@pytest.mark.parametrize(
    ("candidate_predictions", "thresholds", "decision", "cause"),
    [
        ([0, 1], {}, "equivalent", Cause.RESPONSES_UNCHANGED),
        ([1, 0], {"margin": 50}, "cannot tell", Cause.INTERVAL_TOO_WIDE),  # both are at chance
        ([0, None], {}, "worse", Cause.UNPARSED_INCREASED),
    ],
)
def test_prompted_verdict(candidate_predictions, thresholds, decision, cause):
    baseline, candidate = (
        [make_prompted_record(index, predictions[index % 2]) for index in range(40)]
        for predictions in ([0, 1], candidate_predictions)
    )
    assert_verdict(baseline, candidate, thresholds, decision, cause)


def test_prompted_comparison_is_settled_by_the_stated_number_of_items(tmp_path):
    def compare_prompted(item_count):
        baseline, candidate = (
            [make_prompted_record(index, int(index % 20 == error)) for index in range(item_count)]
            for error in (0, 1)
        )
        return compare_records(tmp_path / str(item_count), baseline, candidate, margin=4)

    comparison = compare_prompted(100)
    assert comparison["verdict"] == "cannot tell"
    assert "10 of 100 replies differ" in comparison["reason"]
    assert comparison["languages"]["eng_latn"]["replies_changed"] == 10
    assert compare_prompted(100 + comparison["more_items"])["verdict"] == "equivalent"


def test_kl_agreement_and_perplexity_ratio_are_reported_per_language(tmp_path):
    candidate = make_sketched_records(0.01, -0.1, sin_sinh=(0.03, -0.2))
    comparison = compare_records(tmp_path, make_sketched_records(), candidate)
    sinhala = comparison["languages"]["sin_sinh"]
    assert sinhala["kl"]["mean"] == pytest.approx(0.03, rel=0.01)
    assert comparison["kl"]["mean"] == pytest.approx(0.014, rel=0.01)
    # The items' coefficient of variation is 0.5, so the standard error is 7% of the mean.
    assert sinhala["kl"]["interval"] == pytest.approx([0.026, 0.0355], abs=0.0002)
    assert sinhala["top1_agreement"] == comparison["top1_agreement"] == 90
    assert sinhala["perplexity_ratio"] == pytest.approx(1.0202, abs=1e-4)  # exp(2 * 0.2 / 20)
    assert sinhala["verdict"] == comparison["verdict"] == "equivalent"
    assert "KL is 0.0140 nats per token" in comparison["reason"]


@pytest.mark.parametrize(("max_kl", "decision"), [(0.05, "worse"), (0.2, "equivalent")])
def test_max_kl_decides_when_drift_is_small(max_kl, decision):
    comparison = compare_headlines(
        make_sketched_records(), make_sketched_records(0.1), max_kl=max_kl
    )
    assert comparison.verdict.decision.value == decision


@pytest.mark.parametrize(("kl", "decision"), [(0.046, "equivalent"), (0.054, "worse")])
def test_cannot_tell_is_settled_by_the_stated_number_of_items(tmp_path, kl, decision):
    def compare_items(item_count):
        baseline, candidate = (
            [
                add_sketch(make_scored_record(index, 3), mean * (0.5, 1.5)[index % 2])
                for index in range(item_count + item_count % 2)
            ]
            for mean in (0, kl)
        )
        return compare_records(tmp_path / str(item_count), baseline, candidate)

    comparison = compare_items(40)
    count = comparison["more_items"]
    assert comparison["verdict"] == "cannot tell"
    assert re.search(f"about {count} more items would settle it$", comparison["reason"])
    assert compare_items(40 + count // 2)["verdict"] == "cannot tell"
    assert compare_items(40 + count)["verdict"] == decision


def test_language_that_may_be_over_the_limit_prevents_equivalence(tmp_path):
    candidate = make_sketched_records(0.005, sin_sinh=(0.055, 0))
    comparison = compare_records(tmp_path, make_sketched_records(), candidate)
    assert comparison["verdict"] == "cannot tell"
    assert re.search(r"more items in Sinhala would settle it$", comparison["reason"])


@pytest.mark.parametrize(
    ("max_drift", "decision"), [(0.0105, "equivalent"), (0.0095, "cannot tell"), (0.007, "worse")]
)
def test_drift_limit_applies_beside_kl(max_drift, decision):
    candidate = make_sketched_records(0.005, -0.2)  # a drift of 0.01
    comparison = compare_headlines(make_sketched_records(), candidate, max_drift=max_drift)
    assert comparison.verdict.decision.value == decision


def test_accuracy_loss_in_one_language_is_worse():
    baseline, candidate = (
        [
            make_scored_record(index, margin if index < 15 else 3, f"l{language}")
            for language, margin in enumerate(margins)
            for index in range(50)
        ]
        for margins in ([0.01, -0.01, 3], [-0.01, 0.01, 3])
    )
    comparison = compare_headlines(baseline, candidate)
    assert comparison.overall.accuracy_change.difference == 0
    assert (comparison.verdict.decision.value, comparison.verdict.languages) == ("worse", ("l0",))


@pytest.mark.parametrize(("kl", "decision"), [(0.005, "equivalent"), (0.3, "worse")])
def test_text_has_a_verdict_and_no_accuracy(tmp_path, kl, decision):
    baseline, candidate = (
        [add_sketch(make_text_record(index, -30 - shift), value) for index in range(8)]
        for shift, value in ((0, 0), (0.4, kl))
    )
    comparison = compare_records(tmp_path, baseline, candidate)
    assert (comparison["label"], comparison["verdict"]) == ("text", decision)
    assert comparison["accuracy"] is None and "accuracy" not in comparison["reason"]
    assert comparison["kl"]["mean"] == pytest.approx(kl, rel=0.01)
    assert comparison["bits_per_byte"] == pytest.approx(30.4 / 40 / 0.693147)
