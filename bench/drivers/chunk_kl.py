"""Scores the chunks of a `llama-perplexity --kl-divergence-base` file on stock ONNX Runtime.

With one path, saves the model's log-probs there. With two, compares the model with the log-probs in
the first, and writes exact KL and top-1 agreement to the second.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from gpiqa_ort.model.decoder import Decoder
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import create_session_options, open_model_session

chunk_path, model_directory, thread_count, reference_path, *output_paths = sys.argv[1:]
with Path(chunk_path).open("rb") as file:
    assert file.read(8) == b"_logits_"
    length, vocabulary_size, chunk_count = np.fromfile(file, np.int32, 3).tolist()
    chunks = np.fromfile(file, np.int32, chunk_count * length).reshape(chunk_count, length)
model = open_graph(Path(model_directory, "model.onnx"))
session = open_model_session(model, create_session_options(int(thread_count)), Provider())
decoder = Decoder(session, model.config, Provider())
torch.set_num_threads(1)


def compute_logprobs(chunk):
    """As in llama.cpp, the positions of the second half, except the last."""
    [logits] = decoder.compute_outputs(chunk[None, :-1].astype(np.int64), ["logits"])
    return torch.from_numpy(logits[0, length // 2 :]).log_softmax(-1)


if not output_paths:
    np.save(reference_path, torch.stack(list(map(compute_logprobs, chunks))).numpy())
    sys.exit()
kls, matches = [], []
for chunk, stored_logprobs in zip(chunks, np.load(reference_path, "r"), strict=True):
    reference, candidate = torch.tensor(stored_logprobs), compute_logprobs(chunk)
    kls += (reference.exp() * (reference - candidate)).sum(-1).tolist()
    matches += (reference.argmax(-1) == candidate.argmax(-1)).tolist()
record = {
    "kl": np.mean(kls),
    "kl_standard_error": np.std(kls, ddof=1) / np.sqrt(len(kls)),
    "top1": np.mean(matches),
    "token_count": len(kls),
}
Path(output_paths[0]).write_text(json.dumps(record), "utf-8")
