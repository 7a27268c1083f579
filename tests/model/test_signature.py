import numpy as np
import pytest

from gpiqa_ort.model.signature import DecoderSignature, InputInfo

INPUT_IDS = InputInfo("input_ids", "int64", ("batch", "new"))
KEY_CACHE = InputInfo("past_key_values.0.key", "float", ("batch", 2, "past", "head_size"))
CONV_STATE = InputInfo("past_conv.1", "float16", ("batch", 64, 3))
OUTPUT_NAMES = {"logits", "present.0.key", "present_conv.1"}


def classify_inputs(*inputs):
    return DecoderSignature.from_inputs([INPUT_IDS, *inputs], OUTPUT_NAMES)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([], (False, False, False)),
        ([KEY_CACHE], (True, False, False)),
        ([KEY_CACHE, CONV_STATE], (True, True, False)),
        ([KEY_CACHE, InputInfo("use_cache_branch", "bool", (1,))], (True, False, True)),
    ],
)
def test_graph_properties_follow_inputs(inputs, expected):
    signature = classify_inputs(*inputs)
    assert expected == (
        signature.has_cache,
        signature.has_recurrent_state,
        signature.is_merged,
    )


def test_state_inputs_have_matching_outputs_and_shapes():
    unmatched_input = InputInfo("past_key_values.9.value", "float", ("batch", 2, "past", 8))
    signature = classify_inputs(KEY_CACHE, CONV_STATE, unmatched_input)
    assert [
        (state.output_name, state.get_shape(5, 16), state.get_shape(0, None))
        for state in signature.state_inputs.values()
    ] == [
        ("present.0.key", (2, 5, 16), None),
        ("present_conv.1", (64, 3), (64, 3)),
        (None, (2, 5, 8), (2, 0, 8)),
    ]


def test_unknown_names_and_dtypes_are_unsupported():
    inputs = InputInfo("pixel_values", "float", (1,)), InputInfo("position_ids", "uint8", (1, 1))
    signature = classify_inputs(*inputs)
    assert list(signature.unsupported_inputs) == ["pixel_values", "position_ids"]
    assert list(signature.step_inputs) == ["input_ids"]


def test_causal_lm_needs_input_ids_and_logits():
    assert classify_inputs().is_causal_lm
    assert not DecoderSignature.from_inputs([KEY_CACHE], OUTPUT_NAMES).is_causal_lm
    assert not DecoderSignature.from_inputs([INPUT_IDS], {"last_hidden_state"}).is_causal_lm


def test_step_inputs_continue_after_past_length():
    dtypes = {
        "attention_mask": "int32",
        "position_ids": "int64",
        "use_cache_branch": "bool",
        "num_logits_to_keep": "int64",
        "attention_bias": "float16",
    }
    signature = classify_inputs(*(InputInfo(name, dtype, ()) for name, dtype in dtypes.items()))
    inputs = signature.make_step_inputs(np.int32([[7, 8]]), past_length=1)
    assert {name: (array.dtype.name, array.tolist()) for name, array in inputs.items()} == {
        "input_ids": ("int64", [[7, 8]]),
        "attention_mask": ("int32", [[1, 1, 1]]),
        "position_ids": ("int64", [[1, 2]]),
        "use_cache_branch": ("bool", [True]),
        "num_logits_to_keep": ("int64", 0),
        "attention_bias": ("float16", [[[[0, 0, 0], [0, 0, 0]]]]),
    }
