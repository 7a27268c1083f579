"""A script for the genai overlay: generates greedily for each job in the JSON on standard input."""

import json
import sys

import onnxruntime_genai as og


def generate(directory, prompts, new_tokens):
    """Return the new token ids of each of `prompts`, which are lists of token ids."""
    config = og.Config(directory)
    config.clear_providers()  # an export with fp16 activations selects CUDA
    model = og.Model(config)
    completions = []
    for prompt_ids in prompts:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=len(prompt_ids) + new_tokens)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt_ids)
        while not generator.is_done():
            generator.generate_next_token()
        completions.append(generator.get_sequence(0)[len(prompt_ids) :].tolist())
    return completions


if __name__ == "__main__":
    print(json.dumps([generate(**job) for job in json.load(sys.stdin)]))
