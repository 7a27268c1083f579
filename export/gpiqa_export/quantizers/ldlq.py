"""Rounds a matrix so that later weights compensate the error of earlier ones.

The loss of an error E [n, k] is trace(G @ E @ H @ E.T), for an input Hessian H and an output
Hessian G. Feedback along H is GPTQ (Frantar et al., arXiv:2210.17323) in its LDL form (Chee et al.,
arXiv:2307.13304), and feedback along G too is YAQA (Tseng et al., arXiv:2505.22988).

A tile is a few rows of one block. It depends only on the tiles above it and to its left, so each
anti-diagonal of tiles is rounded as one batch. Each block's scale is chosen when it is reached, by
rounding it with every candidate, feedback included.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpiqa_export.quantizers.blocks import (
    DEFAULT_BLOCK_SIZE,
    BlockFormat,
    QuantizedMatrix,
    pack_int4,
)

_TILE_ROW_COUNT = 8  # rows of one tile, among which there is no feedback
_MAX_INDEPENDENT_ROW_COUNT = 1024  # rows rounded at once without an output Hessian
_MIN_SCALE = 2.0**-24  # the smallest positive float16
# By bits: the range of candidate scales, relative to the scale at which the block just fits.
_SCALE_RANGES = {4: (0.88, 1.1), 8: (1.0, 1.02)}


@dataclass(frozen=True)
class _Factorization:
    """hessian[order][:, order] = (I + feedback) @ diag(pivots) @ (I + feedback).T"""

    order: Tensor
    feedback: Tensor  # strictly upper triangular
    pivots: Tensor


def quantize_ldlq(
    matrix: Tensor,
    input_hessian: Tensor,
    output_hessian: Tensor,
    block_format: BlockFormat,
    candidate_count: int,
) -> QuantizedMatrix:
    """Quantize `matrix` [n, k], for positive definite Hessians.

    `input_hessian` is [k, k]. `output_hessian` is [n, n], or [n] if it is diagonal.
    """
    (n, k), block_size = matrix.shape, block_format.block_size
    columns = _factorize_inputs(input_hessian, block_size)
    ratios = torch.linspace(*_SCALE_RANGES[block_format.bits], candidate_count)

    def round_rows(rows: Tensor, row_feedback: Tensor | None) -> tuple[Tensor, ...]:
        ordered_rows = functional.pad(rows, (0, -k % block_size))[:, columns.order]
        return _round_tiles(ordered_rows, columns, row_feedback, block_format, ratios)

    if not _has_row_feedback(output_hessian, block_format):
        chunks = [
            round_rows(rows, None) for rows in torch.split(matrix, _MAX_INDEPENDENT_ROW_COUNT)
        ]
        results = [torch.cat(parts) for parts in zip(*chunks, strict=True)]
    else:
        row_order, row_feedback = _factorize_outputs(output_hessian)
        padded = functional.pad(matrix, (0, 0, 0, len(row_order) - n))
        row_indices = row_order.argsort()[:n]
        results = [part[row_indices] for part in round_rows(padded[row_order], row_feedback)]

    block_indices = columns.order[::block_size].argsort()
    values = results[0][:, columns.order.argsort()].reshape(n, -1, block_size).numpy()
    scales, zero_points = (np.ascontiguousarray(part[:, block_indices]) for part in results[1:])
    if not block_format.has_zero_points:
        return QuantizedMatrix(block_format, k, np.ascontiguousarray(values), scales, None)
    return QuantizedMatrix(block_format, k, pack_int4(values), scales, pack_int4(zero_points))


def estimate_losses(
    matrix: Tensor, input_hessian: Tensor, output_hessian: Tensor, formats: Sequence[BlockFormat]
) -> list[float]:
    """Return the loss of `quantize_ldlq` in each format, for uniform rounding errors."""
    column_pivots = compute_pivots(input_hessian)
    row_weights = row_pivots = get_diagonal(output_hessian)
    if output_hessian.ndim == 2:
        row_pivots = compute_pivots(output_hessian, len(output_hessian))
    minima, maxima = (
        torch.cat(parts)
        for parts in zip(
            *(
                _split_blocks(rows, DEFAULT_BLOCK_SIZE).aminmax(dim=-1)
                for rows in torch.split(matrix, _MAX_INDEPENDENT_ROW_COUNT)
            ),
            strict=True,
        )
    )
    losses = []
    for block_format in formats:
        group_size = block_format.block_size // DEFAULT_BLOCK_SIZE
        scales = _compute_fitting_scales(
            _split_blocks(minima, group_size).amin(-1),
            _split_blocks(maxima, group_size).amax(-1),
            block_format,
        )
        rows = row_pivots if _has_row_feedback(output_hessian, block_format) else row_weights
        columns = _split_blocks(column_pivots, block_format.block_size).sum(-1)
        losses.append(float(rows @ scales.square() @ columns) / 12)
    return losses


def _has_row_feedback(output_hessian: Tensor, block_format: BlockFormat) -> bool:
    """At 8 bits it is not worth its time, because the activations' rounding error is larger."""
    return output_hessian.ndim == 2 and block_format.bits == 4


