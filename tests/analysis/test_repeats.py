"""Repeated items: their count, their pairing, and their clusters."""

import pytest
from msgspec.structs import replace

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.items import Coverage
from tests.support.synthetic_runs import (
    make_repeated_records,
    make_scored_record,
    make_scored_records,
    write_run,
)


def repeat_records(records, repeat_count):
    return [
        replace(record, index=index, id=f"row{index}")
        for index, record in enumerate(records * repeat_count)
    ]


def test_repeats_are_counted_per_language(tmp_path):
    results = write_run(
        tmp_path, [*make_repeated_records([1, 1, 1]), make_scored_record(0, 1, "deu_latn")]
    )
    assert (results["counts"]["items"], results["counts"]["repeats"]) == (4, 2)
    repeat_counts = {code: row["counts"]["repeats"] for code, row in results["languages"].items()}
    assert repeat_counts == {"deu_latn": 0, "eng_latn": 2}


def test_repeats_pair_in_order_of_occurrence(tmp_path):
    repeats, other = make_repeated_records([1, -2, 3]), make_scored_record(9, 1)
    baseline, reordered, shorter = (
        write_run(tmp_path / str(index), records)["folder"]
        for index, records in enumerate([[*repeats, other], [other, *repeats], [other, repeats[0]]])
    )
    [comparison] = gpiqa_ort.compare([baseline, reordered])["comparisons"]
    assert (comparison["changed"], comparison["drift"]["nats_per_choice"]) == (0, 0)
    with pytest.raises(GpiqaError, match="different items: 2 of"):
        gpiqa_ort.compare([baseline, shorter])


@pytest.mark.parametrize("split", ["nonparallel", "parallel"])
@pytest.mark.parametrize("margins", [[1, 1, -1] * 5, [1] * 15])
def test_repeating_every_item_changes_no_interval(tmp_path, split, margins):
    def compute_statistics(repeat_count):
        runs = [
            write_run(
                tmp_path / f"{name}{repeat_count}",
                repeat_records(make_scored_records(values), repeat_count),
                Coverage(split),
            )
            for name, values in (("baseline", margins), ("candidate", [-1] * 4 + margins[4:]))
        ]
        [comparison] = gpiqa_ort.compare([run["folder"] for run in runs])["comparisons"]
        return [*runs[0]["interval"], *comparison["interval"], comparison["mcnemar_p"]]

    assert compute_statistics(4) == pytest.approx(compute_statistics(1))


def test_one_dominant_repeat_reduces_the_effective_size(tmp_path):
    records = [*make_repeated_records([1] * 8), make_scored_record(8, 1), make_scored_record(9, 1)]
    effective_size = 10**2 / (8**2 + 1 + 1)
    expected = 100 * effective_size / (effective_size + 1.959964**2)  # Wilson's bound at 100%
    assert write_run(tmp_path, records)["interval"] == pytest.approx([expected, 100])


def test_distinct_items_that_share_an_id_are_independent(tmp_path):
    records = make_scored_records([1] * 20)
    expected = write_run(tmp_path / "a", records)["interval"]
    assert (
        write_run(tmp_path / "b", [replace(record, id="x") for record in records])["interval"]
        == expected
    )


def test_custom_items_beside_the_parallel_split_are_not_clustered_by_row(tmp_path):
    records = [
        replace(make_scored_record(index, 1, language, collection="custom"), id=f"{prefix}{index}")
        for prefix, language in (("a", "eng_latn"), ("b", "deu_latn"))
        for index in range(10)
    ]
    expected = write_run(tmp_path / "a", records, Coverage())["interval"]
    assert write_run(tmp_path / "b", records, Coverage("parallel"))["interval"] == expected
