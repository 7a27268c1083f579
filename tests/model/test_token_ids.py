"""Token ids, compared with transformers 4.57 and 5 over tokenizer classes and settings."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from tests.support.environment import ROOT, require_overlay, run_command
from tests.support.tokenizer_files import BOS_ID, VOCABULARY_SIZE, load_tokenizer, write_tokenizer

TEXTS = [
    "Boil the egg",
    " two eggs",
    "the egg</s>Boil<pad>a 12 é",
    "<|im_start|>user\nBoil <|im_end|> the<|im_end|>egg",
    "a <tool> egg<tool>Boil <|endoftext|>",
]
PIPELINES = {
    "PreTrainedTokenizerFast": ["byte", "byte_prefixed", "byte_sequence", "first"],
    "GPT2Tokenizer": ["byte", "byte_prefixed"],
    "GPTNeoXTokenizer": ["byte", "byte_prefixed"],
    "Qwen2Tokenizer": ["byte_sequence"],
    "BloomTokenizerFast": ["byte_sequence"],
    "CohereTokenizerFast": ["byte_sequence"],
    "GemmaTokenizer": ["replace"],
    "LlamaTokenizerFast": ["first", "always", "never", "prepend", "byte"],
}
OPTIONAL_BOOLS = (..., True, False)  # an ellipsis omits the key
FIRST_FREE_ID = VOCABULARY_SIZE
CHAT_TOKENS = {
    FIRST_FREE_ID: {"content": "<|im_start|>", "special": True},
    FIRST_FREE_ID + 1: {"content": "<|im_end|>", "special": True},
}
# As transformers saves it, added_tokens_decoder repeats the entries of tokenizer.json.
FILE_TOKENS = {
    token_id: {"content": text, "special": True, "normalized": False}
    for token_id, text in enumerate(["<s>", "</s>", "<unk>", "<pad>", "<|endoftext|>"])
}


def declare_tokens(tokens):
    return {"added_tokens_decoder": FILE_TOKENS | tokens}


TOKEN_DECLARATIONS = {
    "decoder": declare_tokens(CHAT_TOKENS),
    "decoder_flags": declare_tokens(
        {
            FIRST_FREE_ID: {"content": "<|im_end|>", "lstrip": True, "rstrip": True},
            FIRST_FREE_ID + 1: {"content": "<tool>", "single_word": True, "normalized": False},
        }
    ),
    "decoder_overrides_flags": declare_tokens({3: FILE_TOKENS[3] | {"single_word": True}}),
    "decoder_names_eos": declare_tokens({FIRST_FREE_ID: {"content": "<|im_end|>"}})
    | {"eos_token": "<|im_end|>"},
    "decoder_hides_older_files": declare_tokens(CHAT_TOKENS)
    | {
        "files": {
            "added_tokens.json": {"<tool>": FIRST_FREE_ID + 2},
            "special_tokens_map.json": {"sep_token": "<tool>"},
        }
    },
    "added_tokens_file": {
        "additional_special_tokens": ["<|im_end|>"],
        "files": {"added_tokens.json": {"<|im_end|>": FIRST_FREE_ID + 1, "<tool>": FIRST_FREE_ID}},
    },
    "additional": {"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]},
    "extra": {"extra_special_tokens": {"tool_token": "<tool>"}},
    "named": {"sep_token": "<tool>", "eos_token": "<|im_end|>"},
    "named_with_flags": {
        "sep_token": {"__type": "AddedToken", "content": "<tool>", "lstrip": True, "rstrip": True}
    },
    "token_map": {
        "files": {
            "special_tokens_map.json": {
                "eos_token": {"content": "<|im_end|>", "lstrip": True, "normalized": False},
                "additional_special_tokens": ["<|im_start|>"],
            }
        }
    },
    "split_special_tokens": declare_tokens(CHAT_TOKENS) | {"split_special_tokens": True},
}


def iter_cases():
    """Yield the name of a group of cases and the arguments of `write_tokenizer`."""
    for name, pipelines in PIPELINES.items():
        base_settings = {"tokenizer_class": name, "pipeline": pipelines[0], "unk_token": "<unk>"}
        base_settings |= {"pad_token": "<pad>"}
        templates = (None, "<s> $A", "<s> $A </s>")
        for template, add_bos, add_eos in itertools.product(templates, OPTIONAL_BOOLS, (..., True)):
            settings = {"template": template, "add_bos_token": add_bos, "add_eos_token": add_eos}
            yield "bos", base_settings | settings
        legacy_values = OPTIONAL_BOOLS if name.startswith("Llama") else (...,)
        for pipeline, prefix, legacy in itertools.product(pipelines, OPTIONAL_BOOLS, legacy_values):
            yield (
                "space",
                base_settings
                | {"pipeline": pipeline, "add_prefix_space": prefix, "legacy": legacy},
            )
        for declaration_name, declaration in TOKEN_DECLARATIONS.items():
            yield declaration_name, base_settings | declaration
    for model_type, pipeline in (
        ("gpt2", "byte_prefixed"),
        ("gpt_neox", "byte"),
        ("gemma", "replace"),
    ):
        settings = {"tokenizer_class": ..., "files": {"config.json": {"model_type": model_type}}}
        settings |= {"pipeline": pipeline, "template": "<s> $A"}
        yield "bos", settings | {"add_bos_token": False}
        yield "space", settings


CASES = list(iter_cases())


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    """For each case: its group, settings and directory, and the results of 4.57 and of 5."""
    root = tmp_path_factory.mktemp("tokenizers")
    directories = [
        write_tokenizer(root / str(index), **settings) for index, (_, settings) in enumerate(CASES)
    ]
    command = [
        sys.executable,
        "-P",
        ROOT / "tests/support/transformers_ids.py",
        root,
        json.dumps(TEXTS),
    ]

    def run_transformers(python_path):
        environment = {"PYTHONPATH": python_path, "USE_TORCH": 0, "HF_HUB_OFFLINE": 1}
        return json.loads(run_command(command, env=environment).stdout)

    with ThreadPoolExecutor() as executor:
        v4_result, v5_result = executor.map(run_transformers, ["", require_overlay("genai")])
    assert v4_result["version"].startswith("4.57.") and v5_result["version"].startswith("5.")
    return [
        (
            *case,
            directory,
            v4_result["results"][directory.name],
            v5_result["results"][directory.name],
        )
        for case, directory in zip(CASES, directories, strict=True)
    ]


def select_cases(matrix, group):
    cases = [case[1:] for case in matrix if case[0] == group]
    assert len(cases) >= len(PIPELINES)
    return cases


def encode_without_prefix(tokenizer):
    return [ids[len(tokenizer.prefix) :] for ids in tokenizer.encode(TEXTS)]


def encode_with_file_only(directory):
    backend = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    return [backend.encode(text, add_special_tokens=False).ids for text in TEXTS]


def test_bos_matches_transformers_or_falls_back_to_setting_then_file(matrix):
    disagreement_count = 0
    for settings, directory, v4_result, v5_result in select_cases(matrix, "bos"):
        expected = v4_result["prefix"]
        if v5_result["prefix"] != expected:
            disagreement_count += 1
            add_bos = settings["add_bos_token"]
            expected = [BOS_ID] * (bool(settings["template"]) if add_bos is ... else add_bos)
        # The comparison of whole encodings also shows that EOS is never appended.
        [ids] = load_tokenizer(directory).encode(TEXTS[:1])
        assert ids == expected + v4_result["ids"][0], settings
    assert disagreement_count


def test_prefix_space_matches_transformers_or_falls_back_to_file(matrix):
    override_count = 0
    for settings, directory, v4_result, v5_result in select_cases(matrix, "space"):
        file_ids = encode_with_file_only(directory)
        if "error" in v4_result:  # 4.57 converts tokenizer.model again, which needs sentencepiece
            assert settings["tokenizer_class"] == "LlamaTokenizerFast", v4_result
            pipeline, legacy = settings["pipeline"], settings["legacy"]
            keeps_file = settings["add_prefix_space"] and (
                (legacy is ... and pipeline != "never")
                or (legacy is True and pipeline == "prepend")
            )
            expected = file_ids if keeps_file else v5_result["ids"]
        else:
            expected = v4_result["ids"] if v4_result["ids"] == v5_result["ids"] else file_ids
        override_count += expected != file_ids
        tokenizer = load_tokenizer(directory)
        assert encode_without_prefix(tokenizer) == expected, settings
        if expected == v5_result["ids"]:
            assert tokenizer.decode(expected[0]) == v5_result["decoded"][0], settings
    assert override_count


@pytest.mark.parametrize("declaration_name", TOKEN_DECLARATIONS)
def test_declared_tokens_encode_and_decode_as_in_transformers(matrix, declaration_name):
    agreement_count = 0
    for settings, directory, v4_result, v5_result in select_cases(matrix, declaration_name):
        agreement_count += v4_result["ids"] == v5_result["ids"]
        tokenizer = load_tokenizer(directory)
        # 4.57 adds the tokens to the pipeline of tokenizer.json; 5 may replace that pipeline.
        assert encode_without_prefix(tokenizer) == v4_result["ids"], settings
        assert v4_result["ids"] != encode_with_file_only(directory), settings
        assert list(map(tokenizer.decode, v4_result["ids"])) == v4_result["decoded"], settings
    assert agreement_count >= len(PIPELINES) // 2