def _split_blocks(data: Tensor, block_size: int) -> Tensor:
    return torch.unflatten(
        functional.pad(data, (0, -data.shape[-1] % block_size)), -1, (-1, block_size)
    )


def get_diagonal(hessian: Tensor) -> Tensor:
    """Return a view of the diagonal of `hessian`, which is a matrix or already its diagonal."""
    return hessian.diagonal() if hessian.ndim == 2 else hessian


def compute_pivots(hessian: Tensor, block_size: int = DEFAULT_BLOCK_SIZE) -> Tensor:
    """Return the loss per squared rounding error of each feature, after feedback."""
    factorization = _factorize_inputs(hessian, block_size)
    return factorization.pivots[factorization.order.argsort()][: len(hessian)]


def _pad_hessian(hessian: Tensor, multiple: int) -> Tensor:
    """Append uncorrelated features of negligible weight, up to a `multiple` of features."""
    if not (padding := -len(hessian) % multiple):
        return hessian
    padded = functional.pad(hessian, (0, padding, 0, padding))
    padded.diagonal()[-padding:] = hessian.diagonal().min() * 1e-6
    return padded


def _factorize(hessian: Tensor, order: Tensor) -> _Factorization:
    reversed_order = order.flip(0)
    permuted = hessian[reversed_order][:, reversed_order]
    upper = torch.linalg.cholesky(permuted.double()).float().flip(0, 1)
    diagonal = upper.diagonal().clone()
    return _Factorization(order, upper.div_(diagonal).triu_(1), diagonal.square())


def _factorize_inputs(hessian: Tensor, block_size: int) -> _Factorization:
    """Order the blocks, and the features of each, by descending weight (activation order)."""
    hessian = _pad_hessian(hessian, block_size)
    weights = hessian.diagonal().reshape(-1, block_size)
    order = weights.argsort(dim=1, descending=True, stable=True)
    order += torch.arange(0, len(hessian), block_size)[:, None]
    return _factorize(hessian, order[weights.sum(1).argsort(descending=True, stable=True)].ravel())


