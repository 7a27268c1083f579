"""The choice of formats for a size or a KL."""

import itertools
from unittest import mock

import numpy as np
import pytest
from gpiqa_export.allocation import (
    FormatCost,
    Frontier,
    MatrixLayout,
    TiedCosts,
    improve_formats,
    search_size_bytes,
)
from gpiqa_export.quantizers.blocks import BlockFormat
from hypothesis import given, settings
from hypothesis import strategies as st

from gpiqa_ort import GpiqaError

FORMATS = (BlockFormat(4, 64), BlockFormat(4), BlockFormat(8))


def make_costs(seed, matrix_count, max_row_count):
    rng = np.random.default_rng(seed)
    shapes = [(int(rng.integers(1, max_row_count)), 64) for _ in range(matrix_count)]
    return [
        {
            block_format: FormatCost(block_format.compute_size_bytes(*shape), sensitivity * factor)
            for block_format, factor in zip(FORMATS, (1.2, 1, 0.005), strict=True)
        }
        for shape, sensitivity in zip(shapes, rng.lognormal(-7, 1, matrix_count), strict=True)
    ]


def sum_costs(costs, formats):
    selected = [options[item] for options, item in zip(costs, formats, strict=True)]
    return sum(cost.size_bytes for cost in selected), sum(cost.kl for cost in selected)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.floats(0, 1.1))
def test_frontier_equals_exhaustive_search(seed, fraction):
    costs = make_costs(seed, 5, 30)
    frontier = Frontier(costs)
    budget = int(frontier.min_size_bytes * (1 + fraction))
    totals = [sum_costs(costs, formats) for formats in itertools.product(FORMATS, repeat=5)]
    size_bytes, kl = sum_costs(costs, frontier.select_formats(budget))
    assert size_bytes <= budget
    assert kl == pytest.approx(min(kl for size, kl in totals if size <= budget))
    assert kl == pytest.approx(frontier.estimate_kl(budget))


def test_tied_matrices_get_the_best_common_format():
    costs, keys = make_costs(3, 5, 30), ["b", "a", "b", "c", "a"]
    tied_costs = TiedCosts(costs, keys)
    frontier = Frontier(tied_costs.group_costs)
    budget = int(1.4 * frontier.min_size_bytes)
    candidates = [[b, a, b, c, a] for a, b, c in itertools.product(FORMATS, repeat=3)]
    assert tied_costs.get_matrix_formats(frontier.select_formats(budget)) == min(
        (formats for formats in candidates if sum_costs(costs, formats)[0] <= budget),
        key=lambda formats: sum_costs(costs, formats)[1],
    )


@mock.patch("gpiqa_export.allocation._MAX_BUDGET_COUNT", 2048)
@settings(max_examples=10)
@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([0.01, 1000]))
def test_improved_formats_are_no_larger_slower_or_worse(seed, is_tied, head_sensitivity):
    layouts = [MatrixLayout(4096, 64, True, False)] * (not is_tied)
    layouts += [MatrixLayout(128, 64, False, False)] * 60 + [MatrixLayout(4096, 64, is_tied, True)]
    sensitivities = [
        *np.random.default_rng(seed).lognormal(-4, 1, len(layouts) - 1),
        head_sensitivity,
    ]
    costs = [
        {
            item: FormatCost(
                layout.compute_size_bytes(item),
                sensitivity * factor,
                layout.compute_int8_work(item),
            )
            for item, factor in zip(FORMATS, (1.2, 1, 0.005), strict=True)
        }
        for layout, sensitivity in zip(layouts, sensitivities, strict=True)
    ]
    baseline = [BlockFormat(8 if layout.is_lookup or layout.is_head else 4) for layout in layouts]
    formats = improve_formats(costs, baseline)
    (size_bytes, kl), (max_size_bytes, max_kl) = (sum_costs(costs, f) for f in (formats, baseline))
    work, max_work = (
        sum(map(MatrixLayout.compute_int8_work, layouts, choice)) for choice in (formats, baseline)
    )
    assert size_bytes <= max_size_bytes and work <= max_work
    assert {item.block_size for item in formats} == {32}
    if head_sensitivity < 1:
        assert formats[-1].bits == 4 and kl < 0.6 * max_kl
    else:
        assert formats == baseline


def test_coarse_table_never_exceeds_the_budget():
    costs = make_costs(0, 40, 50_000)
    frontier = Frontier(costs)
    for budget in np.linspace(frontier.min_size_bytes, frontier.max_size_bytes, 9).astype(int):
        assert 0.95 * budget < sum_costs(costs, frontier.select_formats(budget))[0] <= budget


@settings(max_examples=25)
@given(st.floats(0.3, 3), st.floats(0, 0.005), st.floats(0.008, 0.2))
def test_search_meets_the_kl_when_the_estimate_is_biased(slope, offset, target_kl):
    frontier, probed_sizes = Frontier(make_costs(1, 60, 10)), []

    def compute_kl(size_bytes):
        return slope * frontier.estimate_kl(size_bytes) + offset

    def measure_kl(size_bytes):
        probed_sizes.append(size_bytes)
        return compute_kl(size_bytes)

    size_bytes = search_size_bytes(frontier, target_kl, measure_kl)
    assert compute_kl(size_bytes) <= target_kl
    assert size_bytes == frontier.min_size_bytes or compute_kl(size_bytes) > 0.9 * target_kl
    assert len(probed_sizes) <= 7


def test_unreachable_kl_reports_the_lowest():
    frontier = Frontier(make_costs(1, 10, 10))
    lowest_kl = 0.01 + frontier.estimate_kl(frontier.max_size_bytes)
    with pytest.raises(GpiqaError, match=f"lowest on held-out text is {lowest_kl:.2g}"):
        search_size_bytes(frontier, 0.005, lambda size: 0.01 + frontier.estimate_kl(size))
