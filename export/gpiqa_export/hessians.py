"""Kronecker factors of the Hessian of the KL divergence with respect to each weight matrix.

For a matmul with inputs x, let g be the gradient at its output of a random loss whose covariance
is the Fisher information of the logits. An error E in the matrix adds about mean((g.T @ E @ x)**2)
/ 2 to the KL per token, which is approximated as trace(G @ E @ H @ E.T) / 2. H weights each token
by its gradient, as in GuidedQuant (Kim et al., arXiv:2505.07004).
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from gpiqa_export.interpreter import GraphInterpreter, WeightFunction, convert_to_tensor
from gpiqa_export.progress import track_stage
from gpiqa_export.weights import Weight
from gpiqa_ort.graph.ir_utils import Array, get_input

_HESSIAN_BUDGET_BYTES = 3 << 30  # per pass over the sequences; a larger model needs several passes
_MAX_BATCH_TOKENS = 512
_MAX_BATCH_LOGITS = 1 << 25
_PANEL_SIZE = 192  # rows of a Hessian per matmul, which skips the lower triangle


def get_input_key(weights: Sequence[Weight], index: int) -> str:
    """Return the name of the input Hessian of a matmul. Matmuls of one input share it."""
    inputs = [weight.matmul and get_input(weight.matmul) for weight in weights]
    return f"input{inputs.index(inputs[index])}"


def get_output_key(index: int, is_lookup: bool = False) -> str:
    return f"lookup{index}" if is_lookup else f"output{index}"


class _Accumulator:
    """A weighted sum of outer products, or only its diagonal."""

    def __init__(self, size: int, is_diagonal: bool = False) -> None:
        self._sum = torch.zeros(size if is_diagonal else (size, size))
        self._total_weight = 0.0

    def add_rows(self, rows: Tensor, total_weight: float) -> None:
        self._total_weight += total_weight
        if self._sum.ndim == 1:
            self._sum += torch.linalg.vecdot(rows, rows, dim=0)
            return
        for start in range(0, len(self._sum), _PANEL_SIZE):
            panel = slice(start, start + _PANEL_SIZE)
            self._sum[panel, start:].addmm_(rows[:, panel].T, rows[:, start:])

    def compute_mean(self) -> Tensor:
        """Return the mean. Of a matrix, only the upper triangle is valid."""
        return self._sum / (self._total_weight or 1.0)


@dataclass
class _PendingInput:
    """The input of some matmuls, which is accumulated when all their gradients are known."""

    activations: Tensor
    consumer_count: int = 0
    squared_gradient_norms: Tensor | None = None


class _WeightProduct(torch.autograd.Function):
    """A matmul or lookup that reads its matrix on each use, so that no matrix stays in memory."""

    @staticmethod
    def forward(
        context: Any, source: Tensor, _anchor: Tensor, weight: Weight, record_gradient: Any
    ) -> Tensor:
        context.weight, context.record_gradient = weight, record_gradient
        matrix = convert_to_tensor(weight.read_matrix())
        return source @ matrix.T if source.is_floating_point() else matrix[source]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient] = gradients
        context.record_gradient(gradient)
        if not context.needs_input_grad[0]:
            return None, None, None, None
        return gradient @ convert_to_tensor(context.weight.read_matrix()), None, None, None


class _Recorder:
    """Accumulates the Hessians that are in `accumulators` during a backward pass."""

    def __init__(self, weights: Sequence[Weight], accumulators: dict[str, _Accumulator]) -> None:
        self._accumulators = accumulators
        self._pending_inputs: dict[str, _PendingInput] = {}
        self._anchor = torch.zeros((), requires_grad=True)  # makes autograd visit every matrix
        self.weight_functions: dict[ir.Node, WeightFunction] = {}
        for index, weight in enumerate(weights):
            if weight.matmul is not None:
                keys = get_input_key(weights, index), get_output_key(index)
                self.weight_functions[weight.matmul] = functools.partial(self._run, weight, *keys)
            if weight.gather is not None:
                keys = "", get_output_key(index, is_lookup=True)
                self.weight_functions[weight.gather] = functools.partial(self._run, weight, *keys)

    def flush_inputs(self) -> None:
        """Accumulate the inputs of the matmuls that no gradient reached."""
        for key in list(self._pending_inputs):
            self._accumulate_input(key)

    def _run(self, weight: Weight, input_key: str, output_key: str, source: Tensor) -> Tensor:
        if input_key in self._accumulators:
            pending = self._pending_inputs.setdefault(input_key, _PendingInput(source.detach()))
            pending.consumer_count += 1
        record_gradient = functools.partial(self._record_gradient, input_key, output_key)
        output: Tensor = _WeightProduct.apply(  # type: ignore[no-untyped-call]
            source, self._anchor, weight, record_gradient
        )
        return output

    def _record_gradient(self, input_key: str, output_key: str, gradient: Tensor) -> None:
        if accumulator := self._accumulators.get(output_key):
            # The first token is an attention sink. Its gradient is large, but its input barely
            # varies, so that the error there is compensated almost entirely.
            has_positions = gradient.ndim == 3 and gradient.shape[1] > 1
            rows = (gradient[:, 1:] if has_positions else gradient).flatten(0, -2)
            accumulator.add_rows(rows, len(rows))
        if pending := self._pending_inputs.get(input_key):
            norms = torch.linalg.vector_norm(gradient, dim=-1).square()
            previous_norms = pending.squared_gradient_norms
            pending.squared_gradient_norms = norms + (
                0 if previous_norms is None else previous_norms
            )
            pending.consumer_count -= 1
            if not pending.consumer_count:
                self._accumulate_input(input_key)

    def _accumulate_input(self, key: str) -> None:
        pending = self._pending_inputs.pop(key)
        rows, norms = pending.activations.flatten(0, -2), pending.squared_gradient_norms
        # The square root keeps a few tokens from dominating the sum.
        token_weights = torch.ones(len(rows)) if norms is None else norms.ravel().sqrt()
        weighted_rows = rows * token_weights.sqrt()[:, None]
        self._accumulators[key].add_rows(weighted_rows, float(token_weights.sum()))


def compute_hessians(
    interpreter: GraphInterpreter, weights: Sequence[Weight], sequences: Array
) -> Iterator[tuple[str, Tensor]]:
    """Yield each Hessian by name: its upper triangle, or a vector if only its diagonal is kept."""
    shapes_by_pass: dict[int, dict[str, tuple[int, bool]]] = {}
    total_bytes = 0
    for key, (size, is_diagonal) in _list_hessians(weights).items():
        total_bytes += 4 * size * (1 if is_diagonal else size)
        shapes_by_pass.setdefault(total_bytes // _HESSIAN_BUDGET_BYTES, {})[key] = size, is_diagonal
    token_count = min(_MAX_BATCH_TOKENS, _MAX_BATCH_LOGITS // weights[-1].shape[0])
    batch_size = max(1, token_count // sequences.shape[1])
    starts = range(0, len(sequences), batch_size)
    for pass_number, shapes in enumerate(shapes_by_pass.values(), 1):
        accumulators = {key: _Accumulator(*shape) for key, shape in shapes.items()}
        recorder = _Recorder(weights, accumulators)
        generator = torch.Generator().manual_seed(0)
        description = f"calibrating, pass {pass_number} of {len(shapes_by_pass)}"
        for start in track_stage(description, starts, len(starts)):
            batch = sequences[start : start + batch_size]
            logits = interpreter.compute_logits(batch, recorder.weight_functions)
            if logits.requires_grad:
                torch.autograd.backward(logits, _sample_gradient(logits.detach(), generator))
            del logits
            recorder.flush_inputs()
        for key in shapes:
            yield key, accumulators.pop(key).compute_mean()


def _list_hessians(weights: Sequence[Weight]) -> dict[str, tuple[int, bool]]:
    """Return the size of each Hessian, and whether only its diagonal is kept."""
    shapes = {}
    for index, weight in enumerate(weights):
        n, k = weight.shape
        if weight.matmul is not None:
            shapes[get_input_key(weights, index)] = k, False
            # The outputs of a wide matrix, such as an MLP's neurons, are nearly uncorrelated.
            shapes[get_output_key(index)] = n, weight.is_head or n > 2 * k
        if weight.gather is not None:
            shapes[get_output_key(index, is_lookup=True)] = k, False
    return shapes


def _sample_gradient(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return a gradient with covariance diag(p) - p @ p.T, for probabilities p.

    The gradient for a sampled label has the same covariance, but much heavier tails.
    """
    probabilities = logits.softmax(-1)
    signs = torch.empty(logits.shape, dtype=torch.int8).random_(2, generator=generator)
    gradient = probabilities.sqrt().mul_(signs.mul_(2).sub_(1))
    return gradient.addcmul_(probabilities, gradient.sum(-1, keepdim=True), value=-1)
