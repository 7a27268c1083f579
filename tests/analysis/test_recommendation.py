"""The recommended run, its requirements, the ranking, and the languages above chance."""

import json
import math

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.report import terminal
from tests.support.environment import ROOT
from tests.support.synthetic_runs import (
    add_sketch,
    make_scored_record,
    make_sketched_records,
    make_text_record,
    write_run,
)

# KL, log-prob shift, size in MB, peak memory in MB, decode rate
MODELS = {
    "fp32": (0, 0, 540, 900, 40),
    "int8": (0.005, -0.05, 152, 400, 90),
    "int4": (0.15, -1.5, 99, 300, 140),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    return {
        name: write_run(
            directory / name,
            make_sketched_records(kl, shift),
            precision=name,
            size_bytes=size * 10**6,
            weights=name,
            bits=[] if name == "fp32" else [int(name[-1])],
            block_sizes=[] if name == "fp32" else [32],
        )["folder"]
        for name, (kl, shift, size, _, _) in MODELS.items()
    }


@pytest.fixture
def bench_paths(tmp_path):
    bench = json.loads((ROOT / "tests/data/format_v1/bench.json").read_bytes())
    measurement = bench["measurements"][0]
    for name, (_, _, _, memory, rate) in MODELS.items():
        bench["model"]["weights"] = name
        bench["measurements"] = [
            measurement
            | {
                "prompt_tokens": prompt_length,
                "peak_memory_bytes": memory * 10**6 * scale,
                "decode_tokens_per_second": rate / scale,
            }
            for prompt_length, scale in ((128, 1), (512, 1.25))
        ]
        (tmp_path / f"{name}.json").write_text(json.dumps(bench))
    return [tmp_path / f"{name}.json" for name in MODELS]


@pytest.mark.parametrize(
    ("options", "selected", "fragment"),
    [
        ({}, "int8", "int4 (99 MB) is worse overall and in every language"),
        ({"max_kl": 0.5, "max_drift": 0.5}, "int4", "4 bits in blocks of 32"),
        ({"max_kl": 0.001}, "fp32", "It is the baseline"),
        ({"max_kl": 0.005}, "int8", "not shown to be equivalent"),
        ({"max_size": "152MB"}, "int8", "fp32 (540 MB) is over the size limit of 152 MB"),
        ({"max_size": "120MB"}, None, "No run qualifies. The nearest is int8"),
        ({"max_peak_memory": "500MB", "min_decode_rate": 90}, "int8", "meets the requirements"),
        ({"max_peak_memory": "450MB"}, None, "int8 (152 MB) needs 500 MB of memory (limit 450 MB)"),
        ({"min_decode_rate": 100}, None, "decodes 90.0 tokens per second (minimum 100)"),
    ],
)
def test_smallest_qualifying_run_is_recommended(runs, bench_paths, options, selected, fragment):
    result = gpiqa_ort.compare([*runs.values(), *bench_paths], **options)
    assert result["recommendation"].keys() == {"run", "reason"}
    assert result["recommendation"]["run"] == runs.get(selected)
    assert fragment in result["recommendation"]["reason"]
    output = terminal.render_view(terminal.build_comparison_view(result))
    assert output.startswith(f"Ship {selected} " if selected else "No run qualifies")


@pytest.mark.parametrize("options", [{"max_peak_memory": "1GB"}, {"min_decode_rate": 1}])
def test_device_requirements_need_bench_files(runs, bench_paths, options):
    with pytest.raises(GpiqaError, match=r"need bench files .* `gpiqa bench"):
        gpiqa_ort.compare(list(runs.values()), **options)
    recommendation = gpiqa_ort.compare([*runs.values(), bench_paths[0]], **options)[
        "recommendation"
    ]
    assert "int8 (152 MB) has no bench file" in recommendation["reason"]
    assert recommendation["run"] != runs["int8"]


@pytest.mark.parametrize(
    "options",
    [{"max_size": "big"}, {"max_peak_memory": 0}, {"min_decode_rate": -1}, {"max_kl": -1}],
)
def test_invalid_limit_raises_and_names_its_option(runs, options):
    with pytest.raises(GpiqaError, match=f"^{next(iter(options)).replace('_', '-')} must be"):
        gpiqa_ort.compare(list(runs.values()), **options)


@pytest.mark.parametrize(
    ("order", "reference", "measure"),
    [
        (("fp32", "int4", "int8"), None, "kl"),
        (("int4", "int8", "fp32"), None, "bits_per_byte"),
        (("int4", "int8", "fp32"), "fp32", "kl"),
    ],
)
def test_ranking_does_not_depend_on_the_baseline(runs, order, reference, measure):
    ranking = gpiqa_ort.compare([runs[name] for name in order], reference=runs.get(reference))[
        "ranking"
    ]
    assert ranking["measure"] == measure
    assert [entry["run"] for entry in ranking["runs"]] == list(runs.values())
    assert ranking["runs"][0]["significantly_ahead_of"] == [runs["int8"], runs["int4"]]
    assert ranking["summary"].endswith("Every difference is significant.")


def test_ranking_names_the_pairs_that_do_not_differ(runs):
    summary = gpiqa_ort.compare([runs["fp32"], runs["int8"], runs["int8"]])["ranking"]["summary"]
    assert summary.endswith("except between int8 and int8-2.")


def test_languages_select_the_compared_items(runs, tmp_path):
    damaged = write_run(tmp_path, make_sketched_records(sin_sinh=(0.15, -1.4)))
    for languages, verdict in (("eng_latn,deu_latn", "equivalent"), (["sin_sinh"], "worse")):
        [comparison] = gpiqa_ort.compare([runs["fp32"], damaged], languages=languages)[
            "comparisons"
        ]
        assert comparison["verdict"] == verdict
        assert comparison["items"] == 50 * len(comparison["languages"]) < 250
    with pytest.raises(GpiqaError, match="fra_latn"):
        gpiqa_ort.compare([runs["fp32"], damaged], languages="fra_latn")


def test_languages_above_chance_allow_for_their_number(tmp_path):
    # 60 of 100 has a one-sided p of 0.028, which is significant only for a single language.
    def make_records(correct_counts):
        return [
            make_scored_record(index, 1 if index < count else -1, language)
            for language, count in correct_counts.items()
            for index in range(100)
        ]

    alone = write_run(tmp_path / "a", make_records({"deu_latn": 60}))
    assert alone["languages_above_chance"] == ["deu_latn"]
    results = write_run(tmp_path / "b", make_records({"eng_latn": 67, "deu_latn": 60, "x": 30}))
    assert results["languages_above_chance"] == ["eng_latn"]
    for view in (
        terminal.build_run_view(results),
        terminal.build_comparison_view(gpiqa_ort.compare([results, results])),
    ):
        assert "beats chance in only 1 of 3 languages: English." in terminal.render_view(view)


def test_text_is_reported_apart_and_can_disqualify_a_run(tmp_path):
    baseline, candidate = (
        write_run(
            tmp_path / str(kl),
            make_sketched_records() + [add_sketch(make_text_record(n), kl) for n in range(5)],
            size_bytes=size_bytes,
        )
        for kl, size_bytes in ((0, 2 * 10**8), (0.3, 10**8))
    )
    [text] = baseline["reported_apart"]
    assert (baseline["counts"]["items"], text["items"], text["accuracy"]) == (250, 5, None)
    assert text["bits_per_byte"] == pytest.approx(30 / 40 / math.log(2))
    assert "1.082 bits per byte" in terminal.render_view(terminal.build_run_view(baseline))
    task = gpiqa_ort.convert(baseline)["results"]["gpiqa_text_eng_latn"]
    assert task["bits_per_byte,none"] == text["bits_per_byte"]
    result = gpiqa_ort.compare([baseline, candidate])
    assert result["recommendation"]["run"] == baseline["folder"]
    assert "is worse on the text items" in result["recommendation"]["reason"]
    assert "unlabelled text: items 5\n" in terminal.render_view(
        terminal.build_comparison_view(result)
    )


@pytest.mark.parametrize("reference", [None, "fp32"])
def test_degraded_baseline_is_not_recommended(runs, reference):
    for order in (["int4", "int8"], ["int8", "int4"], ["int4", "int4", "int8", "fp32"]):
        result = gpiqa_ort.compare([runs[name] for name in order], reference=runs.get(reference))
        assert result["recommendation"]["run"] == runs["int8"]
