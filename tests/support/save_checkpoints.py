"""Run with transformers 5: saves checkpoints and computes reference log-probs.

The argument is a JSON file with a list of jobs. `build_model` also runs with 4.57.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers


def build_model(model_type, settings, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weights in model.parameters():
            if weights.ndim == 1:  # norms and biases are initialized to 1 and 0, which masks bugs
                weights += 0.2 * torch.randn_like(weights)
    return model


@torch.no_grad()
def compute_token_logprobs(model, token_ids):
    logits = model(torch.tensor([token_ids[:-1]]), use_cache=False).logits[0].double()
    return logits.log_softmax(-1)[range(len(token_ids) - 1), token_ids[1:]].numpy()


def run_job(directory, sequences, model_type=None, settings=None, source=None):
    """Build the checkpoint in `directory`, or save `source` there, or use the existing one."""
    load_model = transformers.AutoModelForCausalLM.from_pretrained
    if model_type:
        build_model(model_type, settings).save_pretrained(directory)
    if source:
        load_model(source).save_pretrained(directory)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(directory)
    if sequences:
        model = load_model(directory, dtype=torch.float32, attn_implementation="eager").eval()
        logprobs = [compute_token_logprobs(model, token_ids) for token_ids in sequences]
        np.savez(Path(directory, "reference.npz"), *logprobs)


if __name__ == "__main__":
    assert int(transformers.__version__.split(".")[0]) >= 5
    for job in json.loads(Path(sys.argv[1]).read_bytes()):
        print(job["directory"], flush=True)
        run_job(**job)
