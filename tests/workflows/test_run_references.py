"""The commands that read runs accept the result of `evaluate` in place of a path."""

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError


def test_convert_merge_and_report_accept_returned_results(llama, evaluate_model, tmp_path):
    shards = [evaluate_model(llama, shard=f"{number}/2") for number in (1, 2)]
    merged = gpiqa_ort.merge(shards, tmp_path / "merged")
    assert merged["counts"]["items"] == 20
    assert gpiqa_ort.convert(merged) == gpiqa_ort.convert(tmp_path / "merged")
    page_path = tmp_path / "report.html"
    expected = gpiqa_ort.write_report(tmp_path / "merged", page_path)
    assert gpiqa_ort.write_report(merged, page_path) == expected
    assert gpiqa_ort.write_report([merged], page_path) == expected


def test_result_without_a_directory_raises():
    with pytest.raises(GpiqaError, match="a path or the result of evaluate"):
        gpiqa_ort.convert({"accuracy": 50})
