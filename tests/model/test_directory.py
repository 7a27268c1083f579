"""A nested graph takes no config or tokenizer from another model's directory."""

import shutil

import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.sources import open_source
from tests.support.environment import edit_json


@pytest.fixture
def nested_directory(llama, llama_copy):
    return shutil.copytree(llama, llama_copy / "nested")


def test_nested_model_ignores_an_outer_genai_config(llama_copy, nested_directory):
    (llama_copy / "genai_config.json").write_text(
        '{"model": {"context_length": 16, "eos_token_id": 7}}'
    )
    model = open_source(llama_copy, "nested")
    assert (model.name, model.config.context_limit, model.config.eos_ids) == ("nested", 512, (1,))


def test_outer_tokenizer_is_used_only_for_the_same_architecture(llama_copy, nested_directory):
    (nested_directory / "tokenizer.json").unlink()
    assert open_source(llama_copy, "nested").root == llama_copy

    edit_json(llama_copy / "config.json", model_type="gpt2", max_position_embeddings=16)
    with pytest.raises(GpiqaError, match=r"nested/tokenizer\.json is missing"):
        open_source(llama_copy, "nested")
    assert open_source(llama_copy, "nested", tokenizer=llama_copy).config.context_limit == 512
