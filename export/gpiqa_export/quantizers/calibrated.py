"""Writes calibrated exports of one model, at any size, from one calibration."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor

from gpiqa_export.allocation import (
    BASIS_FORMAT,
    Costs,
    FormatCost,
    Frontier,
    TiedCosts,
    get_layout,
    improve_formats,
    search_size_bytes,
)
from gpiqa_export.calibration import Calibration
from gpiqa_export.progress import track_stage
from gpiqa_export.quantizers.blocks import BlockFormat, QuantizedMatrix, replace_weights
from gpiqa_export.quantizers.equalization import CalibratedMatrix, equalize_model, whiten_matrix
from gpiqa_export.quantizers.float16 import convert_to_float16, has_float16_activations
from gpiqa_export.quantizers.ldlq import estimate_losses, quantize_ldlq
from gpiqa_export.size_limit import require_reachable_size
from gpiqa_export.weights import BitWidths, Weight
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.graph.storage import EXTERNAL_DATA_THRESHOLD_BYTES

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MAX_THREAD_COUNT = 4  # more would only wait for the interpreter lock
_SIZE_MARGIN_BYTES = 256  # the size of the graph varies a little with the formats


@dataclass(frozen=True)
class Effort:
    token_count: int
    candidate_count: int  # scales that are tried for each 4-bit block


EFFORTS = {"normal": Effort(12_800, 10), "high": Effort(38_400, 32)}


class CalibratedQuantizer:
    def __init__(self, model: ir.Model, calibration: Calibration, effort: Effort) -> None:
        self._model = model.clone()
        self._calibration = calibration
        self._effort = effort
        self._matrices = equalize_model(self._model, calibration)
        self._quantized: dict[tuple[int, BlockFormat], QuantizedMatrix] = {}
        self._last_saved: tuple[Path, list[BlockFormat]] | None = None

    def write_export(self, directory: Path, record: Json, bit_widths: BitWidths) -> Json:
        """Write the graph that `record` asks for, and return the fields that it gains."""
        kls: dict[tuple[BlockFormat, ...], float] = {}
        save_graph = functools.partial(self._save_graph, directory, has_float16_activations(record))

        def measure_kl(formats: list[BlockFormat]) -> float:
            save_graph(formats)
            if tuple(formats) not in kls:
                kls[tuple(formats)] = self._calibration.measure_kl(directory)
            return kls[tuple(formats)]

        if (target_size_bytes := record.get("target_size_bytes")) is not None:
            formats = self._fit_size(save_graph, target_size_bytes)
        elif (target_kl := record.get("target_kl")) is not None:
            size_bytes = search_size_bytes(
                self._frontier, target_kl, lambda size: measure_kl(self._select_formats(size))
            )
            formats = self._select_formats(size_bytes)
        else:
            formats = self._improve_formats(bit_widths)
        return {"held_out_kl": measure_kl(formats), "allocation": self._summarize(formats)}

    @functools.cached_property
    def _costs(self) -> Sequence[Costs]:
        costs = _map_in_threads(_estimate_costs, self._matrices, "estimating sensitivities")
        # A matrix that no gradient reaches is assumed to be as sensitive as the median one.
        has_gradients = [matrix.has_gradient() for matrix in self._matrices]
        kls = [options[BlockFormat(4)].kl for options in costs]
        median_kl = statistics.median(list(itertools.compress(kls, has_gradients)) or [1.0])
        for options, kl, has_gradient in zip(costs, kls, has_gradients, strict=True):
            if kl and not has_gradient:
                for block_format, cost in options.items():
                    options[block_format] = replace(cost, kl=cost.kl * median_kl / kl)
        return costs

    def _tie_costs(self, only_equal_shapes: bool) -> TiedCosts:
        """Tie the matrices that read one input, which the packed engine can then fuse."""
        keys = [
            str(matrix.index)
            if matrix.weight.is_embedding_or_head
            else f"{matrix.input_key} {matrix.weight.shape if only_equal_shapes else ''}"
            for matrix in self._matrices
        ]
        return TiedCosts(self._costs, keys)

    def _improve_formats(self, bit_widths: BitWidths) -> list[BlockFormat]:
        """Return the best formats within the size and the time that `bit_widths` would take."""
        tied_costs = self._tie_costs(only_equal_shapes=False)
        baseline = tied_costs.get_group_formats(
            [BlockFormat(bit_widths.get_bits(matrix.weight)) for matrix in self._matrices]
        )
        return tied_costs.get_matrix_formats(improve_formats(tied_costs.group_costs, baseline))

    @functools.cached_property
    def _target_costs(self) -> TiedCosts:
        # Tying a query projection to the smaller key and value ones would add up to 9% to the KL.
        return self._tie_costs(only_equal_shapes=True)

    @functools.cached_property
    def _frontier(self) -> Frontier:
        return Frontier(self._target_costs.group_costs)

    def _select_formats(self, size_bytes: int) -> list[BlockFormat]:
        return self._target_costs.get_matrix_formats(self._frontier.select_formats(size_bytes))

    def _fit_size(
        self, save_graph: Callable[[list[BlockFormat]], int], target_size_bytes: int
    ) -> list[BlockFormat]:
        """Return the best formats whose files fit. The graph's own size is found by saving it."""
        overhead_bytes = 0
        while True:
            require_reachable_size(
                target_size_bytes, self._frontier.min_size_bytes + overhead_bytes
            )
            formats = self._select_formats(target_size_bytes - overhead_bytes)
            size_bytes = save_graph(formats)
            if size_bytes <= target_size_bytes:
                return formats
            matrix_bytes = sum(
                get_layout(matrix.weight).compute_size_bytes(item)
                for matrix, item in zip(self._matrices, formats, strict=True)
            )
            overhead_bytes = size_bytes - matrix_bytes + _SIZE_MARGIN_BYTES

    def _save_graph(self, directory: Path, is_float16: bool, formats: list[BlockFormat]) -> int:
        """Return the size of the graph and its data, in bytes."""
        keys = list(enumerate(formats))
        if missing_keys := [key for key in keys if key not in self._quantized]:
            results = _map_in_threads(
                lambda key: _quantize_matrix(self._matrices[key[0]], key[1], self._effort),
                missing_keys,
                "quantizing",
            )
            self._quantized.update(zip(missing_keys, results, strict=True))
        if self._last_saved != (directory, formats):
            model = self._model.clone()
            nodes: dict[ir.Node | None, ir.Node] = dict(
                zip(self._model.graph, model.graph, strict=True)
            )
            weights = (matrix.weight for matrix in self._matrices)
            clones = (Weight(nodes.get(item.matmul), nodes.get(item.gather)) for item in weights)
            replace_weights(model, zip(clones, map(self._quantized.__getitem__, keys), strict=True))
            if is_float16:
                convert_to_float16(model)
            _save_compactly(model, directory / "model.onnx")
            self._last_saved = directory, formats
        return sum(path.stat().st_size for path in directory.glob("model.onnx*"))

    def _summarize(self, formats: Sequence[BlockFormat]) -> Json:
        summary: Json = {}
        for matrix, item in zip(self._matrices, formats, strict=True):
            counts = summary.setdefault(
                f"{item.bits}-bit, block {item.block_size}",
                {"matrix_count": 0, "parameter_count": 0},
            )
            counts["matrix_count"] += 1
            counts["parameter_count"] += math.prod(matrix.weight.shape)
        return dict(sorted(summary.items()))


