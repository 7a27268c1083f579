"""Run with the genai overlay: serves build jobs, so that torch is imported only once.

Each line of stdin is a JSON job. The reply is a line on stdout, with `result` or `error`.
"""

import contextlib
import io
import json
import runpy
import sys
import traceback

import torch
import transformers

from tests.support.save_checkpoints import build_model, compute_token_logprobs, run_job


def run_builder(arguments):
    sys.argv[1:] = arguments
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def save_multimodal_checkpoint(directory, model_type, settings):
    """Save a text model with a minimal vision encoder, as the builder requires for Qwen3.5."""
    text_model = build_model(f"{model_type}_text", settings)
    vision_config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_model.config.to_dict(), vision_config=vision_config
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(directory)


def run_jobs(jobs):
    for job in jobs:
        run_job(**job)


def compute_logprobs(directory, sequences):
    """Return the log-prob of each token after the first, for each of `sequences`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager"
    )
    return [compute_token_logprobs(model.eval(), token_ids).tolist() for token_ids in sequences]


if __name__ == "__main__":
    for line in sys.stdin:
        function_name, *arguments = json.loads(line)
        log = io.StringIO()
        try:
            with contextlib.redirect_stdout(log):
                reply = {"result": globals()[function_name](*arguments)}
        except (Exception, SystemExit):
            reply = {"error": log.getvalue()[-2000:] + traceback.format_exc()}
        print(json.dumps(reply), flush=True)
