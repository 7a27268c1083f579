"""Preallocated KV cache buffers, which a session reads as past and updates as present."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.graph.batching.layout import BatchedLayout
from gpiqa_ort.model.decoder import OrtValue
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import Session, open_text_session, run_bound_session

_ONNX_TYPES = {"float32": "float", "float16": "float16"}


class KVCache:
    """A zeroed buffer for each layer's keys and values: [sequences, heads, capacity, head size].

    The buffers are on the device for CUDA, whose pointers can be bound with any shape. Every other
    provider binds host memory.
    """

    def __init__(self, layout: BatchedLayout, provider: Provider, token_count: int) -> None:
        self._layout, self.token_count = layout, token_count
        self._provider = provider if provider.device[0] == "cuda" else Provider()
        size = token_count * layout.kv_head_count * layout.head_size
        self._buffers: list[Any]
        if self._provider.device[0] == "cpu":  # untouched pages take no memory
            self._buffers = [np.zeros(size, layout.cache_dtype) for _ in layout.cache_names]
            self._pointers = [array.ctypes.data for array in self._buffers]
        else:
            self._allocating_session, self._buffers = allocate_zeros(
                self._provider, layout.cache_dtype, size, len(layout.cache_names)
            )
            self._pointers = [value.data_ptr() for value in self._buffers]

    def bind_inputs(self, binding: Any, names: list[str], shape: tuple[int, ...]) -> None:
        for name, pointer in zip(names, self._pointers, strict=True):
            binding.bind_input(name, *self._provider.device, self._dtype, shape, pointer)

    def bind_in_place(self, binding: Any, shape: tuple[int, ...]) -> None:
        """Bind each buffer as both an input and an output, with the names in the layout."""
        self.bind_inputs(binding, list(self._layout.cache_names), shape)
        for name, pointer in zip(self._layout.cache_names.values(), self._pointers, strict=True):
            binding.bind_output(name, *self._provider.device, self._dtype, shape, pointer)

    def copy_sequences(
        self, source: "KVCache", width: int, slots: list[int], capacity: int
    ) -> None:
        """Copy the first sequences of `source`, of `width` positions, to the start of `slots`."""
        head_count, head_size = self._layout.kv_head_count, self._layout.head_size
        head_rows = np.array(slots)[:, None] * head_count + np.arange(head_count)
        rows: NDArray[np.int64] = head_rows.reshape(-1, 1) * capacity + np.arange(width)
        binding = self._copy_session.io_binding()
        binding.bind_cpu_input("rows", rows.reshape(-1, 1))
        update_names = [f"{name}.update" for name in self._layout.cache_names]
        source.bind_inputs(binding, update_names, (rows.size, head_size))
        self.bind_in_place(binding, (self.token_count * head_count, head_size))
        run_bound_session(self._copy_session, binding)

    @property
    def _dtype(self) -> type[np.generic]:
        return np.dtype(self._layout.cache_dtype).type

    @functools.cached_property
    def _copy_session(self) -> Session:
        tensor_type = f"{_ONNX_TYPES[self._layout.cache_dtype]}[?, ?]"
        inputs, outputs = ["int64[?, 1] rows"], []
        # ScatterND could take `rows` as they are, but CUDA logs a warning for each such node.
        nodes = [
            f"shape = Constant <value_ints = [1, {self._layout.head_size}]> ()",
            "indices = Expand (rows, shape)",
        ]
        for past, present in self._layout.cache_names.items():
            inputs += [f'{tensor_type} "{past}"', f'{tensor_type} "{past}.update"']
            outputs.append(f'{tensor_type} "{present}"')
            nodes.append(f'"{present}" = ScatterElements ("{past}", indices, "{past}.update")')
        graph = f"copy ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
        return open_text_session(graph, self._provider)


def allocate_zeros(
    provider: Provider, dtype: str, size: int, buffer_count: int
) -> tuple[Session, list[OrtValue]]:
    """Return buffers on the device, and the new session whose arena owns them.

    Releasing both returns the memory to the device, which an arena otherwise never does.
    """
    element_type = _ONNX_TYPES[dtype]
    session = open_text_session(
        f"allocate (int64[1] shape) => ({element_type}[?] zeros) "
        f"{{ zeros = ConstantOfShape <value = {element_type}[1] {{0}}> (shape) }}",
        provider.with_exact_allocation(),
    )
    buffers = []
    for _ in range(buffer_count):
        binding = session.io_binding()
        binding.bind_cpu_input("shape", np.array([size], np.int64))
        binding.bind_output("zeros", *provider.device)
        buffers += run_bound_session(session, binding)
    return session, buffers