def _factorize_outputs(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row order, and the feedback of a block LDL with one block per tile."""
    hessian = _pad_hessian(hessian, _TILE_ROW_COUNT)
    rows = _factorize(hessian, hessian.diagonal().argsort(descending=True, stable=True))
    identity = torch.eye(len(hessian))
    factor = rows.feedback + identity
    inverses = torch.linalg.inv(_get_diagonal_blocks(factor, _TILE_ROW_COUNT))
    tile_columns = factor.reshape(len(factor), -1, _TILE_ROW_COUNT).transpose(0, 1) @ inverses
    return rows.order, tile_columns.transpose(0, 1).reshape_as(factor) - identity


def _get_diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    count = len(matrix) // size
    return matrix.reshape(count, size, count, size).diagonal(0, 0, 2).permute(2, 0, 1)


def _round_tiles(
    matrix: Tensor,
    columns: _Factorization,
    row_feedback: Tensor | None,
    block_format: BlockFormat,
    ratios: Tensor,
) -> tuple[Tensor, ...]:
    """Return the quantized values [n, k], and the scales and zero points [n, block count]."""
    (n, k), block_size = matrix.shape, block_format.block_size
    tile_row_count = n if row_feedback is None else _TILE_ROW_COUNT
    group_count, block_count = n // tile_row_count, k // block_size
    # These are indexed by block in reverse, so that an anti-diagonal is a slice of each.
    block_feedback = columns.feedback.T.reshape(block_count, block_size, k).flip(0)
    inner_feedback = _get_diagonal_blocks(columns.feedback.T, block_size).flip(0).contiguous()
    inner_inverses = torch.linalg.inv(inner_feedback + torch.eye(block_size))
    pivots = columns.pivots.reshape(block_count, block_size).flip(0)
    propagated = torch.zeros(block_count, n, block_size)  # errors @ (I + columns.feedback)
    if row_feedback is not None:
        row_feedback = row_feedback.T.reshape(group_count, tile_row_count, n).contiguous()

    weights = matrix.reshape(group_count, tile_row_count, block_count, block_size)
    errors = torch.zeros(weights.shape)
    values = torch.empty(weights.shape, dtype=torch.uint8)
    scales = torch.empty(weights.shape[:3], dtype=torch.float16)
    zero_points = torch.empty(weights.shape[:3], dtype=torch.uint8)
    for diagonal in range(group_count + block_count - 1):
        start, stop = max(0, diagonal - block_count + 1), min(group_count, diagonal + 1)
        offset = block_count - 1 - diagonal
        blocks = slice(start + offset, stop + offset)
        group_indices = torch.arange(start, stop)
        tiles = group_indices, slice(None), diagonal - group_indices

        column_count = (diagonal - start) * block_size
        earlier_errors = errors[start:stop].flatten(2)[..., :column_count]
        from_columns = earlier_errors @ block_feedback[blocks, :, :column_count].mT
        corrections = from_columns
        if row_feedback is not None:
            row_count = (stop - 1) * tile_row_count
            from_rows = row_feedback[start:stop, :, :row_count] @ propagated[blocks, :row_count]
            corrections = from_columns + from_rows
        # The unrounded values that would cancel the earlier tiles' errors.
        targets = weights[tiles] + corrections @ inner_inverses[blocks].mT
        steps, scale, zero_point = _round_blocks(
            targets, inner_feedback[blocks], pivots[blocks], block_format, ratios
        )
        values[tiles] = (steps + zero_point).to(torch.uint8)
        scales[tiles], zero_points[tiles] = scale[..., 0].half(), zero_point[..., 0].to(torch.uint8)
        errors[tiles] = tile_errors = weights[tiles] - steps * scale
        if row_feedback is not None:
            from_columns += tile_errors + tile_errors @ inner_feedback[blocks].mT
            by_group = propagated.view(block_count, group_count, tile_row_count, block_size)
            by_group[group_indices + offset, group_indices] = from_columns
    return values.reshape(n, k), scales.reshape(n, -1), zero_points.reshape(n, -1)


def _round_blocks(
    targets: Tensor, feedback: Tensor, pivots: Tensor, block_format: BlockFormat, ratios: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Round `targets` [tiles, rows, block size] with each candidate scale, and keep the best.

    Return the signed multiples of the scale, and the scales and zero points [tiles, rows, 1].
    """
    tile_count, row_count, block_size = targets.shape
    targets = targets.mT.contiguous()[:, :, None]  # [tiles, block size, candidates, rows]
    scales, zero_points = _propose_scales(targets.amin(1), targets.amax(1), block_format, ratios)
    lowest, highest = -zero_points, 2**block_format.bits - 1 - zero_points
    # In units of each candidate's scale. A feature's slot holds its target, then its error.
    errors = (targets / scales[:, None]).flatten(2)
    lowest, highest = (bound.flatten(1)[:, None] for bound in (lowest, highest))
    losses = torch.zeros_like(lowest)
    coefficients = (feedback + torch.eye(block_size))[:, :, None].unbind(1)
    features = zip(
        errors[:, :, None].unbind(1), coefficients, pivots[..., None, None].unbind(1), strict=True
    )
    for count, (error, coefficient, pivot) in enumerate(features, 1):
        adjusted = torch.bmm(coefficient[..., :count], errors[:, :count])
        steps = adjusted.round().clamp_(lowest, highest)
        error -= steps
        losses.addcmul_(adjusted.sub_(steps).square_(), pivot)

    best = (losses.view_as(scales) * scales.square()).min(1, keepdim=True).indices
    scale, zero_point = scales.gather(1, best), zero_points.gather(1, best)
    errors = errors.view(tile_count, block_size, -1, row_count)
    best_errors = errors.gather(2, best[:, None].expand(-1, block_size, -1, -1))
    steps = (targets / scale[:, None] - best_errors).round_()[:, :, 0]
    return steps.mT, scale.mT, zero_point.mT


def _propose_scales(
    minima: Tensor, maxima: Tensor, block_format: BlockFormat, ratios: Tensor
) -> tuple[Tensor, Tensor]:
    """Return scales and zero points [..., candidates, rows] for block ranges [..., 1, rows]."""
    max_value = 2**block_format.bits - 1
    fitting_scales = _compute_fitting_scales(minima, maxima, block_format)
    scales = (fitting_scales * ratios[:, None]).clamp_min(_MIN_SCALE).half().float()
    if not block_format.has_zero_points:
        return scales, torch.full_like(scales, max_value // 2 + 1)
    return scales, ((max_value - (minima + maxima) / scales) / 2).round_().clamp_(0, max_value)


def _compute_fitting_scales(minima: Tensor, maxima: Tensor, block_format: BlockFormat) -> Tensor:
    """Return the smallest scales that cover zero and each block's range."""
    max_value: int = 2**block_format.bits - 1
    if block_format.has_zero_points:
        return (maxima.clamp_min(0) - minima.clamp_max(0)) / max_value
    return torch.maximum(maxima, -minima) / (max_value // 2)
