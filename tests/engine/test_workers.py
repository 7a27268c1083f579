from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.engine.workers import partition_by_cost


@given(st.lists(st.integers(0, 50), min_size=1, max_size=30), st.integers(1, 6))
def test_partitions_cover_all_indices_and_differ_by_at_most_one_cost(costs, partition_count):
    partitions = partition_by_cost(costs, partition_count)
    assert len(partitions) == partition_count
    assert sorted(index for indices in partitions for index in indices) == list(range(len(costs)))
    total_costs = [sum(costs[index] for index in indices) for indices in partitions]
    assert max(total_costs) - min(total_costs) <= max(costs)
