"""Sharded runs, and `gpiqa merge`."""

import json

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from tests.support.environment import read_records, run_gpiqa


@pytest.mark.parametrize("options", [{}, {"format": "prompted", "max_new_tokens": 40, "limit": 10}])
def test_shards_are_balanced_and_merge_to_unsharded_records(
    model_factory, synthetic_data, evaluate_model, tmp_path, options
):
    model = model_factory.get_export("llama", "int4")
    baseline = evaluate_model(model, synthetic_data, **options)
    shards = [
        evaluate_model(model, synthetic_data, shard=f"{shard_number}/3", **options)["folder"]
        for shard_number in (3, 1, 2)
    ]
    word_counts = [
        sum(len(record["prompt"].split()) for record in read_records(shard)) for shard in shards
    ]
    assert max(word_counts) < 1.1 * min(word_counts)
    merged = json.loads(run_gpiqa("merge", *shards, "--out", tmp_path / "merged", "--json").stdout)
    assert read_records(merged) == read_records(baseline)
    assert all(
        merged[key] == baseline[key] for key in ("accuracy", "interval", "signature", "languages")
    )
    assert (
        gpiqa_ort.compare([baseline["folder"], merged["folder"]])["comparisons"][0]["verdict"]
        == "equivalent"
    )


def test_merge_rejects_missing_duplicate_and_mismatched_shards(llama, evaluate_model, tmp_path):
    first_shard, second_shard = (
        evaluate_model(llama, shard=f"{shard_number}/2")["folder"] for shard_number in (1, 2)
    )
    for run_directories, message in (
        ([first_shard], "shard 2/2 is missing"),
        ([first_shard, second_shard, first_shard], "overlap"),
        ([first_shard, evaluate_model(llama, shard="2/3")["folder"]], "use one N"),
        (
            [first_shard, evaluate_model(llama, shard="2/2", metric="acc")["folder"]],
            "differing in metric",
        ),
        ([first_shard, evaluate_model(llama)["folder"]], "is not a shard"),
    ):
        with pytest.raises(GpiqaError, match=message):
            gpiqa_ort.merge(run_directories, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
    with pytest.raises(GpiqaError, match="only shard 1/2"):
        gpiqa_ort.compare([first_shard, first_shard])
