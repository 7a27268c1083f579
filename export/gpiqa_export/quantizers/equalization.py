"""Changes of basis that keep a model's function and lower the loss of rounding its matrices.

A block has one step size, but the loss of an error differs between its input features. Scaling a
feature's weights up, and its activations down, gives it a finer effective step (as in AWQ, Lin et
al., arXiv:2306.00978).
"""

from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from gpiqa_export.calibration import Calibration
from gpiqa_export.hessians import get_input_key, get_output_key
from gpiqa_export.interpreter import convert_to_tensor
from gpiqa_export.quantizers.ldlq import compute_pivots, get_diagonal
from gpiqa_export.weights import Weight, find_weights
from gpiqa_ort.graph.ir_utils import (
    RMS_NORM,
    add_constant,
    add_node,
    get_constant,
    get_input,
    get_optional_input,
    get_producer,
    is_intermediate,
)

# Added to a Hessian's diagonal, relative to its median. Smaller values overfit the calibration.
_INPUT_DAMPING = 0.2
_OUTPUT_DAMPING = 0.4
_RELATIVE_DAMPING = 1e-3  # times each diagonal element, against the rounding of float32 sums
_MAX_FEATURE_SCALE = 32.0
# Relative to the mean. Whitening a larger component fully would amplify it in the head's input,
# where it would set the step size of the int8 activations.
_RELATIVE_EIGENVALUE_RANGE = (1e-3, 30.0)
# By operator: the indices of the inputs that scale its first output, which are a weight and a bias.
_NORM_PARAMETER_INDICES = {
    RMS_NORM: (1,),
    "LayerNormalization": (1, 2),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}


@dataclass
class CalibratedMatrix:
    """A matrix and its Hessians, which are read on demand, with its rows and columns scaled."""

    weight: Weight
    calibration: Calibration
    index: int
    input_key: str
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None

    def read_matrix(self) -> Tensor:
        matrix = convert_to_tensor(self.weight.read_matrix())
        if self.row_scales is not None:
            matrix = matrix * self.row_scales[:, None]
        return matrix if self.column_scales is None else matrix * self.column_scales

    def read_input_hessian(self) -> Tensor:
        """Return the Hessian of the columns. For a lookup, that is the Hessian of its output."""
        read_hessian, terms = self.calibration.read_hessian, []
        if self.weight.matmul is not None:
            terms.append(_damp_hessian(read_hessian(self.input_key), _INPUT_DAMPING))
            if self.weight.is_embedding_or_head:
                # The rows' total weight, inflated as damping inflates that of the other matrices.
                row_weight = float(read_hessian(get_output_key(self.index)).sum()) or 1.0
                terms[0] *= row_weight * (1 + _OUTPUT_DAMPING)
        if self.weight.gather is not None:
            lookup_hessian = read_hessian(get_output_key(self.index, is_lookup=True))
            terms.append(_damp_hessian(lookup_hessian, _OUTPUT_DAMPING))
        return _divide_features(sum(terms[1:], terms[0]), self.column_scales)

    def read_output_hessian(self) -> Tensor:
        if self.weight.is_embedding_or_head:  # all tokens count, not only the calibration's
            n = self.weight.shape[0]
            return torch.full([n], 1 / n)
        hessian = self.calibration.read_hessian(get_output_key(self.index))
        return _divide_features(_damp_hessian(hessian, _OUTPUT_DAMPING), self.row_scales)

    def has_gradient(self) -> bool:
        """Return False if only operators without a gradient lead from the matrix to the logits."""
        key = get_output_key(self.index, is_lookup=self.weight.matmul is None)
        return bool(self.calibration.read_hessian(key).any())


def _damp_hessian(hessian: Tensor, damping: float) -> Tensor:
    diagonal = get_diagonal(hessian)
    typical_value = max(float(diagonal.median()), _RELATIVE_DAMPING * float(diagonal.mean())) or 1.0
    diagonal.mul_(1 + _RELATIVE_DAMPING).add_(damping * typical_value)
    return hessian


