"""The prompted format: generation settings, stop tokens, context and memory limits."""

import json

import pytest
import tokenizers
import transformers

from gpiqa_ort import GpiqaError
from gpiqa_ort.model.chat_template import ChatTemplate
from tests.support import graphs
from tests.support.environment import FOUR_CHOICES, edit_json, make_item, read_records, run_gpiqa
from tests.support.synthetic_runs import make_prompted_record, write_run

PROMPTED_OPTIONS = {"format": "prompted", "max_new_tokens": 16}


def read_responses(result):
    return [record["response"] for record in read_records(result)]


def test_correct_incorrect_unparsed_and_truncated_replies_are_counted_separately(tmp_path):
    records = [
        make_prompted_record(0, 0),
        make_prompted_record(1, 1),
        make_prompted_record(2, None, robust_prediction=1),
        make_prompted_record(3, None, "limit"),
    ]
    results = write_run(tmp_path, records)
    count_names = ("right", "wrong", "unparsed", "cut_off", "readings_differ")
    for summary in (results, results["languages"]["eng_latn"]):
        assert [summary["counts"][name] for name in count_names] == [1, 1, 2, 1, 1]
        assert (summary["accuracy"], summary["letters"]) == (25, {"A": 1, "B": 1})


def test_generation_stops_at_any_eos_id_and_answer_is_extracted(llama_copy, evaluate_model):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(llama_copy)
    token_ids = tokenizer.encode("The best answer is: B")
    graphs.write_bigram_model(
        llama_copy,
        token_ids[0],
        dict(zip([*token_ids, 106], [*token_ids[1:], 106, 8], strict=True)),
    )
    edit_json(llama_copy / "generation_config.json", eos_token_id=[1, 106])
    [record] = read_records(
        evaluate_model(llama_copy, [make_item("p", "x", "y", label=1)], **PROMPTED_OPTIONS)
    )
    assert (record["response"], record["new_tokens"]) == ("The best answer is: B", len(token_ids))
    assert (record["stop"], record["prediction"], record["correct"]) == ("eos", 1, True)


@pytest.mark.parametrize("tags_are_special", [False, True])
@pytest.mark.parametrize("template_opens_block", [False, True])
def test_answer_inside_reasoning_block_is_ignored_end_to_end(
    llama_copy, evaluate_model, template_opens_block, tags_are_special
):
    # The bigram model needs distinct tokens, so each statement is one token.
    token_texts = ["<think>", "The best answer is: A", "</think>", "The best answer is: B"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<s>": 0, "</s>": 1, "x": 2}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, special=tags_are_special and "think" in text)
            for text in token_texts
        ]
    )
    backend.save(str(llama_copy / "tokenizer.json"))
    source = "x<think>\n\n" if template_opens_block else "x"
    (llama_copy / "chat_template.jinja").write_text(source, "utf-8")
    token_ids = list(map(backend.token_to_id, token_texts))
    graphs.write_bigram_model(
        llama_copy, token_ids[0], dict(zip(token_ids, [*token_ids[1:], 1], strict=True))
    )

    def run_item(max_new_tokens):
        items = [make_item("p", "x", "y", label=1)]
        [record] = read_records(
            evaluate_model(
                llama_copy, items, **PROMPTED_OPTIONS | {"max_new_tokens": max_new_tokens}
            )
        )
        return record["stop"], record["prediction"], record.get("careful_prediction")

    assert run_item(1 if template_opens_block else 2) == ("limit", 0, None)
    assert run_item(16) == ("eos", 1, 1)


def test_special_tokens_declared_only_in_config_give_identical_replies(
    llama, llama_copy, evaluate_model
):
    edit_json(llama_copy / "tokenizer.json", added_tokens=[])
    options = PROMPTED_OPTIONS | {"temperature": 0}
    assert read_responses(evaluate_model(llama_copy, **options)) == read_responses(
        evaluate_model(llama, **options)
    )


def test_unused_template_variable_raises(llama, evaluate_model):
    with pytest.raises(GpiqaError, match="never reads the variable 'enable_thinkng'"):
        evaluate_model(llama, template_variables={"enable_thinkng": False}, **PROMPTED_OPTIONS)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_replies_depend_only_on_seed_and_item(llama, evaluate_model, engine):
    options = PROMPTED_OPTIONS | {"engine": engine}
    baseline = read_responses(evaluate_model(llama, FOUR_CHOICES, **options))
    assert len(set(baseline)) == len(baseline)
    assert (
        read_responses(evaluate_model(llama, FOUR_CHOICES, limit=1, threads=1, **options))
        == baseline[::3]
    )
    assert (
        read_responses(evaluate_model(llama, FOUR_CHOICES, languages="deu_latn", **options))
        == baseline[3:]
    )
    assert not set(read_responses(evaluate_model(llama, FOUR_CHOICES, seed=1, **options))) & set(
        baseline
    )


