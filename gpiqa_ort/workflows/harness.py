"""The engines as an lm-eval model. Importing this module registers it as `gpiqa`."""

import dataclasses
import functools
import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.benchmark.overlap import TextHashes
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, require_at_least
from gpiqa_ort.common.iterables import group_by
from gpiqa_ort.engine.interface import (
    GenerationRequest,
    Prompt,
    Request,
    RequestGroup,
    SamplingParams,
    Score,
    TokenIds,
)
from gpiqa_ort.engine.loading import load_engine
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation.completion import ScoringRequest, encode_requests, make_non_finite_error
from gpiqa_ort.evaluation.prompted import fit_prompt
from gpiqa_ort.inputs.models import ModelResolver
from gpiqa_ort.model.chat_template import ChatTemplate
from gpiqa_ort.model.directory import CALIBRATION_HASHES
from gpiqa_ort.model.tokenizer_config import read_tokenizer_config
from gpiqa_ort.options.commands import HarnessKwargs
from gpiqa_ort.options.definition import expand_options
from gpiqa_ort.options.model import ModelKwargs

_GENERATION_KEYS = {"max_gen_toks", "until", "do_sample", "temperature", "top_p", "top_k"}
logger = logging.getLogger(__name__)


@register_model("gpiqa")
class GpiqaLM(LM):  # type: ignore[misc]
    @expand_options
    def __init__(  # type: ignore[misc]  # three of the options are also positional parameters
        self,
        pretrained: str,
        precision: str | None = None,
        onnx_file: str | None = None,
        bundled: str | None = None,
        seed: int = 0,
        batch_size: object = None,  # lm-eval always passes these three; the engines ignore them
        max_batch_size: object = None,
        device: object = None,
        *,
        add_bos_token: bool | None = None,
        max_length: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        trust_remote_code: object = None,  # ignored: code in a model directory is never run
        **options: Unpack[HarnessKwargs],
    ) -> None:
        """`options` are the model and runtime options of `gpiqa run`.

        `tokenizer` and the other keyword-only parameters behave as in lm-eval's HFLM.
        """
        super().__init__()
        _require_type("tokenizer", options["tokenizer"], str, os.PathLike)
        _require_type("add_bos_token", add_bos_token, bool)
        _require_type("enable_thinking", enable_thinking, bool)
        _require_type("think_end_token", think_end_token, str, int)
        _require_type("max_length", max_length, int)
        require_at_least("max_length", max_length or None, 2)
        if enable_thinking and think_end_token is None:
            raise GpiqaError("enable_thinking=True needs think_end_token, such as </think>")
        if isinstance(think_end_token, str) and think_end_token.isdecimal():
            think_end_token = int(think_end_token)
        self._enable_thinking, self._think_end_token = enable_thinking, think_end_token
        self._seed, self._truncates_prompts = seed, bool(max_length)

        model_options = ModelKwargs(
            precision=precision, onnx_file=onnx_file, bundled=bundled, add_bos=add_bos_token
        )
        resolver = ModelResolver({**options, **model_options})
        model = resolver.select_model(resolver.resolve_source(pretrained))
        named_tokens = read_tokenizer_config(model.tokenizer_directory).named_tokens
        if add_bos_token and "bos_token" not in named_tokens:
            model = dataclasses.replace(model, add_bos=None)  # HFLM adds nothing in this case
        self._config = model.config
        if max_length:  # an explicit limit permits truncation
            self._config = dataclasses.replace(
                model.config, context_limit=max_length, overflow_reason=None
            )
            if model.config.context_is_assumed:
                model = dataclasses.replace(model, config=self._config)
        self._model, self._tokenizer = model, model.load_tokenizer()
        self._engine = load_engine(model, RuntimeOptions(options).resolve_defaults()).engine
        self.max_length = self._config.context_limit

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        if self._enable_thinking:
            raise GpiqaError("enable_thinking=True is for generation tasks only; remove it")
        indices_by_context = group_by(range(len(requests)), lambda index: requests[index].args[0])
        scoring_requests = [
            ScoringRequest(
                context, [requests[index].args[1] for index in indices], _format_excerpt(context)
            )
            for context, indices in indices_by_context.items()
        ]
        encoded_groups = encode_requests(scoring_requests, self._tokenizer, self._config)
        scores = self._score_groups(
            [group.requests for group in encoded_groups], list(indices_by_context)
        )
        results = {
            index: (score.logprob, score.is_greedy)
            for indices, group_scores in zip(indices_by_context.values(), scores, strict=True)
            for index, score in zip(indices, group_scores, strict=True)
        }
        return self._cache_results("loglikelihood", requests, results)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        texts = [request.args[0] for request in requests]
        start_id, request_indices, groups = self._tokenizer.require_start_id(), [], []
        for index, token_ids in enumerate(self._tokenizer.encode(texts)):
            for window in get_rolling_token_windows(token_ids, start_id, self.max_length, 1):
                context, continuation = make_disjoint_window(window)
                groups.append([Request(np.array(context + continuation, np.int32), len(context))])
                request_indices.append(index)
        scores = self._score_groups(groups, [texts[index] for index in request_indices])
        totals = dict.fromkeys(range(len(requests)), 0.0)
        for index, [score] in zip(request_indices, scores, strict=True):
            totals[index] += score.logprob
        return self._cache_results("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        indices_by_settings = group_by(
            range(len(requests)), lambda index: repr(requests[index].args[1])
        )
        results: dict[int, str] = {}
        for indices in indices_by_settings.values():
            contexts = [requests[index].args[0] for index in indices]
            texts = self._generate_texts(contexts, requests[indices[0]].args[1])
            results.update(zip(indices, texts, strict=True))
        return self._cache_results("generate_until", requests, results)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return self._template.render(chat_history)
        return self._template.render_continuation(chat_history)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template not in {"", "default"}:
            raise GpiqaError(
                f"gpiqa applies only the default chat template, not {chat_template!r}; "
                "give --apply_chat_template no value"
            )
        return self._template.source if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval's cache key for rendered prompts, so it covers the template and its inputs."""
        try:
            template_inputs = [self._template.source, self._template.variables]
        except GpiqaError:  # without a usable template, no prompt is rendered
            template_inputs = []
        return compute_json_digest([self._tokenizer.digest, *template_inputs])

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        thinking = self._enable_thinking
        variables = {} if thinking is None else {"enable_thinking": thinking}
        # As in HFLM, one value of enable_thinking serves models with and without that variable.
        return ChatTemplate(self._model.tokenizer_directory, variables, allow_unused=True)

    def _require_valid_input(self, tokens: TokenIds, position_count: int, text: str) -> None:
        self._tokenizer.require_in_vocabulary(
            tokens, self._engine.vocabulary_size, _format_excerpt(text)
        )
        if position_count > (context_limit := self._model.config.context_limit):
            raise GpiqaError(
                f"{_format_excerpt(text)} needs {position_count:,} tokens of context, and the "
                f"model has {context_limit:,}; lower max_length to that or remove it"
            )

    def _score_groups(
        self, groups: Sequence[RequestGroup], texts: Sequence[str]
    ) -> list[list[Score]]:
        """`texts` identifies each group in error messages."""
        for group, text in zip(groups, texts, strict=True):
            for request in group:
                self._require_valid_input(request.tokens, len(request.tokens) - 1, text)
        scores: dict[int, list[Score]] = {}
        for batch in self._engine.score(groups):
            scores |= batch
        for index, text in enumerate(texts):
            if not all(math.isfinite(score.logprob) for score in scores[index]):
                raise make_non_finite_error(_format_excerpt(text))
        return [scores[index] for index in range(len(groups))]

    def _encode_prompts(self, contexts: list[str], max_new_tokens: int) -> list[Prompt]:
        require_at_least("max_gen_toks", max_new_tokens, 1)
        max_prompt_length = self.max_length - max_new_tokens
        if self._truncates_prompts and max_prompt_length < 1:
            raise GpiqaError(
                f"max_length ({self.max_length:,}) must exceed max_gen_toks ({max_new_tokens:,}); "
                "change one of them"
            )
        prompts, repeat_counts = [], Counter[str]()
        for context, encoded in zip(contexts, self._tokenizer.encode(contexts), strict=True):
            repeat_counts[context] += 1  # a task may request several samples of one prompt
            seed = (self._seed, int(compute_json_digest(context), 16), repeat_counts[context])
            token_ids = encoded or [self._tokenizer.require_start_id()]
            if self._truncates_prompts:
                token_ids = token_ids[-max_prompt_length:]
            prompt = fit_prompt(token_ids, max_new_tokens, self._config, seed)
            position_count = len(prompt.tokens) + prompt.max_new_tokens
            self._require_valid_input(prompt.tokens, position_count, context)
            prompts.append(prompt)
        return prompts

    def _generate_texts(self, contexts: list[str], raw_settings: dict[str, Any]) -> list[str]:
        settings = normalize_gen_kwargs(
            {key: value for key, value in raw_settings.items() if value is not None}
        )
        if unknown := settings.keys() - _GENERATION_KEYS:
            raise GpiqaError(f"the task sets {min(unknown)}, which gpiqa's sampler does not have")
        stop_strings = [text for text in settings["until"] if text]
        prompts = self._encode_prompts(contexts, settings["max_gen_toks"])
        suffix_length = 2 + max((len(text.encode()) for text in stop_strings), default=0)

        def has_stop_string(tokens: list[int]) -> bool:
            suffix = self._tokenizer.decode(tokens[-suffix_length:], skip_special=False)
            return any(text in suffix for text in stop_strings)

        request = GenerationRequest(
            prompts, _create_sampling_params(settings), self._tokenizer.stop_ids, has_stop_string
        )
        texts = [""] * len(prompts)
        for completions in self._engine.generate(request):
            for index, completion in completions.items():
                if completion.finish_reason == "nan":
                    raise make_non_finite_error(_format_excerpt(contexts[index]))
                texts[index] = self._decode_completion(completion.tokens, stop_strings)
        return texts

    def _decode_completion(self, tokens: list[int], stop_strings: list[str]) -> str:
        """Return the text after the last `think_end_token` and before the first stop string."""
        think_end = self._think_end_token
        if not isinstance(think_end, int):
            text = self._tokenizer.decode(tokens)
            return str(postprocess_generated_text(text, stop_strings, think_end))
        start = max(
            (index + 1 for index, token_id in enumerate(tokens) if token_id == think_end), default=0
        )
        text = self._tokenizer.decode(tokens[start:]).lstrip()
        return str(postprocess_generated_text(text, stop_strings, None))

    def _cache_results(
        self, request_type: str, requests: list[Instance], results: dict[int, Any]
    ) -> list[Any]:
        """Pass each result to lm-eval's response cache, and return them in request order."""
        self._warn_of_calibrated_items(requests)
        for index, request in enumerate(requests):
            self.cache_hook.add_partial(request_type, request.args, results[index])
        return [results[index] for index in range(len(requests))]

    def _warn_of_calibrated_items(self, requests: list[Instance]) -> None:
        if not (path := self._model.root / CALIBRATION_HASHES).is_file():
            return
        hashes = TextHashes.from_file(path)
        for task, task_requests in group_by(
            requests, lambda request: request.task_name or ""
        ).items():
            items = list(dict.fromkeys(itertools.chain(*map(_convert_to_items, task_requests))))
            if calibrated_ids := {item.id for item in hashes.find_items(items)}:
                logger.warning(
                    "the model was calibrated on %d of the %d items%s, so its results on those are "
                    "optimistic; export it again with other --calibration text",
                    len(calibrated_ids),
                    len({item.id for item in items}),
                    f" of {task}" if task else "",
                )