def _divide_features(hessian: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return hessian
    return hessian.div_(scales).div_(scales if hessian.ndim == 1 else scales[:, None])


def equalize_model(model: ir.Model, calibration: Calibration) -> list[CalibratedMatrix]:
    """Scale the matrices' input features wherever the inverse folds into a norm or a matrix.

    This changes the norms of `model`. Its matrices must then be replaced by those returned.
    """
    weights = find_weights(model.graph)
    matrices = [
        CalibratedMatrix(weight, calibration, index, get_input_key(weights, index))
        for index, weight in enumerate(weights)
    ]
    by_node = {
        matrix.weight.matmul: matrix
        for matrix in matrices
        if not matrix.weight.is_embedding_or_head
    }
    for value in dict.fromkeys(get_input(node) for node in by_node if node is not None):
        consumers = [node for node in value.consumers() if node.op_type != "Shape"]
        if value.is_graph_output() or not all(node in by_node for node in consumers):
            continue
        group = [by_node[node] for node in consumers]
        norm_parameters = _find_norm_parameters(value)
        up_projection = _find_up_projection(value, by_node)
        if not norm_parameters and up_projection is None:
            continue
        scales = _balance_features(
            compute_pivots(group[0].read_input_hessian()),
            torch.stack([_compute_column_energies(matrix) for matrix in group]).sum(0),
        )
        for matrix in group:
            matrix.column_scales = scales
        if up_projection is not None:
            up_projection.row_scales = 1 / scales
        _divide_parameters(norm_parameters, scales)
    _equalize_head(matrices[-1])
    return matrices


def _equalize_head(head: CalibratedMatrix) -> None:
    """Flatten the outliers of the head's input, whose int8 rounding goes straight into the logits.

    These are the scales of SmoothQuant (Xiao et al., arXiv:2211.10438).
    """
    assert head.weight.matmul is not None
    source = get_input(head.weight.matmul)
    if not is_intermediate(source) or not (norm_parameters := _find_norm_parameters(source)):
        return
    activation_energies = _damp_hessian(
        head.calibration.read_hessian(head.input_key).diagonal(), _RELATIVE_DAMPING
    )
    head.column_scales = _balance_features(activation_energies, head.read_matrix().var(0))
    _divide_parameters(norm_parameters, head.column_scales)
    if (gather := head.weight.gather) is not None:
        assert gather.graph is not None
        rows, next_node = (
            gather.outputs[0],
            next(node for node in gather.graph if gather.outputs[0] in node.inputs),
        )
        uses = list(rows.uses())
        factors = add_constant(gather.graph, head.column_scales.reciprocal().numpy())
        restored_rows = add_node(next_node, "Mul", [rows, factors])
        for node, index in uses:
            node.replace_input_with(index, restored_rows)


def _divide_parameters(parameters: list[tuple[ir.Node, int]], scales: Tensor) -> None:
    for node, index in parameters:
        parameter = get_constant(get_input(node, index))
        assert parameter is not None
        node.replace_input_with(index, add_constant(node.graph, parameter / scales.numpy(), "norm"))


def _find_norm_parameters(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return the (node, input index) of the constant weight and bias of the norm of `value`."""
    norm = get_producer(value, *_NORM_PARAMETER_INDICES)
    if norm is None or value is not norm.outputs[0]:
        return []
    indices = [
        index
        for index in _NORM_PARAMETER_INDICES[norm.op_type]
        if get_optional_input(norm, index) is not None
    ]
    is_constant = all(get_input(norm, index).const_value is not None for index in indices)
    return [(norm, index) for index in indices] if is_constant else []


def _find_up_projection(
    value: ir.Value, matrices: dict[ir.Node | None, CalibratedMatrix]
) -> CalibratedMatrix | None:
    """Match `value` as gate * matmul, where nothing else reads the matmul."""
    product = get_producer(value, "Mul")
    for factor in product.inputs if product else ():
        if factor is not None and is_intermediate(factor) and factor.producer() in matrices:
            return matrices[factor.producer()]
    return None


def _compute_column_energies(matrix: CalibratedMatrix) -> Tensor:
    return get_diagonal(matrix.read_output_hessian()) @ matrix.read_matrix().square()


def _balance_features(error_weights: Tensor, column_energies: Tensor) -> Tensor:
    """Return the scales that minimize mean(error_weights / s**2) * mean(column_energies * s**2)."""
    energies = column_energies / column_energies.mean().clamp_min(1e-30) + 1e-4
    scales = torch.pow(error_weights / energies, 0.25)
    return (scales / scales.median()).clamp(1 / _MAX_FEATURE_SCALE, _MAX_FEATURE_SCALE)


def whiten_matrix(matrix: Tensor, input_hessian: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Factor `matrix` [n, k] as whitened @ basis, where the former has uncorrelated columns.

    Return the whitened matrix, its input Hessian, and the basis [k, k]. An embedding's rows share
    a few large components, which would otherwise set the step size of every block.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh((matrix.T @ matrix).double() / len(matrix))
    bounds = ((float(eigenvalues.mean()) or 1.0) * factor for factor in _RELATIVE_EIGENVALUE_RANGE)
    clamped = eigenvalues.clamp(*bounds)
    basis = eigenvectors * clamped.sqrt() @ eigenvectors.T
    hessian = (basis @ input_hessian.double() @ basis.T).float()
    column_energies = eigenvectors.square() @ (eigenvalues / clamped)
    scales = _balance_features(compute_pivots(hessian), column_energies.float())
    basis /= scales[:, None]
    whitened = matrix @ torch.linalg.inv(basis).float()
    return whitened, _divide_features(hessian, scales), basis.float()
