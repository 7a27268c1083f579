"""Reference results from transformers: one unpadded sequence at a time, with no KV cache."""

import functools
import json
import sys

import numpy as np
import torch
import transformers

from gpiqa_ort.benchmark.prompts import format_user_message
from gpiqa_ort.benchmark.sources import Selection, load_items
from tests.support import save_checkpoints
from tests.support.environment import (
    FOUR_CHOICES,
    TWO_CHOICES,
    read_records,
    require_overlay,
    run_command,
)


@functools.cache
def load_reference_model(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager"
    )
    return model.eval(), transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)


@torch.no_grad()
def compute_logprob(checkpoint, token_ids, start):
    logits = (
        load_reference_model(checkpoint)[0](torch.tensor([token_ids[:-1]]), use_cache=False)
        .logits[0]
        .double()
    )
    return float(
        logits.log_softmax(-1)[range(start - 1, len(token_ids) - 1), token_ids[start:]].sum()
    )


def encode_choices(tokenizer, data=TWO_CHOICES):
    """Return (token ids, index of the first scored token) for each solution of each item."""

    def encode_choice(prompt, solution):
        context, sequence = (
            tokenizer.encode(prompt.rstrip()),
            tokenizer.encode(f"{prompt} {solution}"),
        )
        while sequence[: len(context)] != context:  # a token spans the prompt boundary
            context.pop()
        if not context:
            context, sequence = [tokenizer.bos_token_id], [tokenizer.bos_token_id, *sequence]
        return sequence, len(context)

    items = load_items(data, Selection()).items
    return [[encode_choice(item.prompt, solution) for solution in item.solutions] for item in items]


@functools.cache
def compute_logprobs(checkpoint, data=TWO_CHOICES):
    items = encode_choices(load_reference_model(checkpoint)[1], data)
    return [[compute_logprob(checkpoint, *choice) for choice in choices] for choices in items]


def run_transformers_5(jobs, directory):
    """Run `jobs` of tests/support/save_checkpoints.py in one subprocess."""
    job_file = directory / "jobs.json"
    job_file.write_text(json.dumps(jobs, default=str), "utf-8")
    run_command(
        [sys.executable, save_checkpoints.__file__, job_file],
        env={"PYTHONPATH": require_overlay("genai")},
    )


@torch.no_grad()
def generate_greedy_replies(checkpoint, items, new_tokens):
    """Return (text, token count) of the greedy completion of each item."""
    model, tokenizer = load_reference_model(checkpoint)
    completions = []
    for item in items:
        messages = [{"role": "user", "content": format_user_message(item)}]
        token_ids = torch.tensor(
            [tokenizer.apply_chat_template(messages, add_generation_prompt=True)]
        )
        output = model.generate(
            token_ids,
            attention_mask=torch.ones_like(token_ids),
            do_sample=False,
            max_new_tokens=new_tokens,
        )
        completion_ids = [
            token_id
            for token_id in output[0, token_ids.shape[1] :].tolist()
            if token_id != tokenizer.eos_token_id
        ]
        text = tokenizer.decode(
            completion_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        completions.append((text, len(completion_ids)))
    return completions


def assert_same_scores(actual, expected):
    # Sums of 100 or more tokens accumulate float32 rounding error.
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=2e-6)


def assert_same_replies(
    evaluate_model, model, checkpoint, data=FOUR_CHOICES, new_tokens=12, **options
):
    greedy_options = {"format": "prompted", "temperature": 0, "max_new_tokens": new_tokens}
    result = evaluate_model(model, data, limit=2, **greedy_options, **options)
    completions = [(record["response"], record["new_tokens"]) for record in read_records(result)]
    items = load_items(data, Selection(limit=2)).items
    assert completions == generate_greedy_replies(checkpoint, items, new_tokens)
