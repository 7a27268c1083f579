"""Context limits and type checks in `read_config`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.config import read_config

ORIGINAL_LENGTH = "original_max_position_embeddings"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}
LONG_CONTEXT = {"max_position_embeddings": 512}


def load_config_from_files(directory, **files):
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content), "utf-8")
    return read_config(directory)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("settings", "expected_limit", "expected_reason"),
    [
        ({"rope_scaling": LONGROPE, ORIGINAL_LENGTH: 64}, 64, "longrope"),
        ({"rope_parameters": LONGROPE | {ORIGINAL_LENGTH: 64}}, 64, "longrope"),
        ({"rope_parameters": LONGROPE | {ORIGINAL_LENGTH: 9}, ORIGINAL_LENGTH: 64}, 64, "longrope"),
        ({"rope_parameters": {"full_attention": LONGROPE | {ORIGINAL_LENGTH: 64}}}, 64, "longrope"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, 512, "dynamic"),
        ({"rope_scaling": {"type": "dynamic"}, "context_length": 1024}, 512, "dynamic"),
    ],
)
def test_input_longer_than_rope_threshold_raises(
    tmp_path, is_nested, settings, expected_limit, expected_reason
):
    settings = LONG_CONTEXT | settings
    config = load_config_from_files(
        tmp_path, config={"text_config": settings} if is_nested else settings
    )
    assert config.context_limit == expected_limit
    config.require_truncatable(expected_limit, "item 1")
    with pytest.raises(GpiqaError, match=f"item 1 needs {expected_limit + 1} .*{expected_reason}"):
        config.require_truncatable(expected_limit + 1, "item 1")


def test_static_scaling_keeps_the_full_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 8, ORIGINAL_LENGTH: 64}
    config = load_config_from_files(tmp_path, config=LONG_CONTEXT | {"rope_parameters": rope})
    assert (config.context_limit, config.overflow_reason) == (512, None)


def test_input_longer_than_default_limit_raises(tmp_path):
    config = load_config_from_files(
        tmp_path, config={}, tokenizer_config={"model_max_length": int(1e30)}
    )
    assert config.context_limit == 2048
    with pytest.raises(GpiqaError, match="set max_position_embeddings"):
        config.require_truncatable(2049, "item 1")


def test_integral_floats_and_null_are_accepted(tmp_path):
    settings = {"n_positions": None, "max_position_embeddings": 512.0, "eos_token_id": [2, None, 1]}
    config = load_config_from_files(tmp_path, config=settings | {"bos_token_id": -1})
    assert (config.context_limit, config.eos_ids, config.bos_id) == (512, (1, 2), None)


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("genai_config", {"model": "phi"}, "model"),
        ("genai_config", {"model": {"decoder": [1]}}, "model.decoder"),
        ("config", {"text_config": 3}, "text_config"),
        ("config", {"rope_scaling": "linear"}, "rope_scaling"),
        ("config", {"max_position_embeddings": "long"}, "max_position_embeddings"),
        ("config", {"n_head": True}, "n_head"),
        ("generation_config", {"eos_token_id": ["</s>"]}, "eos_token_id"),
        ("tokenizer_config", {"model_max_length": {}}, "model_max_length"),
    ],
)
def test_wrong_type_raises_with_the_file_and_key(tmp_path, name, content, key):
    with pytest.raises(GpiqaError, match=rf"{name}\.json has an invalid {key} "):
        load_config_from_files(tmp_path, **{name: content})


KEYS = st.sampled_from(
    [
        *("model", "decoder", "text_config", "rope_scaling", "rope_parameters", "long_factor"),
        *("type", "max_position_embeddings", ORIGINAL_LENGTH, "n_head", "n_embd", "eos_token_id"),
        "model_max_length",
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["dynamic", "", "7"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(KEYS, values, max_size=3),
    max_leaves=6,
)


@given(
    st.sampled_from(["config", "genai_config", "generation_config", "tokenizer_config"]),
    st.dictionaries(KEYS, JSON_VALUES, max_size=3),
)
def test_any_json_gives_a_valid_config_or_a_gpiqa_error(tmp_path_factory, name, content):
    try:
        config = load_config_from_files(tmp_path_factory.mktemp("config"), **{name: content})
    except GpiqaError:
        return
    assert type(config.context_limit) is int and config.context_limit > 1
    assert all(type(token_id) is int for token_id in config.eos_ids)
