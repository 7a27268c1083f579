"""The recurrent ops' argument checks. tests/c/check_recurrent.h tests their arithmetic."""

import numpy as np
import pytest

from gpiqa_ort.kernels import get_state_alignment
from tests.support.ops import run_op


def make_ones(*shape):
    return np.ones(shape, np.float32)


def make_valid_arguments(op_type):
    """Return the inputs and attributes of a node on 3 tokens, with the smallest valid states."""
    segments = np.int32([[2, -1, 0], [1, 0, 1]])
    if op_type == "CausalConv":
        inputs = [make_ones(3, 5), make_ones(2, 1 + 2 * 5), segments, make_ones(3, 5), make_ones(5)]
        attributes = {"silu": 1}
    else:
        inputs = [make_ones(3, 10), make_ones(2, 1 + 2 * 4 * get_state_alignment()), segments]
        inputs += [make_ones(3, 4), make_ones(3, 8), make_ones(3, 2), make_ones(3, 2)]
        attributes = {"key_head_size": 4, "value_head_size": 5, "scale": 1.0}
    return inputs, attributes | {"isa": 0, "state_offset": 1}


@pytest.mark.parametrize(
    ("op_type", "argument", "value", "message"),
    [
        *(
            (op_type, *case)
            for op_type in ("CausalConv", "GatedDeltaRule")
            for case in (
                ("state_offset", 2, "too few columns"),
                (2, np.int32([[3, 0]]), "three columns"),
                (2, np.int32([[2, 0, 0]]), "different token counts"),
                (2, np.int32([[4, 0, 0], [-1, 0, 0]]), "no tokens"),
                *(
                    (2, np.int32([[3, *indices]]), "out of bounds for state_cache")
                    for indices in ((-2, 0), (2, 0), (0, -1), (0, 2))
                ),
            )
        ),
        ("CausalConv", 3, make_ones(3, 4), "one column for each channel"),
        ("CausalConv", 3, make_ones(0, 5), "one column for each channel"),
        ("CausalConv", 4, make_ones(4), "bias must have"),
        ("GatedDeltaRule", "key_head_size", 0, "from 1 to 512"),
        ("GatedDeltaRule", "value_head_size", 3, "multiple of value_head_size"),
        ("GatedDeltaRule", 3, make_ones(2, 4), "query and key must"),
        ("GatedDeltaRule", 4, make_ones(3, 12), "query and key must"),
        ("GatedDeltaRule", 5, make_ones(3, 8), "decay and beta must"),
        ("GatedDeltaRule", 6, make_ones(3, 1), "decay and beta must"),
    ],
)
def test_error_message_names_the_invalid_argument(op_type, argument, value, message):
    inputs, attributes = make_valid_arguments(op_type)
    [output] = run_op(op_type, inputs, attributes)
    assert output.shape == inputs[0].shape
    (attributes if isinstance(argument, str) else inputs)[argument] = value
    with pytest.raises(Exception, match=message):
        run_op(op_type, inputs, attributes)
