import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort.engine.block_manager import BLOCK_SIZE, count_blocks
from gpiqa_ort.engine.interface import InsufficientMemoryError, Prompt
from gpiqa_ort.engine.packed.runner import ResourceLimits, plan_generation

BYTES_PER_SLOT, WORKER_BYTES, MAX_NEW_TOKENS = 10, 300, 100


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=30),
    st.integers(0, 40_000),
    st.sampled_from([0, 50, 5000]),
)
def test_plan_fits_the_budget_and_the_longest_sequence(lengths, budget_bytes, bytes_per_state):
    prompts = [Prompt(np.zeros(length, np.int32), MAX_NEW_TOKENS, (0, 0)) for length in lengths]
    prefix_length = min(lengths) - 1 if len(lengths) > 1 else 0
    suffix_length = max(lengths) + MAX_NEW_TOKENS - prefix_length
    min_block_count = count_blocks(prefix_length) + count_blocks(suffix_length)

    def count_bytes(block_count, sequence_count, worker_count):
        state_bytes = (sequence_count + bool(prefix_length)) * bytes_per_state
        return block_count * BLOCK_SIZE * BYTES_PER_SLOT + state_bytes + worker_count * WORKER_BYTES

    limits = ResourceLimits(2, budget_bytes, WORKER_BYTES, 1, 1)
    try:
        plan = plan_generation(prompts, BYTES_PER_SLOT, limits, bytes_per_state)
    except InsufficientMemoryError:
        assert count_bytes(min_block_count, 1, 1) > budget_bytes
    else:
        assert plan.block_count >= min_block_count and plan.max_sequence_count >= 1
        assert (
            count_bytes(plan.block_count, plan.max_sequence_count, plan.worker_count)
            <= budget_bytes
        )
