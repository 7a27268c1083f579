"""`evaluate`: its collections and its run directory."""

import json

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from tests.support.environment import (
    FOUR_CHOICES,
    TWO_CHOICES,
    make_item,
    read_records,
)


def test_each_collection_is_reported_separately(llama, evaluate_model, tmp_path):
    (path := tmp_path / "nonparallel_eng_latn.jsonl").write_text(
        json.dumps(make_item("p", "x", "y")), "utf-8"
    )
    result = evaluate_model(
        llama, ["sample", [make_item("q", "x", "y", language="eng_latn")], path]
    )
    item_counts = [
        (collection["label"], collection["counts"]["items"])
        for collection in (result, *result["reported_apart"])
    ]
    assert item_counts == [("subset", 1), ("custom", 1), ("sample", 56)]
    assert result["reported_apart"][0]["majority_baseline"] == 100


def test_default_directory_does_not_replace_a_finished_run(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (gpiqa_ort.evaluate(llama, FOUR_CHOICES)["folder"] for _ in range(2))
    assert second == f"{first}-2" and read_records(first) == read_records(second)


def test_directory_with_user_files_is_not_modified(llama, tmp_path):
    (tmp_path / "results.json").write_bytes(b"mine")
    with pytest.raises(GpiqaError, match="is not a run directory"):
        gpiqa_ort.evaluate(llama, TWO_CHOICES, tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"mine"]
