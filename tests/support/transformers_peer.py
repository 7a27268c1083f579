"""The jobs of `make test-gpu` in transformers, at float16 in large length-sorted batches.

Usage: transformers_peer.py CHECKPOINT ITEMS.jsonl NEW_TOKENS. With 0 new tokens, score the choices.
"""

import sys

import torch
import transformers

from gpiqa_ort.benchmark.prompts import format_user_message
from gpiqa_ort.benchmark.sources import Selection, load_items

SCORING_BATCH_SIZE, GENERATION_BATCH_SIZE = 256, 1024


def score_choices(model, tokenizer, items):
    prompts = [item.prompt for item in items for _ in item.solutions]
    texts = [f"{item.prompt} {solution}" for item in items for solution in item.solutions]
    starts = map(len, tokenizer(prompts).input_ids)
    requests = sorted(zip(tokenizer(texts).input_ids, starts, strict=True), key=lambda r: len(r[0]))
    for offset in range(0, len(requests), SCORING_BATCH_SIZE):
        sequences, starts = zip(*requests[offset : offset + SCORING_BATCH_SIZE], strict=True)
        batch = tokenizer.pad({"input_ids": sequences}, padding_side="right", return_tensors="pt")
        input_ids, mask = batch.to(model.device).input_ids, batch.attention_mask.bool()
        positions = torch.arange(input_ids.shape[1], device=model.device)
        is_scored = (mask & (positions >= input_ids.new_tensor(starts)[:, None]))[:, 1:]
        logits = model(input_ids[:, :-1], use_cache=False).logits[is_scored].float()
        logprobs = logits.log_softmax(-1).gather(1, input_ids[:, 1:][is_scored][:, None])
        print(logits.new_zeros(is_scored.shape).masked_scatter(is_scored, logprobs).sum(1).tolist())


def generate_replies(model, tokenizer, items, new_token_count):
    chats = [[{"role": "user", "content": format_user_message(item)}] for item in items]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    texts.sort(key=len)
    for offset in range(0, len(texts), GENERATION_BATCH_SIZE):
        batch_texts = texts[offset : offset + GENERATION_BATCH_SIZE]
        batch = tokenizer(batch_texts, padding=True, padding_side="left", return_tensors="pt")
        output = model.generate(
            input_ids=batch.input_ids.to(model.device),
            attention_mask=batch.attention_mask.to(model.device),
            do_sample=True,
            temperature=0.8,
            top_p=0.95,
            top_k=0,
            min_new_tokens=new_token_count,
            max_new_tokens=new_token_count,
        )
        print(ascii(tokenizer.batch_decode(output[:, -new_token_count:])))


@torch.inference_mode()
def main(checkpoint, items_path, new_token_count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float16)
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    items = load_items(items_path, Selection()).items
    if int(new_token_count):
        generate_replies(model, tokenizer, items, int(new_token_count))
    else:
        score_choices(model, tokenizer, items)


if __name__ == "__main__":
    main(*sys.argv[1:])
