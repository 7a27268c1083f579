"""The `compare` command: thresholds, setup differences, exit status and corrupt input."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.report import terminal
from tests.support import graphs
from tests.support.environment import run_gpiqa
from tests.support.synthetic_runs import (
    make_scored_record,
    make_scored_records,
    write_run,
)


@pytest.fixture
def drifted_runs(tmp_path):
    """Two runs whose margins differ by 25%."""
    return [
        write_run(tmp_path / str(margin), make_scored_records([margin] * 5))["folder"]
        for margin in (1, 0.75)
    ]


@pytest.mark.parametrize(
    ("value", "fraction", "verdict"),
    [
        ("20%", 0.2, "worse"),
        ("0.2", 0.2, "worse"),
        (0.2, 0.2, "worse"),
        ("30%", 0.3, "equivalent"),
        ("150%", 1.5, "equivalent"),
    ],
)
def test_max_margin_drift_is_a_percentage_or_a_fraction(drifted_runs, value, fraction, verdict):
    result = gpiqa_ort.compare(drifted_runs, margin=100, max_margin_drift=value)
    assert result["thresholds"]["max_margin_drift"] == fraction
    assert result["comparisons"][0]["verdict"] == verdict
    assert f"(limit {fraction:.0%})" in result["comparisons"][0]["reason"]


@pytest.mark.parametrize("value", [20, "20", 1.5, -0.1, "-5%", "nan", "inf%", "%", "", "high"])
def test_invalid_max_margin_drift_raises(drifted_runs, value):
    with pytest.raises(GpiqaError, match=r"max-margin-drift must be .* 20% .* 0\.2"):
        gpiqa_ort.compare(drifted_runs, max_margin_drift=value)


@pytest.mark.parametrize(
    ("versions", "candidate_token_counts", "expected"),
    [
        (("0.1.0", "0.2.0"), (2, 2), False),
        (("0.2.0", "0.1.0"), (2, 2), False),
        (("0.1.0", "0.2.0"), (2, 3), True),
        (("0.1.0", "0.1.0"), (2, 2), True),
        (("0.2.0", "0.3.0"), (2, 2), True),
    ],
)
def test_tokenizer_digests_are_compared_only_within_one_scheme(
    tmp_path, versions, candidate_token_counts, expected
):
    runs = [
        write_run(
            tmp_path / name,
            [replace(make_scored_record(0, 1), scored_tokens=token_counts)],
            signed={"gpiqa": version, "tokenizer": name},
        )["folder"]
        for name, version, token_counts in zip(
            "ab", versions, [(2, 2), candidate_token_counts], strict=True
        )
    ]
    assert ("tokenizer" in gpiqa_ort.compare(runs)["comparisons"][0]["differences"]) == expected


def test_compare_accepts_returned_results(tmp_path):
    runs = [write_run(tmp_path / name, [make_scored_record(0, 1)]) for name in "ab"]
    assert gpiqa_ort.compare(runs) == gpiqa_ort.compare([tmp_path / "a", tmp_path / "b"])
    for single_run in (runs[0], tmp_path / "a"):
        with pytest.raises(GpiqaError, match="at least two runs"):
            gpiqa_ort.compare(single_run)


def test_fail_if_worse_exits_with_3_for_unrelated_weights(model_factory, llama, evaluate_model):
    baseline = evaluate_model(llama, "sample")["folder"]
    equivalent = evaluate_model(llama, "sample", engine="plain")["folder"]
    unrelated = evaluate_model(model_factory.get_export("llama", seed=1), "sample")["folder"]
    assert (
        "verdict: equivalent"
        in run_gpiqa("compare", baseline, equivalent, "--fail-if-worse").stdout
    )
    process = run_gpiqa("compare", baseline, equivalent, unrelated, "--fail-if-worse", status=3)
    assert "verdict: worse" in process.stdout


def test_higher_precision_passes_unless_its_weights_are_unrelated(model_factory, evaluate_model):
    int4, int8, fp32, unrelated = (
        evaluate_model(model_factory.get_export("llama", precision, **overrides), "sample")
        for precision, overrides in (
            ("int4", {}),
            ("int8", {}),
            ("fp32", {}),
            ("fp32", {"seed": 1}),
        )
    )
    for reference in (None, fp32):
        result = gpiqa_ort.compare([int4, int8, fp32, unrelated], reference=reference)
        verdicts = [comparison["verdict"] for comparison in result["comparisons"]]
        assert verdicts == ["better", "better", "worse"]
    result = gpiqa_ort.compare([fp32, int8, int4])
    assert [row["verdict"] for row in result["comparisons"]] == ["equivalent", "worse"]
    assert result["recommendation"]["run"] == int8["folder"]
    assert "8 bits in blocks of 32" in result["recommendation"]["reason"]


def test_model_summary_has_the_checkpoint_of_the_export_record(llama, tmp_path):
    directory = shutil.copytree(llama, tmp_path / "copy")
    (directory / "gpiqa_export.json").write_text('{"checkpoint": "digest"}')
    assert open_graph(directory / "model.onnx").build_summary().checkpoint == "digest"


def test_accuracy_level_is_reported_as_a_difference(model_factory, evaluate_model, tmp_path):
    level_4_directory = model_factory.get_export("llama", "int4")
    level_0_directory = shutil.copytree(level_4_directory, tmp_path / "level0")
    with graphs.edit_model(level_0_directory) as model:
        for node in model.graph.node:
            for attribute in node.attribute:
                if attribute.name == "accuracy_level":
                    attribute.i = 0
    runs = [evaluate_model(level_0_directory), evaluate_model(level_4_directory)]
    assert "at accuracy level 0" in terminal.render_view(terminal.build_run_view(runs[0]))
    result = gpiqa_ort.compare(runs)
    output = terminal.render_view(terminal.build_comparison_view(result))
    assert "accuracy_levels ([0] to [4])" in output
    assert result["comparisons"][0]["drift"]["nats_per_choice"] > 1e-3


def corrupt_json(value, draw):
    """Return `value` with one nested key removed or one nested value replaced."""
    if not isinstance(value, dict) or not value or not draw(st.integers(0, 7)):
        replacements = [None, True, -1, 7, 1e308, "", "x", [], [None], {}, {"a": 1}, "prompted"]
        return draw(st.sampled_from(replacements))
    key = draw(st.sampled_from(sorted(value)))
    corrupted = {other_key: value[other_key] for other_key in value if other_key != key}
    if draw(st.integers(0, 5)):
        corrupted[key] = corrupt_json(value[key], draw)
    return corrupted


@pytest.mark.parametrize("file_name", ["run.json", "items.jsonl", "results.json"])
def test_corrupt_run_is_compared_or_raises_a_one_line_error(tmp_path, file_name):
    records = make_scored_records([1, -1, 2])
    corrupt_run, valid_run = (write_run(tmp_path / name, records)["folder"] for name in "ab")
    path = tmp_path / "a" / file_name
    content = path.read_bytes()
    documents = list(
        map(json.loads, content.splitlines() if path.suffix == ".jsonl" else [content])
    )
    outcomes = set()

    @settings(max_examples=300)
    @given(st.data())
    def compare_corrupt_run(data):
        corrupted = [corrupt_json(documents[0], data.draw), *documents[1:]]
        path.write_text("\n".join(map(json.dumps, corrupted)), "utf-8")
        try:
            result = gpiqa_ort.compare([corrupt_run, valid_run])
        except GpiqaError as error:
            assert corrupt_run in str(error) and "\n" not in str(error)
            outcomes.add("error")
            return
        assert "verdict: " in terminal.render_view(terminal.build_comparison_view(result))
        assert result["comparisons"][0]["items"] == 3
        converted = gpiqa_ort.convert(corrupt_run)  # has a group if `complete` became true
        assert len(converted["results"].keys() - converted["groups"].keys()) == 1
        outcomes.add("comparison")

    compare_corrupt_run()
    assert outcomes == {"error", "comparison"}
