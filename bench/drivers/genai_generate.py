"""Generates greedy completions with onnxruntime-genai, in static batches."""

import json
import sys
from pathlib import Path

import onnxruntime_genai as genai

model_directory, prompt_file, max_new_tokens, batch_size = sys.argv[1:]
model = genai.Model(model_directory)
tokenizer = genai.Tokenizer(model)
prompts, new_token_count = sorted(json.loads(Path(prompt_file).read_bytes()), key=len), 0
for start in range(0, len(prompts), int(batch_size)):
    batch = prompts[start : start + int(batch_size)]
    token_ids = tokenizer.encode_batch(batch).as_numpy()
    parameters = genai.GeneratorParams(model)
    max_length = token_ids.shape[1] + int(max_new_tokens)
    parameters.set_search_options(do_sample=False, max_length=max_length, batch_size=len(batch))
    generator = genai.Generator(model, parameters)
    generator.append_tokens(token_ids)
    while not generator.is_done():
        generator.generate_next_token()
    completions = (
        generator.get_sequence(index)[token_ids.shape[1] :] for index in range(len(batch))
    )
    new_token_count += sum(
        token_id not in tokenizer.eos_token_ids
        for completion in completions
        for token_id in completion
    )
print("new tokens:", new_token_count)
