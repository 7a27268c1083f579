"""Classification of a decoder graph's inputs. Imports neither onnx nor onnxruntime."""

from collections.abc import Collection, Iterable
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
POSITION_IDS = "position_ids"
USE_CACHE_BRANCH = "use_cache_branch"
NUM_LOGITS_TO_KEEP = "num_logits_to_keep"
ATTENTION_BIAS = "attention_bias"
ROPE_CONTEXT_LENGTH = "rope_context_length"
LOGITS = "logits"

_STEP_INPUT_NAMES = {
    INPUT_IDS,
    ATTENTION_MASK,
    POSITION_IDS,
    USE_CACHE_BRANCH,
    NUM_LOGITS_TO_KEEP,
    ATTENTION_BIAS,
    ROPE_CONTEXT_LENGTH,
}
_MROPE_AXIS_COUNT = 3
_STATE_PREFIXES = ("past_key_values", "past")
_NUMPY_DTYPES: dict[str, type[np.generic]] = {
    "float": np.float32,
    "float16": np.float16,
    "int64": np.int64,
    "int32": np.int32,
    "bool": np.bool_,
}


class InputInfo(msgspec.Struct, frozen=True):
    """A graph input.

    `dtype` is the lower-case ONNX element type, such as "float" or "int64". A dimension of `shape`
    that is not an int is symbolic or unknown.
    """

    name: str
    dtype: str
    shape: tuple[object, ...]

    @property
    def numpy_dtype(self) -> type[np.generic]:
        return _NUMPY_DTYPES[self.dtype]


class StateInput(InputInfo, frozen=True):
    """An input that receives the output `output_name` of the previous forward pass."""

    output_name: str | None  # None if the graph has no matching output

    @property
    def is_kv_cache(self) -> bool:
        """True for [batch, kv_heads, positions, head_size]; False for a recurrent or conv state."""
        return self.name.endswith((".key", ".value")) and len(self.shape) == 4

    def get_head_size(self, default: int | None) -> int | None:
        """Return the last dimension of a KV cache input, or `default` if it is symbolic."""
        return self.shape[3] if isinstance(self.shape[3], int) else default

    def get_shape(self, past_length: int, default_head_size: int | None) -> tuple[int, ...] | None:
        """Return the shape without its batch dimension, or None if a dimension is unknown."""
        shape = self.shape[1:]
        if self.is_kv_cache:
            shape = (shape[0], past_length, self.get_head_size(default_head_size))
        static_shape = tuple(size for size in shape if isinstance(size, int))
        return static_shape if static_shape == shape else None


class DecoderSignature(msgspec.Struct, frozen=True):
    """The inputs of a decoder graph by role. Each dict is keyed by name, in graph order."""

    step_inputs: dict[str, InputInfo]  # functions of the new tokens and the past length
    state_inputs: dict[str, StateInput]
    unsupported_inputs: dict[str, InputInfo]  # the name or the dtype is unknown
    is_causal_lm: bool  # the graph has the input `input_ids` and the output `logits`

    @classmethod
    def from_inputs(cls, inputs: Iterable[InputInfo], output_names: Collection[str]) -> Self:
        """Classify `inputs`. A state input of an unknown dtype is listed as unsupported too."""
        inputs_by_name = {info.name: info for info in inputs}
        step_inputs, state_inputs, unsupported_inputs = {}, {}, {}
        for name, info in inputs_by_name.items():
            is_state = name.startswith(_STATE_PREFIXES)
            if is_state:
                output_name = _find_state_output(name, output_names)
                state_inputs[name] = StateInput(name, info.dtype, info.shape, output_name)
            if info.dtype not in _NUMPY_DTYPES or not (is_state or name in _STEP_INPUT_NAMES):
                unsupported_inputs[name] = info
            elif not is_state:
                step_inputs[name] = info
        is_causal_lm = INPUT_IDS in inputs_by_name and LOGITS in output_names
        return cls(step_inputs, state_inputs, unsupported_inputs, is_causal_lm)

    @property
    def has_cache(self) -> bool:
        return bool(self.state_inputs)

    @property
    def has_recurrent_state(self) -> bool:
        """True if a state input is recurrent or convolutional, and not a KV cache."""
        return not all(state.is_kv_cache for state in self.state_inputs.values())

    @property
    def is_merged(self) -> bool:
        """True for Optimum's merged graph, whose cached branch accepts only one new token."""
        return USE_CACHE_BRANCH in self.step_inputs

    def make_step_inputs(
        self, input_ids: NDArray[Any], past_length: int
    ) -> dict[str, NDArray[Any]]:
        """Return each step input for unpadded `input_ids` [batch, new] after `past_length`."""
        return {
            name: np.array(_make_value(info, input_ids, past_length), info.numpy_dtype, order="C")
            for name, info in self.step_inputs.items()
        }


def _find_state_output(input_name: str, output_names: Collection[str]) -> str | None:
    candidates = (
        "present" + input_name.removeprefix(prefix)
        for prefix in _STATE_PREFIXES
        if input_name.startswith(prefix)
    )
    return next((name for name in candidates if name in output_names), None)


def _make_value(info: InputInfo, input_ids: NDArray[Any], past_length: int) -> Any:
    name = info.name
    batch_size, new_length = input_ids.shape
    total_length = past_length + new_length
    if name == INPUT_IDS:
        return input_ids
    if name == ATTENTION_MASK:
        return np.ones((batch_size, total_length))
    if name == POSITION_IDS:
        # Multimodal RoPE has a leading axis of time, height and width, which are equal for text.
        leading_shape = (_MROPE_AXIS_COUNT,) if len(info.shape) == 3 else ()
        return np.tile(np.arange(past_length, total_length), (*leading_shape, batch_size, 1))
    if name == ROPE_CONTEXT_LENGTH:
        return total_length
    if name == USE_CACHE_BRANCH:
        return [past_length > 0]
    if name == ATTENTION_BIAS:
        return np.zeros((batch_size, 1, new_length, total_length))
    return 0  # NUM_LOGITS_TO_KEEP: 0 selects every position
