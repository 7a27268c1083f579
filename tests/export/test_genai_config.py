"""Exports run in onnxruntime-genai, and their genai_config.json does not affect gpiqa."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
from gpiqa_export.genai_config import write_genai_config

from gpiqa_ort.engine.interface import GenerationRequest, Prompt, SamplingParams
from gpiqa_ort.engine.loading import load_engine
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.graph.storage import load_graph
from gpiqa_ort.model.config import read_config
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.session import ORT_VERSION
from tests.integration.test_model_matrix import PACKED_ARCHITECTURES
from tests.support.environment import ROOT, edit_json, require_overlay, run_command
from tests.support.model_factory import VOCABULARY

# The second prompt contains EOS, as a chat template's does. Both outgrow the sliding windows.
PROMPTS = [[0, 300, 411], [0, *range(270, 290), 1, 500, 501]]
NEW_TOKENS = 16


def read_genai_config(directory):
    return json.loads((directory / "genai_config.json").read_bytes())


def regenerate_config(directory, graph=None):
    (directory / "genai_config.json").unlink()
    graph = graph or load_graph(directory / "model.onnx").graph
    return write_genai_config(graph, VOCABULARY, directory)


def generate_with_gpiqa(directory, prompts=PROMPTS, new_tokens=NEW_TOKENS):
    model = open_graph(directory / "model.onnx")
    engine = load_engine(model, RuntimeOptions(engine="plain").resolve_defaults()).engine
    request = GenerationRequest(
        [Prompt(np.array(token_ids, np.int32), new_tokens, (0,)) for token_ids in prompts],
        SamplingParams(temperature=0),
        model.load_tokenizer().stop_ids,
    )
    completions = dict(item for batch in engine.generate(request) for item in batch.items())
    return [list(completions[index].tokens) for index in range(len(prompts))]


def run_in_overlay(*arguments, **options):
    environment = {"PYTHONPATH": require_overlay("genai")}
    return run_command([sys.executable, *arguments], env=environment, **options).stdout


def test_greedy_replies_equal_those_of_gpiqa(model_factory, llama, llama_copy, export_model):
    directories = [model_factory.get_export(name) for name in [*PACKED_ARCHITECTURES, "bloom"]]
    directories += [
        model_factory.get_export(*arguments)
        for arguments in [
            ("llama", "fp16"),
            ("bloom", "fp16"),
            ("llama", "int8"),
            ("gpt2", "int4"),
            ("llama", "int4", "calibrated"),
            ("llama", "int8", "nearest", "fp16"),
        ]
    ]
    directories.append(export_model(model_factory.get_optimum_export("llama"), "int8"))
    if ORT_VERSION >= (1, 32):
        directories += [
            export_model(model_factory.get_genai_export(name), "int8")
            for name in ("gemma2", "lfm2")
        ]
    # A stop token that only the tokenizer declares.
    stop_id = generate_with_gpiqa(llama)[0][5]
    vocabulary = json.loads((llama / "tokenizer.json").read_bytes())["model"]["vocab"]
    stop_token = next(token for token, token_id in vocabulary.items() if token_id == stop_id)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit_json(llama_copy / name, eos_token=stop_token)
    regenerate_config(llama_copy)
    directories.append(llama_copy)

    jobs = [
        {"directory": str(directory), "prompts": PROMPTS, "new_tokens": NEW_TOKENS}
        for directory in directories
    ]
    results = json.loads(
        run_in_overlay(ROOT / "tests/export/genai_generate.py", input=json.dumps(jobs))
    )
    for directory, completions in zip(directories, results, strict=True):
        assert completions == generate_with_gpiqa(directory), directory.name
    assert len(results[0][0]) == NEW_TOKENS and len(results[-1][0]) <= 5


def test_documented_examples_generate_the_reply_of_gpiqa(model_factory, tmp_path):
    directory = model_factory.get_export("llama", "int4")
    (tmp_path / "smol-int4").symlink_to(directory)
    tokenizer = open_graph(directory / "model.onnx").load_tokenizer()
    page = (ROOT / "docs/deployment.md").read_text("utf-8")
    genai_example, runtime_example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example, prompt, new_tokens, expression in [
        (
            genai_example,
            "<s>[user]\nHow do I boil an egg?</s>\n[assistant]\n",
            64,
            "generator.get_sequence(0).tolist()",
        ),
        (runtime_example, "To boil an egg, first", 32, "token_ids"),
    ]:
        stdout = run_in_overlay("-c", f"{example}print({expression})", cwd=tmp_path)
        [prompt_ids] = tokenizer.encode([prompt])
        expected = prompt_ids + generate_with_gpiqa(directory, [prompt_ids], new_tokens)[0]
        assert json.loads(stdout.splitlines()[-1])[: len(expected)] == expected


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"max_position_embeddings": None},
        {"max_position_embeddings": 100, "rope_scaling": {"rope_type": "dynamic", "factor": 2}},
        {"bos_token_id": None, "eos_token_id": [7, VOCABULARY], "pad_token_id": -1},
    ],
)
def test_generated_config_does_not_change_the_model_config(llama_copy, changes):
    edit_json(llama_copy / "config.json", **changes)
    config_after_edit = read_config(llama_copy)
    assert regenerate_config(llama_copy) is None
    config_after_export, genai = read_config(llama_copy), read_genai_config(llama_copy)["model"]
    (llama_copy / "genai_config.json").unlink()
    expected = read_config(llama_copy)
    assert config_after_edit == config_after_export == expected
    assert genai["context_length"] == expected.context_limit
    assert {genai["pad_token_id"], *genai["eos_token_id"]} <= set(range(VOCABULARY))
    assert None not in genai.values()


@pytest.mark.parametrize(("name", "expected"), [("llama", True), ("bloom", False)])
def test_kv_buffers_are_shared_only_with_fused_attention(model_factory, name, expected):
    search = read_genai_config(model_factory.get_export(name))["search"]
    assert search["past_present_share_buffer"] is expected


def test_config_beside_a_checkpoint_is_ignored(model_factory, llama, export_model, tmp_path):
    checkpoint = shutil.copytree(model_factory.get_checkpoint("llama"), tmp_path / "checkpoint")
    edit_json(checkpoint / "genai_config.json", model={"context_length": 8, "eos_token_id": 9})
    directory = export_model(checkpoint)
    assert read_genai_config(directory) == read_genai_config(llama)
    assert generate_with_gpiqa(directory) == generate_with_gpiqa(llama)


def test_generated_config_of_a_source_is_generated_again(llama_copy, export_model):
    edit_json(llama_copy / "config.json", eos_token_id=5)
    assert read_genai_config(export_model(llama_copy))["model"]["eos_token_id"] == [1, 5]


def test_graph_without_a_kv_cache_gets_a_warning_and_no_config(model_factory, export_model, caplog):
    directory = export_model(model_factory.get_optimum_export("llama", cache=False))
    assert not (directory / "genai_config.json").exists()
    assert "onnxruntime-genai cannot run this export" in caplog.text
    assert "no KV cache" in caplog.text


@pytest.mark.parametrize(
    ("old_name", "new_name", "reason"),
    [
        ("attention_mask", "attention_bias", "the input 'attention_bias'"),
        ("past_key_values.1.key", "past.1.conv", "KV cache of one shape"),
    ],
)
def test_unsupported_input_gives_a_reason_and_no_config(llama_copy, old_name, new_name, reason):
    graph = load_graph(llama_copy / "model.onnx").graph
    next(value for value in graph.inputs if value.name == old_name).name = new_name
    assert reason in regenerate_config(llama_copy, graph)
    assert not (llama_copy / "genai_config.json").exists()
