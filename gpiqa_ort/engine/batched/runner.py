"""Generation steps on the batched engine. A slot of the KV cache holds one whole sequence."""

import heapq
from collections.abc import Sequence

import numpy as np

from gpiqa_ort.engine.batched.grid import Indices, build_decode_grid
from gpiqa_ort.engine.batched.kv_cache import KVCache
from gpiqa_ort.engine.batched.limits import round_up_to_bucket, round_up_width
from gpiqa_ort.engine.batched.model import BatchedModel, pad_to_length
from gpiqa_ort.engine.batched.sizing import BatchSizer
from gpiqa_ort.engine.interface import SamplingParams
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.engine.scheduler import UNLIMITED_TOKENS, ScheduledBatch, SequenceState
from gpiqa_ort.model.decoder import OrtValue

_REFILL_DIVISOR = 8  # slots are refilled once this fraction is free, so that prefill is batched
_MAX_PREFILL_BATCHES = 16  # in one step, which bounds the time between checkpoints


class BatchedModelRunner:
    """A ModelRunner and KVCacheManager.

    The cache is only an accelerator: a sequence without a slot is prefilled from its tokens. After
    an allocation failure, the step is therefore repeated with a smaller, empty cache.
    """

    # The runner divides the work itself, so the scheduler passes every pending token.
    max_batch_tokens = max_chunk_tokens = UNLIMITED_TOKENS

    def __init__(
        self,
        model: BatchedModel,
        reducer: LogitsReducer,
        sizer: BatchSizer,
        sampling: SamplingParams,
        cache_shape: tuple[int, int],
    ) -> None:
        """`cache_shape` is the number of slots, and the capacity of each in tokens."""
        self._model, self._reducer, self._sizer, self._sampling = model, reducer, sizer, sampling
        self.max_sequence_count, self._capacity = cache_shape
        self._running_count = self._admitted_token_count = 0
        self._clear_cache()

    def allocate(self, sequence: SequenceState) -> bool:
        free_count = self.max_sequence_count - self._running_count
        if self._admitted_token_count:
            if self._admitted_token_count >= _MAX_PREFILL_BATCHES * self._sizer.limits.max_cells:
                return False
        elif free_count < self.max_sequence_count // _REFILL_DIVISOR:
            return False
        self._running_count += 1
        self._admitted_token_count += len(sequence.tokens)
        sequence.computed_token_count = 0
        return True

    def append_slot(self, sequence: SequenceState) -> bool:
        return self._running_count <= self.max_sequence_count  # false after the cache shrinks

    def free(self, sequence: SequenceState) -> None:
        self._running_count -= 1
        if (slot := self._slots.pop(sequence.prompt_index, None)) is not None:
            heapq.heappush(self._free_slots, slot)

    def run_step(self, batch: ScheduledBatch, uniforms: dict[int, float]) -> dict[int, int]:
        self._admitted_token_count = 0
        sequences = [sequence for sequence, _ in batch]
        while True:
            with self._sizer.shrink_on_allocation_failure():
                return self._run_sequences(sequences, uniforms)
            self.max_sequence_count = max(1, self.max_sequence_count // 2)
            self._clear_cache()

    def _clear_cache(self) -> None:
        self._kv_cache: KVCache | None = None
        self._slots: dict[int, int] = {}  # by prompt index
        # A min-heap: attention runs on the slots up to the highest one in use.
        self._free_slots = list(range(self.max_sequence_count))

    def _run_sequences(
        self, sequences: list[SequenceState], uniforms: dict[int, float]
    ) -> dict[int, int]:
        model, slots = self._model, self._slots
        if self._kv_cache is None:
            token_count = self.max_sequence_count * self._capacity
            self._kv_cache = KVCache(model.layout, model.provider, token_count)
        cached = [sequence for sequence in sequences if sequence.prompt_index in slots]
        uncached = [sequence for sequence in sequences if sequence.prompt_index not in slots]
        # Decoding overwrites free slots, so it precedes prefill.
        next_tokens = self._decode(self._kv_cache, cached, uniforms) if cached else {}
        # The scheduler preempts the latest sequences, so the earliest get the slots.
        slot_count = len(self._free_slots)
        for sequence in uncached[:slot_count]:
            slots[sequence.prompt_index] = heapq.heappop(self._free_slots)
        for group in (uncached[:slot_count], uncached[slot_count:]):
            group.sort(key=lambda sequence: -len(sequence.tokens))
            while group:
                batch_size = self._sizer.get_batch_size(len(group[0].tokens))
                next_tokens |= self._prefill(self._kv_cache, group[:batch_size], uniforms)
                del group[:batch_size]
        return next_tokens

    def _decode(
        self, kv_cache: KVCache, sequences: Sequence[SequenceState], uniforms: dict[int, float]
    ) -> dict[int, int]:
        slots = [self._slots[sequence.prompt_index] for sequence in sequences]
        positions = [sequence.computed_token_count for sequence in sequences]
        slot_count = min(self.max_sequence_count, round_up_to_bucket(max(slots) + 1, 1))
        token_ids = [sequence.tokens[-1] for sequence in sequences]
        grid = build_decode_grid(token_ids, positions, slots, slot_count)
        total_length = round_up_width(max(positions) + 1, self._capacity)
        hidden_states = self._model.run_body(grid, kv_cache, self._capacity, total_length)
        return self._sample(hidden_states, np.arange(len(slots)), sequences, uniforms)

    def _prefill(
        self, kv_cache: KVCache, sequences: Sequence[SequenceState], uniforms: dict[int, float]
    ) -> dict[int, int]:
        """`sequences` starts with the longest. Either all of them have slots, or none has."""
        token_ids = [np.array(sequence.tokens, np.int32) for sequence in sequences]
        for chunk in self._model.run_prefill(token_ids, self._sizer.limits):
            last_chunk = chunk
        if sequences[0].prompt_index in self._slots:
            slots = [self._slots[sequence.prompt_index] for sequence in sequences]
            self._model.store_prefill(len(token_ids[0]), kv_cache, slots, self._capacity)
        rows = last_chunk.token_indices[:, -1]  # padding repeats the last token
        return self._sample(last_chunk.hidden_states, rows, sequences, uniforms)

    def _sample(
        self,
        hidden_states: OrtValue,
        rows: Indices,
        sequences: Sequence[SequenceState],
        uniforms: dict[int, float],
    ) -> dict[int, int]:
        prompt_indices = [sequence.prompt_index for sequence in sequences]
        row_uniforms = np.array([uniforms[index] for index in prompt_indices])
        token_ids: list[int] = []
        for part, logits in self._model.run_head(hidden_states, rows, self._sizer.limits):
            padded_uniforms = pad_to_length(row_uniforms[part], logits.shape()[-2])
            sampled = self._reducer.sample_tokens(logits, None, self._sampling, padded_uniforms)
            token_ids += sampled[: part.stop - part.start].tolist()
        return dict(zip(prompt_indices, token_ids, strict=True))
