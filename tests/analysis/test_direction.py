"""Which of two distant runs is the worse: by precision, likelihood, checkpoint or a reference."""

import pytest
from msgspec.structs import replace

from gpiqa_ort import GpiqaError
from gpiqa_ort.analysis.comparison import Comparator
from gpiqa_ort.analysis.thresholds import Thresholds
from gpiqa_ort.evaluation.records import create_record
from gpiqa_ort.report.verdict_text import format_reason
from tests.support.synthetic_runs import (
    LANGUAGES,
    add_sketch,
    make_item,
    make_run,
    make_scored_records,
    make_sketched_records,
)

ORIGINAL = make_sketched_records()
INT8 = make_sketched_records(0.005, -0.05)
INT4 = make_sketched_records(0.15, -1.5)
# A drift of 0.068 nats per byte in Sinhala. The mean over all languages is inside every limit.
SINHALA_DAMAGED = make_sketched_records(sin_sinh=(0.15, -1.36))


def make_scrambled_records(logprob):
    return [
        add_sketch(
            create_record(
                make_item(index, language), index % 2, logprobs=(logprob - index % 2, logprob - 0.5)
            ),
            kl=6,
        )
        for language in LANGUAGES
        for index in range(50)
    ]


def get_decision(baseline, candidate, reference=None):
    return Comparator(baseline, Thresholds(), reference).compare(candidate).decision.value


def remove_sketches(records):
    return [replace(record, sketch=b"", top_tokens=b"", tokens_digest=None) for record in records]


@pytest.fixture(params=[list, remove_sketches], ids=["kl", "drift"])
def convert_records(request):
    """Run a test with sketches, and again without them, as in format version 1."""
    return request.param


@pytest.mark.parametrize(
    "model_fields",
    [{}, {"checkpoint": "original", "modified_since_export": True}, {"checkpoint": "edited"}],
)
def test_damage_to_one_language_is_worse(convert_records, model_fields):
    baseline = make_run(convert_records(ORIGINAL), checkpoint="original")
    candidate = make_run(convert_records(SINHALA_DAMAGED), **model_fields)
    comparison = Comparator(baseline, Thresholds()).compare(candidate).headline
    assert comparison.overall.drift.nats_per_byte < 0.02
    assert {
        code: verdict.decision.value for code, verdict in comparison.language_verdicts.items()
    } == (dict.fromkeys(LANGUAGES, "equivalent") | {"sin_sinh": "worse"})
    assert comparison.verdict.decision.value == "worse"
    assert format_reason(comparison, Thresholds()).startswith("in Sinhala, ")
    assert get_decision(candidate, baseline) == "better"


@pytest.mark.parametrize(("baseline", "precision"), [(INT8, "int8"), (INT4, "int4")])
def test_higher_precision_does_not_hide_damage_to_one_language(
    convert_records, baseline, precision
):
    damaged = make_run(convert_records(make_sketched_records(sin_sinh=(0.6, -4))))
    assert (
        get_decision(make_run(convert_records(baseline), precision=precision), damaged) == "worse"
    )


@pytest.mark.parametrize(("records", "precision"), [(ORIGINAL, "fp32"), (INT8, "int8")])
def test_higher_precision_is_better(convert_records, records, precision):
    int4 = make_run(convert_records(INT4), precision="int4")
    wider = make_run(convert_records(records), precision=precision)
    assert (get_decision(int4, wider), get_decision(wider, int4)) == ("better", "worse")


def test_quantization_that_raises_a_likelihood_is_still_worse():
    fp32 = make_run(ORIGINAL)
    int4 = make_run(make_sketched_records(0.15, -1.5, swh_latn=(0.15, 0.3)), precision="int4")
    assert (get_decision(fp32, int4), get_decision(int4, fp32)) == ("worse", "better")
    assert (
        get_decision(fp32, make_run(make_sketched_records(0.15, 1.5), precision="int4")) == "worse"
    )


@pytest.mark.parametrize(
    ("shift", "fields", "expected"),
    [
        (0.0, {"bits_per_weight": 6.4}, ("better", "worse")),
        (0.0, {"bits_per_weight": 5.3}, ("worse", "worse")),  # too close to order
        (0.0, {"bits_per_weight": None}, ("worse", "worse")),
        (0.0, {"bits_per_weight": 6.4, "modified_since_export": True}, ("worse", "worse")),
        (-1.5, {"bits_per_weight": 6.4}, ("worse", "better")),  # a poorer quantizer
    ],
)
def test_bits_per_weight_order_two_files_of_one_precision(shift, fields, expected):
    smaller = make_run(ORIGINAL, precision="int4", bits_per_weight=5.2)
    larger = make_run(make_sketched_records(0.15, shift), precision="int4", **fields)
    assert (get_decision(smaller, larger), get_decision(larger, smaller)) == expected


