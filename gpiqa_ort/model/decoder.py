"""Forward passes of a decoder graph from any exporter. The outputs stay on the device."""

from typing import Any

import msgspec
import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.model.config import ModelConfig
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import Session, run_bound_session
from gpiqa_ort.model.signature import LOGITS, POSITION_IDS, DecoderSignature, InputInfo, StateInput

OrtValue = Any


class DecoderCache(msgspec.Struct, frozen=True):
    """The value of each state input after `length` tokens."""

    values: list[OrtValue]
    length: int


def run_with_io_binding(
    session: Session, inputs: dict[str, Any], output_devices: dict[str, tuple[str, int]]
) -> Any:
    """Run `session` on arrays or OrtValues, and return an OrtValue on each of `output_devices`."""
    binding = session.io_binding()
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            binding.bind_cpu_input(name, value)
        else:
            binding.bind_ortvalue_input(name, value)
    for name, device in output_devices.items():
        binding.bind_output(name, *device)
    return run_bound_session(session, binding)


class Decoder:
    def __init__(self, session: Session, config: ModelConfig, provider: Provider) -> None:
        self._session = session
        self._signature = signature = _read_signature(session)
        states = signature.state_inputs.values()
        self._empty_state_shapes = [_get_empty_shape(state, config) for state in states]
        output_names = [LOGITS, *(str(state.output_name) for state in states)]
        self._output_devices = dict.fromkeys(output_names, provider.device)
        self.has_cache = signature.has_cache

        logits, cache = self.forward(np.zeros((1, 2), np.int64))
        self.supports_chunked_prefill = signature.has_cache and self._accepts_chunk(cache)
        self.can_truncate_cache = (
            self.supports_chunked_prefill and not signature.has_recurrent_state
        )
        self.vocabulary_size: int = logits.shape()[-1]
        self.last_logits_only = len(logits.shape()) == 2 or logits.shape()[1] == 1
        cache_bytes = sum(value.tensor_size_in_bytes() for value in cache.values)
        self.cache_bytes_per_token = cache_bytes // cache.length

    def forward(
        self, input_ids: NDArray[Any], past: DecoderCache | None = None
    ) -> tuple[OrtValue, DecoderCache]:
        """Return the logits of `input_ids` [batch, new] after `past`, and the extended cache.

        Right padding is left unmasked. Causal attention hides it, and providers differ in how
        GroupQueryAttention treats masked trailing positions.
        """
        inputs = self._make_inputs(input_ids, past)
        logits, *present = run_with_io_binding(self._session, inputs, self._output_devices)
        return logits, DecoderCache(present, (past.length if past else 0) + input_ids.shape[1])

    def compute_outputs(
        self, input_ids: NDArray[Any], output_names: list[str]
    ) -> list[NDArray[Any]]:
        """Return the graph outputs `output_names` for `input_ids`, with an empty cache."""
        return list(self._session.run(output_names, self._make_inputs(input_ids, None)))

    def truncate_cache(self, cache: DecoderCache, length: int) -> DecoderCache:
        """Return a copy of the first `length` positions of a KV cache in host memory."""
        arrays = (value.numpy()[:, :, :length].copy() for value in cache.values)
        return DecoderCache(list(map(ort.OrtValue.ortvalue_from_numpy, arrays)), length)

    def _accepts_chunk(self, past: DecoderCache) -> bool:
        """Return whether one forward pass can add several tokens to `past`."""
        if self._signature.is_merged:
            return False
        # The mask that onnxruntime-genai's builder writes for MultiHeadAttention cannot.
        is_genai = self._session.get_modelmeta().producer_name == "onnxruntime-genai"
        if is_genai and POSITION_IDS in self._signature.step_inputs:
            try:
                self.forward(np.zeros((1, 2), np.int64), past)
            except GpiqaError:
                return False
        return True

    def _make_inputs(self, input_ids: NDArray[Any], past: DecoderCache | None) -> dict[str, Any]:
        states = self._signature.state_inputs
        inputs = self._signature.make_step_inputs(input_ids, past.length if past else 0)
        if past:
            inputs.update(zip(states, past.values, strict=True))
        else:
            for state, shape in zip(states.values(), self._empty_state_shapes, strict=True):
                inputs[state.name] = np.zeros((len(input_ids), *shape), state.numpy_dtype)
        return inputs


def _read_signature(session: Session) -> DecoderSignature:
    inputs = (
        InputInfo(value.name, get_element_type(value.type), tuple(value.shape))
        for value in session.get_inputs()
    )
    output_names = {value.name for value in session.get_outputs()}
    signature = DecoderSignature.from_inputs(inputs, output_names)
    if not signature.is_causal_lm:
        raise GpiqaError(
            "the graph needs an input 'input_ids' and an output 'logits'; export it for "
            "text generation"
        )
    if unsupported := next(iter(signature.unsupported_inputs.values()), None):
        raise GpiqaError(
            f"the graph has an unsupported input {unsupported.name!r} ({unsupported.dtype}); "
            "export the text decoder alone, with `gpiqa export`"
        )
    return signature


def get_element_type(tensor_type: str) -> str:
    """Return "float" for the ONNX Runtime type string "tensor(float)"."""
    return tensor_type.removeprefix("tensor(").removesuffix(")")


def _get_empty_shape(state: StateInput, config: ModelConfig) -> tuple[int, ...]:
    shape = state.get_shape(0, config.head_size)
    if state.output_name is None or shape is None:
        raise GpiqaError(
            f"the graph's input {state.name!r} has no matching output or an unknown shape "
            f"{list(state.shape)}; put the model's config.json or genai_config.json beside it"
        )
    return shape