def _convert_to_items(request: Instance) -> list[Item]:
    """Return the texts of `request` as items, whose `id` identifies its document.

    The document's own fields are included, because a task's template can hide a short one.
    """
    context, continuation = request.args[0], request.args[-1]
    pairs = [(context, continuation if request.request_type == "loglikelihood" else "")]
    pairs += [(value, "") for value in (request.doc or {}).values() if isinstance(value, str)]
    document_id = context if request.doc_id is None else str(request.doc_id)
    return [
        Item("", "", 0, document_id, prompt, (text or " ",), 0, "text") for prompt, text in pairs
    ]


def _format_excerpt(text: str) -> str:
    return repr(text[-60:])


def _create_sampling_params(settings: dict[str, Any]) -> SamplingParams:
    if not settings["do_sample"]:
        return SamplingParams()
    temperature, top_p = float(settings.get("temperature", 1)), float(settings.get("top_p", 1))
    require_at_least("temperature", temperature, 0)
    if not 0 < top_p <= 1:
        raise GpiqaError(f"top_p must be above 0 and at most 1; got {top_p!r}")
    top_k = max(int(settings.get("top_k", 0)), 0)  # -1 also means no limit
    return SamplingParams(temperature, top_p, top_k)


def _require_type(name: str, value: object, *types: type) -> None:
    if value is not None and not isinstance(value, types):
        expected = " or ".join(expected_type.__name__ for expected_type in types)
        raise GpiqaError(f"{name} must be of type {expected}; got {value!r}")