def test_sampling_settings_in_generation_config_are_ignored(llama, llama_copy, evaluate_model):
    edit_json(
        llama_copy / "generation_config.json", repetition_penalty=1.5, top_k=2, do_sample=True
    )
    for temperature in (0, None):
        results = [
            evaluate_model(model, temperature=temperature, **PROMPTED_OPTIONS)
            for model in (llama, llama_copy)
        ]
        assert read_responses(results[0]) == read_responses(results[1])
    generation = results[1]["generation"]
    assert (generation["temperature"], generation["top_p"], generation["top_k"]) == (0.8, 0.95, 0)


def test_template_date_is_fixed_and_variables_are_in_signature(llama_copy, tmp_path):
    (llama_copy / "chat_template.jinja").write_text(
        "{{ strftime_now('%d %b %Y') }} {{ flag is false }}", "utf-8"
    )
    assert ChatTemplate(llama_copy, {}).render_turn("hello") == "01 Jan 2025 False"
    arguments = ["--format", "prompted", "--max-new-tokens", 2, "--template-var", "flag=False"]
    output = run_gpiqa("run", llama_copy, "--data", FOUR_CHOICES, *arguments, cwd=tmp_path).stdout
    assert "template_variables {'flag': False}" in output and "template_date 2025-01-01" in output
    assert "template_variables:" in output and "decode tokens/s" in output


def test_unsafe_template_attribute_access_raises(llama_copy, evaluate_model):
    (llama_copy / "chat_template.jinja").write_text(
        "{{ cycler.__init__.__globals__.os.getpid() }}", "utf-8"
    )
    with pytest.raises(GpiqaError, match=r"chat template failed.*unsafe"):
        evaluate_model(llama_copy, **PROMPTED_OPTIONS)


def test_missing_template_error_suggests_completion_format(llama_copy, evaluate_model):
    (llama_copy / "chat_template.jinja").unlink()
    with pytest.raises(GpiqaError, match="use --format completion"):
        evaluate_model(llama_copy, **PROMPTED_OPTIONS)


def test_long_prompt_reduces_max_new_tokens_before_truncation(llama, evaluate_model):
    items = [make_item("the " * 300, "x", "y"), make_item("the " * 600, "x", "y")]
    result = evaluate_model(llama, items, format="prompted", ignore_eos=True)
    untruncated_record, truncated_record = read_records(result)
    assert (
        0 < untruncated_record["new_tokens"] < 212
        and "cut" not in untruncated_record
        and truncated_record["new_tokens"] == 256
    )
    assert [result["counts"][name] for name in ("short_of_room", "cut", "cut_off")] == [2, 1, 2]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_insufficient_memory_raises_and_writes_no_output(llama, evaluate_model, tmp_path, engine):
    with pytest.raises(GpiqaError, match="raise --memory by at least"):
        evaluate_model(llama, format="prompted", memory="50MB", engine=engine)
    assert not list(tmp_path.glob("*/*.json*"))


def test_peak_memory_stays_within_budget_at_max_sequence_length(model_factory, tmp_path):
    # The KV cache takes 66 KB per token, so 14 full-length sequences would need 470 MB.
    model = model_factory.get_export(
        "llama", num_key_value_heads=4, head_dim=256, num_hidden_layers=8
    )
    arguments = ["--format", "prompted", "--ignore-eos", "--limit", 1]
    arguments += ["--memory", "400MB", "--json"]
    result = json.loads(
        run_gpiqa("run", model, "--data", "sample", *arguments, cwd=tmp_path).stdout
    )
    assert result["timing"]["peak_memory_bytes"] <= 400e6
    assert result["timing"]["evictions"] > 0 and result["counts"]["cut_off"] == 14


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.5}, "add --format prompted"),
        (PROMPTED_OPTIONS | {"metric": "acc"}, "for the completion format"),
        (PROMPTED_OPTIONS | {"top_p": 0}, "above 0 and at most 1"),
        (PROMPTED_OPTIONS | {"temperature": float("nan")}, "at least 0"),
        (PROMPTED_OPTIONS | {"max_new_tokens": 0}, "at least 1"),
    ],
)
def test_invalid_generation_option_raises(llama, evaluate_model, options, message):
    with pytest.raises(GpiqaError, match=message):
        evaluate_model(llama, **options)


@pytest.mark.parametrize(
    ("adds_bos", "source", "expected_count"),
    [(True, "{{ bos_token }}", 1), (True, "", 1), (False, "{{ bos_token }}", 1), (False, "", 0)],
)
def test_prompt_contains_at_most_one_bos(
    llama_copy, evaluate_model, adds_bos, source, expected_count
):
    if adds_bos:
        backend = tokenizers.Tokenizer.from_file(str(llama_copy / "tokenizer.json"))
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
        backend.save(str(llama_copy / "tokenizer.json"))
    (llama_copy / "chat_template.jinja").write_text(source + "x", "utf-8")
    result = evaluate_model(
        llama_copy, [make_item("p", "x", "y")], format="prompted", max_new_tokens=1
    )
    assert result["timing"]["prefill_tokens"] == expected_count + 1
