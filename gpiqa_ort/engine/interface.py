"""The inputs, outputs and methods that all engines share."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.common.errors import GpiqaError

TokenIds = NDArray[np.int32]
StopCondition = Callable[[list[int]], bool]  # takes the tokens generated so far


@dataclass(frozen=True, slots=True)
class Request:
    """A request to score `tokens[start:]` given `tokens[:start]`. `start` is at least 1."""

    tokens: TokenIds
    start: int


RequestGroup = Sequence[Request]  # the choices of one item, which usually share a prefix


@dataclass(frozen=True, slots=True)
class Distributions:
    """Summaries of next-token distributions, with a row for each scored token."""

    folds: NDArray[np.float32]  # see folding.py
    top_token_ids: TokenIds

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> "Distributions":
        return Distributions(self.folds[rows], self.top_token_ids[rows])

    @staticmethod
    def concatenate(parts: Sequence["Distributions"]) -> "Distributions":
        return Distributions(
            np.concatenate([part.folds for part in parts]),
            np.concatenate([part.top_token_ids for part in parts]),
        )


@dataclass(frozen=True, slots=True)
class Score:
    logprob: float  # in nats; not finite if the logits were not finite
    is_greedy: bool  # every scored token was the argmax
    distributions: Distributions | None = None  # set if `with_distributions` was given


@dataclass(frozen=True, slots=True)
class TokenScores:
    """The results for a sequence of scored tokens."""

    logprobs: NDArray[np.float64]
    is_greedy: NDArray[np.bool_]
    distributions: Distributions | None

    def __getitem__(self, rows: slice) -> "TokenScores":
        distributions = self.distributions[rows] if self.distributions else None
        return TokenScores(self.logprobs[rows], self.is_greedy[rows], distributions)

    @staticmethod
    def concatenate(parts: Sequence["TokenScores"]) -> "TokenScores":
        distributions = [part.distributions for part in parts if part.distributions]
        return TokenScores(
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.is_greedy for part in parts]),
            Distributions.concatenate(distributions) if distributions else None,
        )

    def compute_total(self) -> Score:
        return Score(float(self.logprobs.sum()), bool(self.is_greedy.all()), self.distributions)


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 selects greedy decoding
    top_p: float = 1.0
    top_k: int = 0  # 0 disables the top-k filter


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: TokenIds
    max_new_tokens: int
    seed: tuple[int, ...]  # seeds the random generator of this prompt alone


@dataclass(frozen=True)
class GenerationRequest:
    """`partial_outputs` maps a prompt index to generated tokens from which to resume."""

    prompts: Sequence[Prompt]
    sampling: SamplingParams
    stop_ids: Collection[int] = ()
    stop_condition: StopCondition | None = None
    partial_outputs: Mapping[int, list[int]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Completion:
    tokens: list[int]  # excludes the stop token
    finish_reason: Literal["eos", "limit", "text", "nan"]


@dataclass
class Throughput:
    """Generation counters. The field names are keys of results.json."""

    prefill_tokens: int = 0
    decode_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    evictions: int = 0  # the number of preemptions

    def add_step(self, prefill_tokens: int, decode_tokens: int, seconds: float) -> None:
        """Split `seconds` between prefill and decoding in proportion to their token counts."""
        self.prefill_tokens += prefill_tokens
        self.decode_tokens += decode_tokens
        self.prefill_seconds += seconds * prefill_tokens / (prefill_tokens + decode_tokens)
        self.decode_seconds += seconds * decode_tokens / (prefill_tokens + decode_tokens)


class CompletionStream(Protocol):
    def __iter__(self) -> Iterator[dict[int, Completion]]:
        """After each step, yield the completions that it finished, by prompt index."""

    def get_partial_outputs(self) -> dict[int, list[int]]:
        """Return the tokens generated for each unfinished prompt, by prompt index."""


class Engine(Protocol):
    name: str
    vocabulary_size: int

    @property
    def processed_token_count(self) -> int: ...

    def score(
        self, groups: Sequence[RequestGroup], with_distributions: bool = False
    ) -> Iterator[dict[int, list[Score]]]:
        """Yield the scores of each finished batch by group index, in any order."""

    def generate(
        self, request: GenerationRequest, throughput: Throughput | None = None
    ) -> CompletionStream:
        """Return a stream that generates as it is iterated and adds each step to `throughput`.

        Raise InsufficientMemoryError if the longest sequence exceeds the memory budget.
        """


class InsufficientMemoryError(GpiqaError):
    def __init__(self, token_count: int, missing_bytes: int) -> None:
        super().__init__(
            f"the memory budget can't hold one sequence of {token_count:,} tokens; raise --memory "
            f"by at least {missing_bytes // 10**6 + 1} MB, or lower --max-new-tokens"
        )


def sum_token_scores(requests: Sequence[Request], token_scores: TokenScores) -> list[Score]:
    """Return the score of each request from the concatenated values of their scored tokens."""
    ends = np.cumsum([len(request.tokens) - request.start for request in requests]).tolist()
    return [
        token_scores[start:end].compute_total() for start, end in itertools.pairwise([0, *ends])
    ]


def get_common_prefix_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    is_mismatch = first[:length] != second[:length]
    index = int(is_mismatch.argmax())
    return index if is_mismatch[index] else length
