"""Naive baseline: one ONNX Runtime forward pass per choice, with log-softmax in NumPy."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.model.config import read_config

model_directory, data, thread_count = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = thread_count
session = onnxruntime.InferenceSession(model_directory / "model.onnx", options)
tokenizer = tokenizers.Tokenizer.from_file(str(model_directory / "tokenizer.json"))
shapes = {value.name: value.shape for value in session.get_inputs()}
head_size = read_config(model_directory).head_size
empty_kv_cache = {
    name: np.zeros((1, shape[1], 0, head_size), np.float32)
    for name, shape in shapes.items()
    if "past" in name
}


def score_solution(prompt, solution):
    """Return the log-prob of `solution` per UTF-8 byte."""
    prompt_length = len(tokenizer.encode(prompt.rstrip()))
    token_ids = tokenizer.encode(f"{prompt} {solution}").ids
    input_ids = np.array([token_ids[:-1]])
    inputs = {
        "input_ids": input_ids,
        "attention_mask": np.ones_like(input_ids),
        "position_ids": np.arange(input_ids.size)[None],
    }
    inputs = {name: array for name, array in inputs.items() if name in shapes}
    logits = session.run(["logits"], empty_kv_cache | inputs)[0][0, prompt_length - 1 :]
    logits = logits - logits.max(-1, keepdims=True)
    token_logits = logits[range(len(logits)), token_ids[prompt_length:]]
    return (token_logits - np.log(np.exp(logits).sum(-1))).sum() / len(solution.encode())


items = load_items(data, Selection()).items
is_correct = [
    np.argmax([score_solution(item.prompt, text) for text in item.solutions]) == item.label
    for item in items
]
print(f"accuracy: {100 * np.mean(is_correct):.1f}")
