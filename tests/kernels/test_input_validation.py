"""An invalid tensor or attribute makes a custom op return an error instead of crashing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpiqa_ort.kernels import get_instruction_sets, get_kv_cache_alignment
from tests.support.ops import run_op

NR = get_instruction_sets()[0].nr
OP_TYPES = ["Linear"] * bool(NR) + ["Attention", "ReduceLogits"]
BOUNDARY_INTS = st.sampled_from([-(2**31), -1, 0, 1, 2, 3, 8, 16, 17, 31, 32, 33, 513, 2**31 - 1])
BOUNDARY_FLOATS = st.sampled_from([np.nan, np.inf, -1.0, 0.0, 1e-40, 1.0, 2.0, 1e30])


def make_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def make_valid_arguments(op_type):
    """Return the inputs and the attributes of a valid node."""
    if op_type == "Linear":
        weights, zero_points = make_ones(8, NR, dtype=np.uint32), make_ones(2, NR, dtype=np.uint8)
        inputs = [make_ones(3, 64), weights, make_ones(2, NR), zero_points]
        inputs += [make_ones(NR), make_ones(64), make_ones(3, 5)]
        attributes = {"K": 64, "N": 5, "bits": 4, "block_size": 32}
        attributes |= {"int8_activations": 1, "gated": 0, "epsilon": 1e-5}
    elif op_type == "Attention":
        segments, slot_ranges = np.int32([[3, 2]]), np.int32([[20, 2], [4, 3]])
        inputs = [make_ones(3, 32), make_ones(24, 32), segments, slot_ranges]
        inputs += [make_ones(5, 4), make_ones(5, 4)]
        attributes = {"num_heads": 2, "kv_num_heads": 1, "head_size": 8, "kv_cache_offset": 0}
        attributes |= {"sliding_window": 0, "rotary_interleaved": 0, "scale": 1.0, "softcap": 0.0}
        attributes |= {"fp16_cache": 0}
    else:
        targets, sampling_params = np.int32([[0, 8], [1, 0]]), np.float64([1, 0.9, 3])
        inputs = [
            make_ones(2, 9),
            targets,
            sampling_params,
            np.float64([0.1, 0.9]),
            make_ones(2, 1),
        ]
        attributes = {"softcap": 0.0}
    return inputs, attributes | {"isa": 0}


@pytest.mark.parametrize("op_type", OP_TYPES)
@settings(max_examples=400)
@given(data=st.data())
def test_mutated_arguments_return_a_result_or_an_op_error(op_type, data):
    inputs, attributes = make_valid_arguments(op_type)
    for _ in range(data.draw(st.integers(1, 2))):
        index = data.draw(st.integers(0, len(inputs) - 1))
        array = inputs[index]
        match data.draw(st.sampled_from(["shape", "value", "attribute"])):
            case "shape":
                shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 16, 32]), max_size=5))
                inputs[index] = np.resize(array, shape)
            case "value" if array.size and array.dtype.kind != "u":
                value = data.draw(BOUNDARY_INTS if array.dtype.kind == "i" else BOUNDARY_FLOATS)
                array.flat[data.draw(st.integers(0, array.size - 1))] = value
            case _:
                name = data.draw(st.sampled_from(sorted(attributes)))
                attributes[name] = data.draw(
                    BOUNDARY_INTS if isinstance(attributes[name], int) else BOUNDARY_FLOATS
                )
    try:
        outputs = run_op(op_type, inputs, attributes)
    except Exception as error:
        assert f"gpiqa {op_type}: " in str(error)
    else:
        if op_type == "ReduceLogits":
            assert ((outputs[1] >= -1) & (outputs[1] < inputs[0].shape[-1])).all()
        else:
            assert outputs[0].shape[:-1] == inputs[0].shape[:-1]


INVALID_INPUTS = [
    ("Linear", 1, make_ones(7, NR, dtype=np.uint32), "size of weights does not match"),
    ("Linear", 6, make_ones(2, 5), "size of residual does not match"),
    ("Attention", 3, np.int32([[31, 2], [4, 3]]), "out of bounds for kv_cache"),
    ("Attention", 3, np.int32([[20, 3], [4, 3]]), "out of bounds for cos_cache"),
    ("Attention", 2, np.int32([[2, 2]]), "fewer tokens"),
    ("ReduceLogits", 1, np.int32([[0, 9]]), "out of bounds for logits"),
    ("ReduceLogits", 3, np.float64([0.5]), "uniform_samples must have one element per row"),
    ("ReduceLogits", 4, make_ones(2, 2), "block_signs must be empty or have one element per row"),
]


@pytest.mark.parametrize(
    ("op_type", "index", "value", "message"),
    [case for case in INVALID_INPUTS if case[0] in OP_TYPES],
)
def test_error_message_names_the_invalid_input(op_type, index, value, message):
    inputs, attributes = make_valid_arguments(op_type)
    run_op(op_type, inputs, attributes)
    inputs[index] = value
    with pytest.raises(Exception, match=message):
        run_op(op_type, inputs, attributes)


def test_attention_enforces_the_exported_kv_cache_alignment():
    inputs, attributes = make_valid_arguments("Attention")
    alignment = get_kv_cache_alignment()
    floats_per_slot = attributes["head_size"] + alignment  # a key and a padded value
    inputs[1] = make_ones(floats_per_slot, 3 * alignment)
    run_op("Attention", inputs, attributes)
    for shape, message in [
        ((floats_per_slot, 3 * alignment + alignment // 2), "multiple of the KV cache alignment"),
        ((floats_per_slot - 1, 3 * alignment), "too few rows"),
    ]:
        inputs[1] = make_ones(*shape)
        with pytest.raises(Exception, match=message):
            run_op("Attention", inputs, attributes)


def test_fp16_cache_needs_exactly_half_the_rows():
    inputs, attributes = make_valid_arguments("Attention")
    attributes["fp16_cache"] = 1
    inputs[1] = make_ones(12, 32)
    run_op("Attention", inputs, attributes)
    with pytest.raises(Exception, match="too few rows"):
        run_op("Attention", inputs, attributes | {"kv_cache_offset": 1})
