"""The prompted format: generate a reply through the chat template and extract its answer."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpiqa_ort.benchmark.answers import extract_answer_official, extract_answer_robust
from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.benchmark.prompts import format_user_message
from gpiqa_ort.engine.interface import (
    Completion,
    CompletionStream,
    Engine,
    GenerationRequest,
    Prompt,
    SamplingParams,
    Throughput,
)
from gpiqa_ort.evaluation.completion import make_non_finite_error
from gpiqa_ort.evaluation.records import Record, create_record
from gpiqa_ort.evaluation.settings import Generation
from gpiqa_ort.model.chat_template import ChatTemplate
from gpiqa_ort.model.config import ModelConfig
from gpiqa_ort.model.tokenizer import Tokenizer

PartialReplies = dict[str, list[int]]  # item digest -> token ids of its unfinished reply


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    prompt: Prompt
    is_truncated: bool
    opens_reasoning: bool  # the chat template ends with an open reasoning tag


def fit_prompt(
    token_ids: list[int], max_new_tokens: int, config: ModelConfig, seed: tuple[int, ...]
) -> Prompt:
    """Return a Prompt whose `max_new_tokens` is capped by the remaining context.

    `token_ids` is left-truncated only if it fills the context by itself.
    """
    description = f"a prompt with up to {max_new_tokens:,} new tokens (--max-new-tokens)"
    config.require_truncatable(len(token_ids) + max_new_tokens, description)
    context_limit = config.context_limit
    if len(token_ids) >= context_limit:
        token_ids = token_ids[-(context_limit - min(max_new_tokens, context_limit // 2)) :]
    return Prompt(
        np.array(token_ids, np.int32), min(max_new_tokens, context_limit - len(token_ids)), seed
    )


class PromptedEvaluator:
    """Generates a reply to each of `items` and converts it to a Record."""

    def __init__(
        self,
        items: Sequence[Item],
        engine: Engine,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        config: ModelConfig,
        generation: Generation,
        throughput: Throughput,
    ) -> None:
        self._items, self._tokenizer, self._generation = items, tokenizer, generation
        self._encoded_prompts: list[EncodedPrompt] = []
        texts, texts_copy = itertools.tee(
            template.render_turn(format_user_message(item)) for item in items
        )
        for item, token_ids, text in zip(items, tokenizer.encode(texts), texts_copy, strict=True):
            seed = (generation.seed, int(item.digest, 16))
            prompt = fit_prompt(token_ids, generation.max_new_tokens, config, seed)
            tokenizer.require_in_vocabulary(prompt.tokens, engine.vocabulary_size, item)
            opens_reasoning = text.rstrip().endswith("<think>")
            self._encoded_prompts.append(
                EncodedPrompt(prompt, len(prompt.tokens) < len(token_ids), opens_reasoning)
            )
        self._prompts = [encoded.prompt for encoded in self._encoded_prompts]
        self._engine, self._throughput = engine, throughput
        self._stream: CompletionStream | None = None

    def run(self, partial_replies: PartialReplies) -> Iterator[list[Record]]:
        """Yield the records that each engine step completes, which may be an empty list."""
        resumable_outputs = {
            index: tokens
            for index, item in enumerate(self._items if partial_replies else ())
            if (tokens := partial_replies.get(item.digest))
            and len(tokens) < self._prompts[index].max_new_tokens
            and 0 <= min(tokens) <= max(tokens) < self._engine.vocabulary_size
        }
        generation = self._generation
        request = GenerationRequest(
            self._prompts,
            SamplingParams(generation.temperature, generation.top_p, generation.top_k),
            stop_ids=() if generation.ignore_eos else self._tokenizer.stop_ids,
            partial_outputs=resumable_outputs,
        )
        self._stream = self._engine.generate(request, self._throughput)
        for completions in self._stream:
            yield [
                self._create_record(index, completion) for index, completion in completions.items()
            ]

    def get_partial_replies(self) -> PartialReplies:
        partial_outputs = self._stream.get_partial_outputs() if self._stream else {}
        return {self._items[index].digest: tokens for index, tokens in partial_outputs.items()}

    def _create_record(self, index: int, completion: Completion) -> Record:
        item, encoded = self._items[index], self._encoded_prompts[index]
        if completion.finish_reason == "nan":
            raise make_non_finite_error(item)
        response, choice_count = self._tokenizer.decode(completion.tokens), len(item.solutions)
        # Robust extraction needs the reasoning tags, which may be special tokens.
        response_with_tags = self._tokenizer.decode(completion.tokens, skip_special=False)
        robust_input = response_with_tags if "think>" in response_with_tags else response
        return create_record(
            item,
            extract_answer_official(response, choice_count),
            response=response,
            new_tokens=len(completion.tokens),
            stop=completion.finish_reason,
            careful_prediction=extract_answer_robust(
                robust_input, choice_count, encoded.opens_reasoning
            ),
            cut=encoded.is_truncated,
            short_of_room=encoded.prompt.max_new_tokens < self._generation.max_new_tokens,
        )
