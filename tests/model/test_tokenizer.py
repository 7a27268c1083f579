"""The tokenizer's BOS override, digest and errors."""

import json
import shutil

import pytest
import tokenizers

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.chat_template import ChatTemplate
from tests.support.environment import edit_json
from tests.support.tokenizer_files import (
    BOS_ID,
    EOS_ID,
    VOCABULARY_SIZE,
    load_tokenizer,
    write_tokenizer,
)

NEW_TOKEN = {"added_tokens_decoder": {VOCABULARY_SIZE: {"content": "<tool>"}}}


@pytest.mark.parametrize("template", [None, "<s> $A"])
@pytest.mark.parametrize("add_bos_token", [..., True, False])
def test_add_bos_overrides_both_files(tmp_path, template, add_bos_token):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": add_bos_token}
    write_tokenizer(tmp_path, template=template, **settings)
    with_bos, without_bos = (load_tokenizer(tmp_path, add_bos=value) for value in (True, False))
    [ids] = without_bos.encode(["Boil"])
    assert BOS_ID not in ids and without_bos.start_id == BOS_ID
    assert list(with_bos.encode(["Boil", "<s>Boil"])) == [[BOS_ID, *ids]] * 2
    assert with_bos.digest != without_bos.digest


def test_add_bos_uses_the_model_config_if_the_tokenizer_has_no_bos(tmp_path):
    write_tokenizer(tmp_path, bos_token=None)
    with pytest.raises(GpiqaError, match="declares no BOS token; remove --add-bos"):
        load_tokenizer(tmp_path, add_bos=True)
    write_tokenizer(tmp_path, bos_token=None, files={"config.json": {"bos_token_id": 4}})
    assert load_tokenizer(tmp_path, add_bos=True).prefix == [4]


def test_class_default_missing_from_vocabulary_is_not_start_token(tmp_path):
    write_tokenizer(tmp_path, "replace", tokenizer_class="GemmaTokenizer", bos_token=...)
    assert load_tokenizer(tmp_path).start_id == EOS_ID


def test_eos_token_declared_only_in_config_is_stop_token(tmp_path):
    write_tokenizer(tmp_path, eos_token="<tool>", **NEW_TOKEN)
    assert load_tokenizer(tmp_path).stop_ids == {VOCABULARY_SIZE}


def test_digest_ignores_formatting_and_unrelated_settings(tmp_path):
    expected = load_tokenizer(write_tokenizer(tmp_path)).digest
    unrelated_settings = {"model_max_length": 7, "chat_template": "x", "add_eos_token": True}
    write_tokenizer(
        tmp_path, template="$A </s>", tokenizer_class="GPT2Tokenizer", **unrelated_settings
    )
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.save(str(tmp_path / "tokenizer.json"), pretty=False)
    assert load_tokenizer(tmp_path).digest == expected


def test_digest_is_independent_of_declaring_file(tmp_path):
    expected = load_tokenizer(write_tokenizer(tmp_path, **NEW_TOKEN)).digest
    write_tokenizer(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_tokens(["<tool>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).digest == expected


def test_digest_covers_every_setting_that_affects_ids_or_text(tmp_path):
    variants = [
        {},
        NEW_TOKEN,
        {"additional_special_tokens": ["<tool>"]},
        {"template": "<s> $A"},
        {"bos_token": "<pad>"},
        {"split_special_tokens": True},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    ]
    digests = [
        load_tokenizer(write_tokenizer(tmp_path, **settings)).digest for settings in variants
    ]
    path = write_tokenizer(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_bytes())
    fewer_merges = content["model"] | {"merges": content["model"]["merges"][:-1]}
    for change in ({"model": fewer_merges}, {"normalizer": {"type": "NFC"}}, {"decoder": None}):
        path.write_text(json.dumps(content | change), "utf-8")
        digests.append(load_tokenizer(tmp_path).digest)
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"added_tokens_decoder": {305: {"content": "<x>"}}}, "'<x>' the id 305, .* is 300"),
        ({"added_tokens_decoder": {3: {"content": "<x>"}}}, "'<x>' the id 3, .* is 300"),
        ({"added_tokens_decoder": {300: {"content": "<pad>"}}}, "'<pad>' the id 300, .* is 3"),
        ({"files": {"added_tokens.json": {"<x>": 305}}}, "added_tokens.json gives '<x>' the id"),
        ({"add_bos_token": "false"}, r"tokenizer_config.json .*got `str` - at `\$.add_bos_token"),
        ({"add_prefix_space": 1}, "add_prefix_space"),
        ({"bos_token": 1}, "bos_token"),
        ({"tokenizer_class": ["GPT2Tokenizer"]}, "tokenizer_class"),
        ({"additional_special_tokens": "<x>"}, "additional_special_tokens"),
        ({"added_tokens_decoder": ["<x>"]}, "added_tokens_decoder"),
        ({"added_tokens_decoder": {"x": {"content": "<x>"}}}, "added_tokens_decoder"),
        ({"added_tokens_decoder": {300: {"special": True}}}, "missing required field `content`"),
        ({"files": {"special_tokens_map.json": {"eos_token": 2}}}, "special_tokens_map.*eos_token"),
        ({"files": {"added_tokens.json": {"<x>": None}}}, "added_tokens.json has an invalid"),
    ],
)
def test_invalid_settings_raise_one_line_that_names_the_cause(tmp_path, settings, message):
    with pytest.raises(GpiqaError, match=message) as raised:
        load_tokenizer(write_tokenizer(tmp_path, **settings))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("template_start", ["{{ bos_token }}", ""])
def test_chat_prompt_starts_with_one_bos(model_factory, tmp_path, template_start):
    directory = shutil.copytree(model_factory.get_checkpoint("phi3"), tmp_path / "model")
    source = template_start + "[user]{{ messages[0].content }}"
    (directory / "chat_template.jinja").write_text(source, "utf-8")
    text = ChatTemplate(directory, {}).render_turn("Boil")
    assert text.startswith("<s>") == bool(template_start)
    [token_ids] = load_tokenizer(directory).encode([text])
    assert token_ids[0] == 0 and token_ids.count(0) == 1


def test_llama_class_name_keeps_byte_level_pipeline(llama, llama_copy):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": True, "legacy": False}
    edit_json(llama_copy / "tokenizer_config.json", **settings)
    tokenizer = load_tokenizer(llama_copy)
    [token_ids] = tokenizer.encode(["two eggs"])
    assert [token_ids] == list(load_tokenizer(llama).encode(["two eggs"]))
    assert tokenizer.decode(token_ids) == "two eggs"


def test_saved_truncation_and_padding_are_ignored(llama, llama_copy):
    backend = tokenizers.Tokenizer.from_file(str(llama_copy / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=32)
    backend.save(str(llama_copy / "tokenizer.json"))
    texts = ["egg " * 50, "Boil the egg"]
    assert list(load_tokenizer(llama_copy).encode(texts)) == list(
        load_tokenizer(llama).encode(texts)
    )
