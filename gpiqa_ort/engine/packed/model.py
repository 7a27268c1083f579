"""Sessions for the rewritten graphs: the body (decoder layers) and the head (logits)."""

import math
import mmap
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.engine.interface import SamplingParams, TokenIds
from gpiqa_ort.engine.packed.trie import Segment
from gpiqa_ort.kernels import get_kv_cache_alignment, get_library_path
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import Session, create_alternating_session_options, open_session

FloatArray = NDArray[np.float32]
_GREEDY = SamplingParams()
_NO_BLOCK_SIGNS = np.zeros((0, 0), np.float32)


class PackedModel:
    """`run_forward` and `reduce_logits` are thread-safe for disjoint slots and states."""

    def __init__(self, body_path: Path, head_path: Path, metadata: Json) -> None:
        """`metadata` is the result of `write_packed_graphs`."""
        self._body_path, self._head_path = body_path, head_path
        self._body: Session = None
        self._head: Session = None
        self._thread_count = 0
        self._lock = threading.Lock()
        # The KV cache is a float32 tensor for either dtype, so a slot has a whole number of floats.
        element_bytes = np.dtype(metadata.get("cache_dtype", "float32")).itemsize
        self.bytes_per_slot: int = 4 * math.ceil(element_bytes * metadata["floats_per_slot"] / 4)
        # Convolutions and linear attention keep one recurrent state for each sequence.
        self.bytes_per_state: int = 4 * metadata.get("floats_per_state", 0)
        self.vocabulary_size: int = metadata["vocabulary_size"]
        # A rejected draft token is undone by reusing its slot, which recurrent state can't do.
        self.supports_speculation: bool = not self.bytes_per_state
        self.processed_token_count = 0

    def add_processed_tokens(self, token_count: int) -> None:
        with self._lock:
            self.processed_token_count += token_count

    def set_thread_count(self, thread_count: int) -> None:
        """Set the sessions' number of intra-op threads. Call it before any inference."""
        if thread_count != self._thread_count:
            self._body = self._head = None  # released first, or the weights are mapped twice
            self._body = _create_session(self._body_path, thread_count)
            self._thread_count = thread_count
            self._body_input_names = {value.name for value in self._body.get_inputs()}

    def _get_head(self) -> Session:
        """Open it on first use: a new session's threads spin, which would slow the body."""
        with self._lock:
            self._head = self._head or _create_session(self._head_path, self._thread_count)
            return self._head

    def allocate_kv_cache(self, slot_count: int) -> FloatArray:
        """Return an anonymous memory map, which is page-aligned and resident only where written."""
        slot_count += -slot_count % get_kv_cache_alignment()
        return _map_floats(slot_count * self.bytes_per_slot).reshape(-1, slot_count)

    def allocate_state_cache(self, state_count: int) -> FloatArray | None:
        """Return an anonymous memory map, or None if the model has no recurrent state."""
        if not self.bytes_per_state:
            return None
        return _map_floats(state_count * self.bytes_per_state).reshape(state_count, -1)

    def run_forward(
        self,
        kv_cache: FloatArray,
        segments: Sequence[Segment],
        output_rows: Sequence[int] | NDArray[np.int32],
        use_cache: bool = True,
        state_cache: FloatArray | None = None,
    ) -> FloatArray:
        """Run the tokens of `segments`, and return the hidden states at the indices `output_rows`.

        If `use_cache` is False, both caches are scratch memory, and their content is undefined.
        """
        input_ids: list[int] = []
        slot_ranges: list[int] = []
        for segment in segments:
            input_ids += segment.tokens
            slot_ranges += segment.slot_ranges
        sizes = [(len(segment.tokens), len(segment.slot_ranges) // 2) for segment in segments]
        inputs = {
            "input_ids": np.array([input_ids], np.int64),
            "kv_cache": kv_cache if use_cache else kv_cache[None],
            "segments": np.array(sizes, np.int32),
            "slot_ranges": np.array(slot_ranges, np.int32).reshape(-1, 2),
            # Stock ops require at least one row.
            "output_rows": np.array(output_rows if len(output_rows) else [0], np.int32),
        }
        if state_cache is not None:
            inputs["state_cache"] = state_cache if use_cache else state_cache[None]
            inputs["state_segments"] = np.array(
                [(len(part.tokens), part.source_state, part.target_state) for part in segments],
                np.int32,
            )
        if "position_ids" in self._body_input_names:
            positions = [
                np.arange(len(segment.tokens), dtype=np.int64) + segment.start_position
                for segment in segments
            ]
            inputs["position_ids"] = np.concatenate(positions)[None]
        self.add_processed_tokens(len(input_ids))
        hidden_states: FloatArray = _run_session(self._body, inputs)[0]
        return hidden_states[0, : len(output_rows)]

    def reduce_logits(
        self,
        hidden_states: FloatArray,
        targets: NDArray[np.int32],
        sampling: SamplingParams = _GREEDY,
        uniforms: Sequence[float] = (),
        block_signs: FloatArray = _NO_BLOCK_SIGNS,
    ) -> tuple[NDArray[np.float64], TokenIds, FloatArray]:
        """Return the log-prob of each (row, token id) in `targets`, each row's next token, and
        the fold of each row of `block_signs`, which has all rows or none.
        """
        inputs = {
            "hidden_states": hidden_states[None],
            "targets": targets,
            "sampling_params": np.array(
                [sampling.temperature, sampling.top_p, sampling.top_k], np.float64
            ),
            "uniform_samples": np.array(uniforms, np.float64),
            "block_signs": block_signs,
        }
        logprobs, next_tokens, folds = _run_session(self._get_head(), inputs)
        return logprobs, next_tokens, folds


def _map_floats(byte_count: int) -> FloatArray:
    return np.frombuffer(mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY), np.float32)


def _create_session(graph_path: Path, thread_count: int) -> Session:
    options = create_alternating_session_options(thread_count)
    options.register_custom_ops_library(str(get_library_path()))
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return open_session(graph_path, options, Provider())


def _run_session(session: Session, inputs: dict[str, Any]) -> Any:
    try:
        return session.run(None, inputs)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise GpiqaError(
            f"the packed engine failed ({get_first_line(error)}); try --engine plain"
        ) from error
