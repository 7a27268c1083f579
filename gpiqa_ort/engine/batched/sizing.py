"""The current batch limits, which shrink when an allocation fails."""

import contextlib
import logging
from collections.abc import Iterator

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.engine.batched.limits import BatchLimits, round_up_width
from gpiqa_ort.engine.batched.model import BatchedModel
from gpiqa_ort.engine.logits_reducer import LogitsReducer
from gpiqa_ort.model.session import is_allocation_failure

logger = logging.getLogger(__name__)


class BatchSizer:
    def __init__(self, model: BatchedModel, reducer: LogitsReducer, limits: BatchLimits) -> None:
        self._model, self._reducer, self.limits = model, reducer, limits

    def get_batch_size(self, max_length: int) -> int:
        """Return the number of sequences of up to `max_length` tokens in one prefill batch."""
        return self.limits.get_batch_shape(round_up_width(max_length, self._model.context_limit))[0]

    @contextlib.contextmanager
    def shrink_on_allocation_failure(self) -> Iterator[None]:
        """Suppress an allocation failure and halve the limits, so that the caller can retry."""
        try:
            yield
        except Exception as error:  # binding an input and opening a session allocate too
            if not is_allocation_failure(error):
                raise
            if self.limits.max_cells == 1:
                raise GpiqaError(
                    f"{self._model.provider.name} ran out of memory with a batch of one token; "
                    "free some memory, lower --max-new-tokens, or use a smaller export"
                ) from error
            self.limits = self.limits.halve()
            self._model.release_memory()
            self._reducer.release_memory()
            logger.info("out of memory; continuing with batches of half the size")
