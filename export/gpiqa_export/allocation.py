"""Chooses each matrix's format, to minimize the estimated KL within a size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpiqa_export.quantizers.blocks import DEFAULT_BLOCK_SIZE, BlockFormat
from gpiqa_export.weights import Weight
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.iterables import group_by

# Blocks of 16 are omitted, because ONNX Runtime decodes them at about half the speed.
_FORMATS = [BlockFormat(bits, block_size) for bits in (4, 8) for block_size in (32, 64, 128)]
BASIS_FORMAT = BlockFormat(8)
_MIN_WHITENED_ROWS_PER_COLUMN = 10
_MAX_BUDGET_COUNT = 1 << 16  # the resolution of the knapsack table
_MAX_PROBE_COUNT = 6
_KL_TOLERANCE = 0.04  # the search for a KL ends this close below it
# The head runs only on scored tokens, which are 50% to 80% of Global PIQA's. The excess trades
# a few percent of speed on AVX2 for a lower KL.
_HEAD_TOKEN_FRACTION = 0.85
_PENALTY_STEP_COUNT = 12


@dataclass(frozen=True)
class FormatCost:
    size_bytes: int
    kl: float
    int8_work: float = 0.0  # multiply-adds per token with 8-bit weights


Costs = Mapping[BlockFormat, FormatCost]


@dataclass(frozen=True)
class MatrixLayout:
    """What determines the formats of a matrix [n, k] and its size in each."""

    n: int
    k: int
    is_lookup: bool
    is_head: bool

    def list_formats(self) -> list[BlockFormat]:
        return [
            block_format
            for block_format in _FORMATS
            if block_format.block_size == DEFAULT_BLOCK_SIZE
            or self.k % block_format.block_size == 0
        ]

    def is_whitened(self, block_format: BlockFormat) -> bool:
        """Return whether the matrix is stored in another basis, which costs one matmul per use."""
        is_tall = self.n >= _MIN_WHITENED_ROWS_PER_COLUMN * self.k
        return (self.is_lookup or self.is_head) and is_tall and block_format.bits == 4

    def compute_size_bytes(self, block_format: BlockFormat) -> int:
        basis_count = self.is_lookup + self.is_head if self.is_whitened(block_format) else 0
        basis_bytes = basis_count * BASIS_FORMAT.compute_size_bytes(self.k, self.k)
        return basis_bytes + block_format.compute_size_bytes(self.n, self.k, self.is_lookup)

    def compute_int8_work(self, block_format: BlockFormat) -> float:
        """Return the multiply-adds per token that have 8-bit weights, when a text is scored."""
        head_fraction = _HEAD_TOKEN_FRACTION * self.is_head
        if self.is_whitened(block_format):
            return (self.is_lookup + head_fraction) * self.k**2
        token_fraction = head_fraction if self.is_head or self.is_lookup else 1
        return token_fraction * self.n * self.k * (block_format.bits == 8)


class TiedCosts:
    """The costs of groups of matrices, where the matrices with equal `keys` share one format."""

    def __init__(self, costs: Sequence[Costs], keys: Sequence[str]) -> None:
        self._keys = keys
        self._indices_by_key = group_by(range(len(keys)), keys.__getitem__)
        self.group_costs: list[Costs] = [
            {
                item: _sum_costs([costs[index][item] for index in indices])
                for item in costs[indices[0]]
            }
            for indices in self._indices_by_key.values()
        ]

    def get_group_formats(self, matrix_formats: Sequence[BlockFormat]) -> list[BlockFormat]:
        return [matrix_formats[indices[0]] for indices in self._indices_by_key.values()]

    def get_matrix_formats(self, group_formats: Sequence[BlockFormat]) -> list[BlockFormat]:
        formats_by_key = dict(zip(self._indices_by_key, group_formats, strict=True))
        return [formats_by_key[key] for key in self._keys]


def _sum_costs(costs: Sequence[FormatCost]) -> FormatCost:
    return FormatCost(
        sum(cost.size_bytes for cost in costs),
        sum(cost.kl for cost in costs),
        sum(cost.int8_work for cost in costs),
    )


def get_layout(weight: Weight) -> MatrixLayout:
    return MatrixLayout(*weight.shape, weight.gather is not None, weight.is_head)


class Frontier:
    """The best formats at every total size, from the multiple-choice knapsack recurrence."""

    def __init__(self, costs: Sequence[Costs]) -> None:
        sizes = [[cost.size_bytes for cost in options.values()] for options in costs]
        self.min_size_bytes = sum(map(min, sizes))
        size_range = sum(map(max, sizes)) - self.min_size_bytes
        self._unit_bytes = math.ceil(size_range / _MAX_BUDGET_COUNT) or 1
        self._formats = [list(options) for options in costs]
        self._unit_counts = [
            [math.ceil((size - min(options)) / self._unit_bytes) for size in options]
            for options in sizes
        ]
        budget_count = sum(map(max, self._unit_counts)) + 1
        self.max_size_bytes = self.min_size_bytes + (budget_count - 1) * self._unit_bytes
        self._kls = np.zeros(budget_count)  # by budget, in units above the minimum size
        self._choices = []
        for options, unit_counts in zip(costs, self._unit_counts, strict=True):
            totals = np.full((len(options), budget_count), np.inf)
            for total, cost, unit_count in zip(totals, options.values(), unit_counts, strict=True):
                total[unit_count:] = self._kls[: budget_count - unit_count] + cost.kl
            self._choices.append(totals.argmin(0).astype(np.uint8))
            self._kls = totals.min(0)

    def select_formats(self, size_bytes: int) -> list[BlockFormat]:
        budget, formats = self._get_budget(size_bytes), []
        for index in reversed(range(len(self._choices))):
            choice = self._choices[index][budget]
            formats.append(self._formats[index][choice])
            budget -= self._unit_counts[index][choice]
        return formats[::-1]

    def estimate_kl(self, size_bytes: int) -> float:
        return float(self._kls[self._get_budget(size_bytes)])

    def find_size_bytes(self, estimated_kl: float) -> int:
        """Return the smallest size with at most `estimated_kl`, or else with the lowest KL."""
        budget = int((self._kls <= max(estimated_kl, self._kls[-1])).argmax())
        return self.min_size_bytes + budget * self._unit_bytes

    def _get_budget(self, size_bytes: int) -> int:
        assert size_bytes >= self.min_size_bytes
        return (min(size_bytes, self.max_size_bytes) - self.min_size_bytes) // self._unit_bytes


def improve_formats(costs: Sequence[Costs], baseline: Sequence[BlockFormat]) -> list[BlockFormat]:
    """Return the formats of lowest KL that are neither larger nor slower than `baseline`.

    They have its block sizes. On AVX2, a matmul takes about 1.6 times as long with 8-bit weights
    as with 4-bit ones, so that work is limited too, by bisecting on its Lagrange multiplier.
    """

    def compute_total(formats: Sequence[BlockFormat]) -> FormatCost:
        return _sum_costs([options[item] for options, item in zip(costs, formats, strict=True)])

    def select_formats(penalty: float) -> list[BlockFormat]:
        penalized_costs = [
            {
                item: replace(cost, kl=cost.kl + penalty * cost.int8_work)
                for item, cost in options.items()
                if item.block_size == baseline_format.block_size
            }
            for options, baseline_format in zip(costs, baseline, strict=True)
        ]
        return Frontier(penalized_costs).select_formats(limit.size_bytes)

    limit, candidates = compute_total(baseline), [list(baseline)]
    penalty, lower, upper = 0.0, 0.0, 2 * limit.kl / (limit.int8_work or 1.0)
    for _ in range(_PENALTY_STEP_COUNT):
        formats = select_formats(penalty)
        if compute_total(formats).int8_work <= limit.int8_work:
            candidates.append(formats)
            upper = penalty
        else:
            lower = penalty
        if lower == upper:
            break
        penalty = (lower + upper) / 2
    return min(candidates, key=lambda formats: compute_total(formats).kl)


def search_size_bytes(
    frontier: Frontier, target_kl: float, measure_kl: Callable[[int], float]
) -> int:
    """Return about the smallest size at which `measure_kl` is at most `target_kl`.

    The measured KL is nearly linear in the estimate, so this is the secant method on the latter.
    """
    smallest, largest = frontier.min_size_bytes, frontier.find_size_bytes(0.0)
    aimed_kl = target_kl * (1 - _KL_TOLERANCE / 2)
    measured: dict[int, float] = {}
    points = [(0.0, 0.0)]  # (estimated, measured)
    size_bytes = frontier.find_size_bytes(aimed_kl)
    while size_bytes not in measured:
        measured[size_bytes] = kl = measure_kl(size_bytes)
        passing_sizes = [size for size in measured if measured[size] <= target_kl]
        is_last_probe = len(measured) >= _MAX_PROBE_COUNT
        if passing_sizes and (is_last_probe or 0 <= 1 - kl / target_kl <= _KL_TOLERANCE):
            break
        points.append((frontier.estimate_kl(size_bytes), kl))
        (previous_estimate, previous_kl), (estimate, _) = points[-2:]
        slope = (kl - previous_kl) / ((estimate - previous_estimate) or math.inf)
        step = (aimed_kl - kl) / slope if slope > 0 else estimate * (aimed_kl / (kl or 1e-30) - 1)
        size_bytes = frontier.find_size_bytes(estimate + step)
        upper = min(passing_sizes, default=largest)
        lower = max((size for size in measured if size < upper), default=smallest - 1)
        if not passing_sizes and (is_last_probe or size_bytes <= lower or upper in measured):
            size_bytes = largest
        elif passing_sizes and not lower < size_bytes < upper:
            size_bytes = (lower + upper + 1) // 2
    if not passing_sizes:
        raise GpiqaError(
            f"no quantized export reaches a KL of {target_kl:g}; the lowest on held-out text is "
            f"{min(measured.values()):.2g}. Raise the target, or export at fp16"
        )
    return min(passing_sizes)
