"""Calls of the body and the head. Hidden states, logits and the KV cache stay on the device."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.engine.batched.grid import Grid, Indices, build_prefill_grid
from gpiqa_ort.engine.batched.kv_cache import KVCache
from gpiqa_ort.engine.batched.limits import (
    BatchLimits,
    round_up_to_bucket,
    round_up_token_count,
    round_up_width,
)
from gpiqa_ort.engine.interface import TokenIds
from gpiqa_ort.graph.batching import layout as names
from gpiqa_ort.graph.batching.layout import BatchedLayout
from gpiqa_ort.model.decoder import OrtValue, get_element_type, run_with_io_binding
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import Session, create_shrinking_run_options, run_bound_session
from gpiqa_ort.model.signature import INPUT_IDS, LOGITS, POSITION_IDS


@dataclass(frozen=True)
class PrefillChunk:
    """The result of one call of the body, for consecutive positions of each sequence."""

    hidden_states: OrtValue
    token_indices: Indices  # [sequences, width]: the row of `hidden_states` at each position
    positions: Indices  # [width]


def pad_to_length(values: NDArray[Any], length: int) -> NDArray[Any]:
    """Repeat the first of `values` until there are `length`."""
    return np.concatenate([values, values[:1].repeat(length - len(values))])


class BatchedModel:
    def __init__(
        self,
        body: Session,
        head: Session,
        layout: BatchedLayout,
        provider: Provider,
        context_limit: int,
    ) -> None:
        self.sessions = self._body, self._head = body, head
        self.layout, self.provider, self.context_limit = layout, provider, context_limit
        self._input_dtypes = {
            value.name: get_element_type(value.type)
            for value in body.get_inputs()
            if value.name not in layout.cache_names
        }
        self._prefill_cache: KVCache | None = None
        self._next_run_options: Any = None
        self.processed_token_count = 0

    def run_prefill(
        self,
        sequences: Sequence[TokenIds],
        limits: BatchLimits,
        shares_prefix: Sequence[bool] | None = None,
    ) -> Iterator[PrefillChunk]:
        """Run one batch that `limits` allows, from position 0. Only a lone sequence is chunked."""
        max_length = max(map(len, sequences))
        width = round_up_width(max_length, self.context_limit)
        max_row_count, chunk_width = limits.get_batch_shape(width)
        row_count = min(max_row_count, round_up_to_bucket(len(sequences), 1))
        cell_count = max(limits.max_cells, width)
        if self._prefill_cache is None or self._prefill_cache.token_count < cell_count:
            self._prefill_cache = None  # released before its replacement is allocated
            self._prefill_cache = KVCache(self.layout, self.provider, cell_count)
        for start in range(0, max_length, chunk_width):
            end = min(start + chunk_width, width)
            chunks = [sequence[start:end] for sequence in sequences]
            grid = build_prefill_grid(chunks, (row_count, end - start), start, shares_prefix)
            hidden_states = self.run_body(grid, self._prefill_cache, width, end)
            token_indices = grid.token_indices[: len(sequences)]
            yield PrefillChunk(hidden_states, token_indices, np.arange(start, end))

    def store_prefill(
        self, max_length: int, kv_cache: KVCache, slots: list[int], capacity: int
    ) -> None:
        """Copy the keys and values of the last prefill's first sequences to `slots`."""
        assert self._prefill_cache is not None
        width = round_up_width(max_length, self.context_limit)
        kv_cache.copy_sequences(self._prefill_cache, width, slots, capacity)

    def release_memory(self) -> None:
        """Release the prefill cache now, and the body's spare memory after its next call."""
        self._prefill_cache = None
        self._next_run_options = create_shrinking_run_options(self.provider)

    def run_body(self, grid: Grid, kv_cache: KVCache, capacity: int, total_length: int) -> OrtValue:
        """Return the hidden states of the tokens of `grid`, and write their keys and values.

        Padding counts as tokens, because providers differ in how they treat masked positions.
        Causal attention hides it, and decoding overwrites it.
        """
        row_count, width = grid.token_indices.shape
        token_count = round_up_token_count(len(grid.token_ids))
        cell_indices = pad_to_length(grid.cell_indices, token_count)[None]
        rows, columns = np.divmod(cell_indices, width)
        inputs = {
            INPUT_IDS: pad_to_length(grid.token_ids, token_count)[None],
            POSITION_IDS: grid.past_lengths[rows] + columns,
            names.CELL_INDICES: cell_indices,
            names.TOKEN_INDICES: grid.token_indices,
            names.LAST_POSITIONS: grid.past_lengths + width - 1,
            names.TOTAL_LENGTH: total_length,
            names.QUERY_POSITIONS: grid.past_lengths[:, None] + np.arange(width),
            names.KEY_POSITIONS: np.arange(total_length),
        }
        binding = self._body.io_binding()
        binding.bind_output(names.HIDDEN_STATES, *self.provider.device)
        for name, dtype in self._input_dtypes.items():
            binding.bind_cpu_input(name, np.asarray(inputs[name], dtype))
        layout = self.layout
        kv_cache.bind_in_place(
            binding, (row_count, layout.kv_head_count, capacity, layout.head_size)
        )
        run_options, self._next_run_options = self._next_run_options, None
        hidden_states = run_bound_session(self._body, binding, run_options)[0]
        self.processed_token_count += len(grid.token_ids)
        return hidden_states

    def run_head(
        self, hidden_states: OrtValue, rows: Indices, limits: BatchLimits
    ) -> Iterator[tuple[slice, OrtValue]]:
        """Yield slices of `rows` with their logits, which are padded with extra rows."""
        bounds = [*range(0, len(rows), limits.max_logit_rows), len(rows)]
        for start, end in itertools.pairwise(bounds):
            padded_rows = pad_to_length(rows[start:end], round_up_token_count(end - start))
            inputs = {names.HIDDEN_STATES: hidden_states, names.OUTPUT_ROWS: padded_rows[None]}
            [logits] = run_with_io_binding(self._head, inputs, {LOGITS: self.provider.device})
            yield slice(start, end), logits