def _map_in_threads(
    function: Callable[[_Item], _Result], items: Sequence[_Item], description: str
) -> list[_Result]:
    """Give each item one thread, because torch's own threads slow down small operations."""
    thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(
        min(thread_count, _MAX_THREAD_COUNT), initializer=torch.set_num_threads, initargs=(1,)
    )
    try:
        return list(track_stage(description, executor.map(function, items), len(items)))
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def _save_compactly(model: ir.Model, path: Path) -> None:
    """Unlike `save_graph`, pack the tensors densely. Padding is over 1% of a small model's size."""
    NameFixPass()(model)
    ir.save(model, path, None, f"{path.name}.data", EXTERNAL_DATA_THRESHOLD_BYTES, max_workers=1)


def _read_in_basis(
    matrix: CalibratedMatrix, is_whitened: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the matrix as it is stored, its input Hessian, and its basis if it is whitened."""
    values, input_hessian = matrix.read_matrix(), matrix.read_input_hessian()
    return whiten_matrix(values, input_hessian) if is_whitened else (values, input_hessian, None)


def _estimate_costs(matrix: CalibratedMatrix) -> dict[BlockFormat, FormatCost]:
    layout, costs = get_layout(matrix.weight), {}
    for is_whitened, group in itertools.groupby(layout.list_formats(), layout.is_whitened):
        formats = list(group)
        values, input_hessian, _ = _read_in_basis(matrix, is_whitened)
        losses = estimate_losses(values, input_hessian, matrix.read_output_hessian(), formats)
        for block_format, loss in zip(formats, losses, strict=True):
            costs[block_format] = FormatCost(
                layout.compute_size_bytes(block_format),
                loss / 2,
                layout.compute_int8_work(block_format),
            )
    return costs


def _quantize_matrix(
    matrix: CalibratedMatrix, block_format: BlockFormat, effort: Effort
) -> QuantizedMatrix:
    layout = get_layout(matrix.weight)
    values, input_hessian, basis = _read_in_basis(matrix, layout.is_whitened(block_format))
    candidate_count = effort.candidate_count if block_format.bits == 4 else 1
    quantized = quantize_ldlq(
        values, input_hessian, matrix.read_output_hessian(), block_format, candidate_count
    )
    if basis is None:
        return quantized

    def quantize_basis(rows: Tensor, hessian: Tensor) -> QuantizedMatrix:
        return quantize_ldlq(rows, hessian, torch.ones(layout.k), BASIS_FORMAT, 1)

    return replace(
        quantized,
        input_basis=quantize_basis(basis, matrix.read_input_hessian()) if layout.is_head else None,
        lookup_basis=quantize_basis(basis.T, torch.eye(layout.k)) if layout.is_lookup else None,
    )
