"""The chat template's variables, sources and errors."""

import pytest
import transformers

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.chat_template import ChatTemplate
from tests.support.tokenizer_files import write_tokenizer


@pytest.mark.parametrize(
    "source",
    [
        "{{ flag }}",
        "{% if flag is defined %}{{ flag }}{% endif %}",
        "{% set flag = flag | default('off') %}{{ flag }}",
        "{% if flag is not defined %}{% set flag = 'off' %}{% endif %}{{ flag }}",
        "{% macro show() %}{{ flag }}{% endmacro %}{{ show() }}",
        "{% for m in messages %}{% generation %}{{ flag }}{% endgeneration %}{% endfor %}",
    ],
)
def test_referenced_variable_is_accepted(tmp_path, source):
    write_tokenizer(tmp_path, chat_template=source)
    assert ChatTemplate(tmp_path, {"flag": "on"}).render_turn("hello") == "on"


@pytest.mark.parametrize(
    "source",
    [
        "flag {# flag #} {{ 'flag' }} {{ messages.flag }}",
        "{% set flag = 'off' %}{{ flag }}",
        "{% for flag in messages %}{{ flag }}{% endfor %}",
        "{% if messages %}{% set flag = 'off' %}{% endif %}",
    ],
)
def test_unreferenced_variable_raises(tmp_path, source):
    write_tokenizer(tmp_path, chat_template=source + "{{ enable_thinking }}")
    message = r"never reads the variable 'flag' \(it reads: enable_thinking\)"
    with pytest.raises(GpiqaError, match=message):
        ChatTemplate(tmp_path, {"enable_thinking": False, "flag": "on"})


def test_reserved_variable_raises(tmp_path):
    write_tokenizer(tmp_path, chat_template="{{ add_generation_prompt }}")
    with pytest.raises(GpiqaError, match="gpiqa sets the template variable 'add_generation"):
        ChatTemplate(tmp_path, {"add_generation_prompt": False})


def test_non_utf8_template_error_names_path(tmp_path):
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_text("café {{ 1 }}", "cp1252")
    with pytest.raises(GpiqaError, match=r"chat_template\.jinja is not UTF-8"):
        ChatTemplate(tmp_path, {})


@pytest.mark.parametrize("source", [5, True, ["x"], [{"name": "default"}], {"default": 5}])
def test_invalid_template_type_error_names_key(tmp_path, source):
    with pytest.raises(GpiqaError, match=r"tokenizer_config\.json .*\$\.chat_template"):
        ChatTemplate(write_tokenizer(tmp_path, chat_template=source), {})


@pytest.mark.parametrize(
    "source",
    [
        [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "{{ eos_token }}"}],
        {"tool_use": "x", "default": "{{ eos_token }}"},
    ],
)
def test_default_named_template_is_selected(tmp_path, source):
    write_tokenizer(tmp_path, chat_template=source)
    assert ChatTemplate(tmp_path, {}).render_turn("hello") == "</s>"


def test_rendering_matches_transformers(llama_copy):
    source = (
        "{%- for m in messages %}\n  {% if loop.first %}\n{{ bos_token }}{% endif %}\n"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}\n{% endfor %}\n"
        "{% if tools is none and enable_thinking is false %}<think></think>{% endif %}\n"
    )
    (llama_copy / "chat_template.jinja").write_text(source, "utf-8")
    messages = [{"role": "user", "content": "<é> & 'ü'"}]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(llama_copy)
    expected = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert ChatTemplate(llama_copy, {"enable_thinking": False}).render(messages) == expected
    assert "<think>" in expected
