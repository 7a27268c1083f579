"""`convert` reports the limit and the item counts as lm-eval does."""

import pytest

import gpiqa_ort
from gpiqa_ort.benchmark.items import Coverage
from tests.support.environment import make_item
from tests.support.synthetic_runs import (
    make_scored_record,
    write_run,
)

ORIGINAL_COUNTS = {"benchmark": {"deu_latn": 2, "eng_latn": 100}, "custom": {"eng_latn": 7}}


@pytest.mark.parametrize(
    ("coverage_fields", "expected_limit", "expected_originals"),
    [
        ({}, None, [2, 3, 3]),
        ({"limited": True, "limit": 3, "original_counts": ORIGINAL_COUNTS}, 3, [2, 100, 7]),
        ({"limited": True}, 3, [2, None, None]),  # all that release 0.1.0 stored
    ],
)
def test_limit_and_original_counts(tmp_path, coverage_fields, expected_limit, expected_originals):
    records = [make_scored_record(index, 1, "deu_latn") for index in range(2)]
    records += [make_scored_record(index, 1) for index in range(3)]
    records += [make_scored_record(index, 1, collection="custom") for index in range(3, 6)]
    write_run(tmp_path, records, Coverage("nonparallel", **coverage_fields))
    converted = gpiqa_ort.convert(tmp_path)
    tasks = [f"global_piqa_nonparallel_cloze_{code}" for code in ("deu_latn", "eng_latn")]
    tasks.append("gpiqa_custom_cloze_eng_latn")
    assert converted["n-samples"] == {
        task: {"original": original, "effective": effective}
        for task, original, effective in zip(tasks, expected_originals, [2, 3, 3], strict=True)
    }
    assert converted["config"]["limit"] == expected_limit


def test_limited_evaluation_converts_with_its_original_count(llama, evaluate_model):
    items = [make_item(f"prompt {index}", "a", "b", label=index % 2) for index in range(5)]
    converted = gpiqa_ort.convert(evaluate_model(llama, items, limit=3)["folder"])
    assert list(converted["n-samples"].values()) == [{"original": 5, "effective": 3}]
    assert converted["config"]["limit"] == 3
