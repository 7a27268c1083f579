"""Reduces logits to log-probs or tokens on the logits' device."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpiqa_ort.engine import logits_graphs
from gpiqa_ort.engine.folding import BUCKET_COUNT, create_sign_table, get_sign_offsets, hash_uint32
from gpiqa_ort.engine.interface import Distributions, SamplingParams, TokenScores
from gpiqa_ort.engine.logits_graphs import LogitsFormat
from gpiqa_ort.model.decoder import OrtValue, get_element_type, run_with_io_binding
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import Session, open_text_session

# Nearly every nucleus is smaller, and CUDA sorts more than 4,096 values one row at a time.
_PARTIAL_SORT_COUNT = 2048
_Outputs = dict[str, NDArray[Any]]


class LogitsReducer:
    """A row is an index into logits that are flattened to [positions, vocabulary]."""

    def __init__(self, provider: Provider, thread_count: int = 1) -> None:
        # A provider without device memory returns its outputs in host memory.
        self._provider = provider if provider.device[0] != "cpu" else Provider()
        self._thread_count = thread_count
        self._get_session = functools.cache(self._create_session)

    def score_targets(
        self,
        logits: OrtValue,
        rows: NDArray[Any],
        target_ids: NDArray[Any],
        context_keys: NDArray[np.uint32] | None = None,
        reduces_all_rows: bool = False,
    ) -> TokenScores:
        """Score each target at its row. With `context_keys`, compute the distributions as well.

        `reduces_all_rows` saves a copy of the logits, which is faster if most rows have a target.
        """
        *leading_shape, vocabulary_size = logits.shape()
        row_count = int(np.prod(leading_shape)) if reduces_all_rows else len(rows)
        indices = rows.astype(np.int64) if reduces_all_rows else np.arange(row_count)
        inputs = {"target_indices": indices * vocabulary_size + target_ids}
        if context_keys is not None:
            inputs["sign_table"] = create_sign_table(-(-vocabulary_size // BUCKET_COUNT))
            inputs["sign_offsets"] = np.zeros((row_count, 1, 1), np.int64)
            inputs["sign_offsets"][indices, 0, 0] = get_sign_offsets(hash_uint32(context_keys))
        outputs = self._run_graph(
            (logits_graphs.create_scoring_graph, context_keys is not None),
            logits,
            None if reduces_all_rows else rows,
            inputs,
        )
        distributions = None
        if context_keys is not None:
            top_token_ids = outputs["top_token_id"][indices, 0].astype(np.int32)
            distributions = Distributions(outputs["fold"][indices, 0], top_token_ids)
        logprobs = outputs["target_logprob"].astype(np.float64)
        logprobs[_find_invalid_rows(outputs)[indices]] = np.nan
        is_greedy = outputs["target_logit"] == outputs["max_logit"][indices, 0]
        return TokenScores(logprobs, is_greedy, distributions)

    def sample_token(self, logits: OrtValue, sampling: SamplingParams, uniform: float) -> int:
        """Sample from the last row of `logits`. Return -1 if that row is not finite."""
        return int(self.sample_tokens(logits, np.array([-1]), sampling, np.array([uniform]))[0])

    def sample_tokens(
        self,
        logits: OrtValue,
        rows: NDArray[Any] | None,
        sampling: SamplingParams,
        uniforms: NDArray[np.float64],
    ) -> NDArray[np.int64]:
        """Sample a token from each of `rows`, or from every row; -1 for one that is not finite."""
        vocabulary_size = logits.shape()[-1]

        def run_sampler(sorted_count: int, rows: Any, uniforms: NDArray[np.float64]) -> _Outputs:
            graph = (logits_graphs.create_sampling_graph, sampling, sorted_count)
            return self._run_graph(graph, logits, rows, {"uniforms": uniforms[:, None]})

        if sampling.temperature:
            has_top_k = 0 < sampling.top_k < vocabulary_size
            sorted_count = sampling.top_k if has_top_k else _PARTIAL_SORT_COUNT
            outputs = run_sampler(min(sorted_count, vocabulary_size), rows, uniforms)
        else:
            outputs = self._run_graph((logits_graphs.create_greedy_graph,), logits, rows, {})
        token_ids = outputs["token_id"][:, 0].copy()
        if len(indices := np.flatnonzero(outputs.get("is_incomplete", []))):
            retry_rows = indices if rows is None else rows[indices]
            retry_outputs = run_sampler(vocabulary_size, retry_rows, uniforms[indices])
            token_ids[indices] = retry_outputs["token_id"][:, 0]
        return np.where(_find_invalid_rows(outputs), -1, token_ids)

    def release_memory(self) -> None:
        """Close the sessions, whose arenas keep the memory of the largest logits so far."""
        self._get_session.cache_clear()

    def _create_session(
        self, logits_format: LogitsFormat, create_graph: Callable[..., str], *arguments: Hashable
    ) -> Session:
        graph = create_graph(logits_format, *arguments)
        return open_text_session(graph, self._provider, self._thread_count)

    def _run_graph(
        self, graph: tuple[Any, ...], logits: OrtValue, rows: Any, inputs: dict[str, Any]
    ) -> _Outputs:
        """`graph` is a function of logits_graphs.py, followed by its arguments after the first."""
        shape, element_type = logits.shape(), get_element_type(logits.data_type())
        logits_format = LogitsFormat(element_type, len(shape), shape[-1], rows is not None)
        session = self._get_session(logits_format, *graph)
        inputs = {"logits": logits, **inputs}
        if rows is not None:
            inputs["rows"] = rows.astype(np.int64)
        output_devices = {output.name: ("cpu", 0) for output in session.get_outputs()}
        values = run_with_io_binding(session, inputs, output_devices)
        return {name: value.numpy() for name, value in zip(output_devices, values, strict=True)}


def _find_invalid_rows(outputs: _Outputs) -> NDArray[np.bool_]:
    is_invalid: NDArray[np.bool_] = np.isnan(outputs["logit_sum"]) | ~np.isfinite(
        outputs["max_logit"]
    )
    return is_invalid[:, 0]