def test_improvement_with_lower_accuracy_is_not_worse():
    margins = [3] * 80
    int4 = make_run(make_scored_records(margins + [0.1] * 20, shift=-2), precision="int4")
    assert get_decision(int4, make_run(make_scored_records(margins + [-0.1] * 20))) == "cannot tell"


@pytest.mark.parametrize("precision", ["int4", "int8", "fp32"])
@pytest.mark.parametrize("checkpoint", [None, "original", "scrambled"])
@pytest.mark.parametrize(
    "baseline", [INT4, make_scrambled_records(-140)], ids=["trained", "random"]
)
def test_scrambled_weights_are_worse(convert_records, baseline, precision, checkpoint):
    # Against the random baseline, the accuracy is equal and the likelihood is higher.
    baseline = [add_sketch(record) for record in baseline]
    scrambled = convert_records(make_scrambled_records(-110))
    decision = get_decision(
        make_run(convert_records(baseline), precision="int4", checkpoint="original"),
        make_run(scrambled, precision=precision, checkpoint=checkpoint),
    )
    assert decision == "worse"


@pytest.mark.parametrize(
    ("token_count", "first_fields", "second_fields"),
    [
        (30, {}, {}),
        (20, {"checkpoint": "a"}, {"checkpoint": "b"}),
        (20, {"source": "org/a"}, {"source": "org/b"}),
    ],
)
def test_different_checkpoints_are_not_each_worse(token_count, first_fields, second_fields):
    first = make_run(ORIGINAL, **first_fields)
    records = make_sketched_records(0.8, -6, token_count=token_count, deu_latn=(0.8, 3))
    second = make_run(records, **second_fields)
    assert (get_decision(first, second), get_decision(second, first)) == ("worse", "better")
    comparison = Comparator(first, Thresholds()).compare(second).headline
    assert not comparison.is_same_checkpoint
    assert comparison.overall.kl is comparison.overall.drift is None
    assert "bits per byte" in format_reason(comparison, Thresholds())


def test_equally_good_checkpoints_are_equivalent_however_distant():
    other = make_run(make_sketched_records(0.8), checkpoint="b")
    comparison = Comparator(make_run(ORIGINAL, checkpoint="a"), Thresholds(margin=6)).compare(other)
    assert comparison.decision.value == "equivalent"


@pytest.mark.parametrize("source", [None, "onnx-community/model-ONNX"])
def test_third_party_quantization_is_measured_by_kl(source):
    baseline = make_run(ORIGINAL, source="org/model", commit="1", checkpoint="a")
    candidate = make_run(INT4, precision="int4", source=source, commit=source and "2")
    kl = Comparator(baseline, Thresholds()).compare(candidate).headline.overall.kl
    assert kl.mean == pytest.approx(0.15, rel=0.01)


@pytest.mark.parametrize(
    ("baseline_kl", "candidate_kl", "decision"),
    [
        (0.15, 0.005, "better"),
        (0.3, 0.15, "better"),
        (0.15, 0.15, "equivalent"),
        (0.005, 0.02, "equivalent"),
        (0.15, 0.3, "worse"),
        (0.04, 0.08, "worse"),  # although the two are within the limit of each other
    ],
)
def test_reference_gives_the_direction(baseline_kl, candidate_kl, decision):
    baseline, candidate = (
        make_run(make_sketched_records(kl), precision="int4") for kl in (baseline_kl, candidate_kl)
    )
    comparison = Comparator(baseline, Thresholds(), make_run(ORIGINAL)).compare(candidate)
    assert comparison.decision.value == decision
    overall = comparison.headline.overall
    assert (overall.baseline_kl.mean, overall.kl.mean) == pytest.approx(
        (baseline_kl, candidate_kl), rel=0.01
    )


def test_reference_does_not_hide_damage_to_one_language():
    candidate = make_run(make_sketched_records(0.005, sin_sinh=(0.4, 0)))
    assert get_decision(make_run(INT4), candidate, make_run(ORIGINAL)) == "worse"


def test_reference_of_another_checkpoint_raises():
    reference = make_run(make_sketched_records(0.8, -6, token_count=30))
    with pytest.raises(GpiqaError, match=r"not a run of the checkpoint .* --reference"):
        get_decision(make_run(INT4), make_run(INT8), reference)
