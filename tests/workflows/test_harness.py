"""`GpiqaLM` against lm-eval's own tasks and its HFLM backend."""

import json
import shutil

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import apply_template

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.answers import extract_answer_official
from gpiqa_ort.benchmark.overlap import TextHashes
from gpiqa_ort.benchmark.prompts import format_user_message
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.model.directory import CALIBRATION_HASHES
from gpiqa_ort.workflows.harness import GpiqaLM
from tests.support.environment import FOUR_CHOICES, TWO_CHOICES, edit_json, make_item
from tests.support.harness import read_task_template, run_lm_eval
from tests.support.oracle import assert_same_scores

GREEDY = {"max_gen_toks": 12, "do_sample": False, "until": []}
QUESTION = [{"role": "user", "content": "Q"}]
THINKING_TEMPLATE = "Q{% if enable_thinking is false %}<think></think>{% endif %}"


def send_requests(model, request_type, *arguments):
    requests = [Instance(request_type, {}, argument, 0) for argument in arguments]
    return getattr(model, request_type)(requests)


def load_hflm(checkpoint, **options):
    return HFLM(str(checkpoint), device="cpu", dtype="float32", **options)


def get_logprobs(model, *pairs):
    return [logprob for logprob, _ in send_requests(model, "loglikelihood", *pairs)]


@pytest.mark.parametrize(
    ("split", "data"), [("nonparallel", TWO_CHOICES), ("parallel", FOUR_CHOICES)]
)
def test_prompts_and_answer_extraction_match_lm_eval(split, data):
    from lm_eval.filters.extraction import RegexFilter

    template = read_task_template(f"{split}_generation")
    items = load_items(data, Selection()).items
    for item in items:
        assert format_user_message(item) == apply_template(
            template["doc_to_text"], make_item(item.prompt, *item.solutions)
        )
    regex_filter = template["filter_list"][0]["filter"][0]
    responses = [
        "The best answer is: D",
        "Answer: C, no, the Final Answer B",
        r"\boxed{A}",
        "the answer",
        "B",
    ]
    [expected] = RegexFilter(regex_filter["regex_pattern"], regex_filter["group_select"]).apply(
        [responses], [{}]
    )
    actual = [extract_answer_official(response, len(items[0].solutions)) for response in responses]
    assert ["[invalid]" if choice is None else "ABCD"[choice] for choice in actual] == expected


def test_every_request_type_matches_hflm(model_factory, llama):
    model, reference = GpiqaLM(str(llama)), load_hflm(model_factory.get_checkpoint("llama"))

    def send_to_both(request_type, *arguments):
        return [send_requests(backend, request_type, *arguments) for backend in (model, reference)]

    settings = {"max_gen_toks": 12, "do_sample": False, "until": []}
    [response], expected = send_to_both("generate_until", ("The best", settings))
    assert [response] == expected
    stop_string = next(letter for letter in response[2:] if letter.isascii() and letter.isalpha())
    actual, expected = send_to_both(
        "generate_until", ("The best", settings | {"until": [stop_string]}), ("Ice", settings)
    )
    assert actual == expected and len(actual[0]) < len(response)

    actual, expected = send_to_both(
        "loglikelihood",
        ("The ice ", "melts"),
        ("", "Ice"),
        ("The ice ", "burns up"),
        ("x " * 600, " y"),
    )
    assert_same_scores([logprob for logprob, _ in actual], [logprob for logprob, _ in expected])
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]
    assert_same_scores(
        *send_to_both("loglikelihood_rolling", ("Ice melts.",), ("the answer is ice, " * 150,))
    )
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A:"}]
    for history, add_generation_prompt in ((messages[:1], True), (messages, False)):
        assert model.apply_chat_template(
            history, add_generation_prompt
        ) == reference.apply_chat_template(history, add_generation_prompt)


def test_lm_eval_command_matches_a_converted_run(llama, evaluate_model, tmp_path):
    items = [
        make_item(item.prompt, *item.solutions, label=item.label)
        for item in load_items("sample", Selection()).items
    ]
    lines = [
        "prompt\tsolution0\tsolution1\tlabel",
        *("\t".join(map(str, item.values())) for item in items),
    ]
    (data := tmp_path / "nonparallel_eng_latn.tsv").write_text("\n".join(lines), "utf-8")
    expected = run_lm_eval(llama, [data], tmp_path)
    converted = gpiqa_ort.convert(
        evaluate_model(llama, data)["folder"], tmp_path / "converted.json"
    )
    assert json.loads((tmp_path / "converted.json").read_bytes()) == converted
    [(task, actual)] = converted["results"].items()
    assert task == "global_piqa_nonparallel_cloze_eng_latn" and len(actual) == 7
    assert actual == pytest.approx({key: expected[task][key] for key in actual})
    assert (
        next(iter(gpiqa_ort.convert(evaluate_model(llama, FOUR_CHOICES)["folder"])["results"]))
        == "gpiqa_custom_cloze_deu_latn"
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True},
        {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False},
        {"bos_token": None},
    ],
)
def test_add_bos_token_and_tokenizer_match_hflm(model_factory, llama, tmp_path, settings):
    checkpoint = model_factory.get_checkpoint("llama")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(checkpoint / name, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    scores = {}
    for add_bos_token in (None, True, False):
        options = {"tokenizer": str(tmp_path), "add_bos_token": add_bos_token}
        scores[add_bos_token], expected = (
            get_logprobs(model, ("The ice", " melts"), ("", "Ice"))
            for model in (GpiqaLM(str(llama), **options), load_hflm(checkpoint, **options))
        )
        assert_same_scores(scores[add_bos_token], expected)
    assert (scores[True] != scores[False]) == ("bos_token" not in settings)


def test_max_length_matches_hflm(model_factory, llama):
    actual = GpiqaLM(str(llama), max_length=24)
    expected = load_hflm(model_factory.get_checkpoint("llama"), max_length=24)
    for text in ("the answer is ice, " * 10, "the" + " the" * 17):
        assert_same_scores(*(get_logprobs(model, (text, " y")) for model in (actual, expected)))
        assert_same_scores(
            *(
                send_requests(model, "loglikelihood_rolling", (text,))
                for model in (actual, expected)
            )
        )
        request = ("generate_until", (text, GREEDY))
        assert send_requests(actual, *request) == send_requests(expected, *request)
    with pytest.raises(GpiqaError, match=r"max_length \(24\) must exceed max_gen_toks \(24\)"):
        send_requests(actual, "generate_until", ("x", {"max_gen_toks": 24}))


def test_max_length_above_the_context_raises_only_for_a_request_that_exceeds_it(llama):
    model, pair = GpiqaLM(str(llama), max_length=4096), ("The ice", " melts")
    assert get_logprobs(model, pair) == get_logprobs(GpiqaLM(str(llama)), pair)
    with pytest.raises(GpiqaError, match="the model has 512; lower max_length"):
        get_logprobs(model, ("x " * 600, " y"))
    with pytest.raises(GpiqaError, match="the model has 512; lower max_length"):
        send_requests(model, "generate_until", ("x", {"max_gen_toks": 600}))


def test_max_length_replaces_an_assumed_context_limit(model_factory, tmp_path):
    # Unlike our export, this graph has no rotary tables of a fixed length.
    directory = shutil.copytree(model_factory.get_optimum_export("llama"), tmp_path / "model")
    config = json.loads((directory / "config.json").read_bytes())
    del config["max_position_embeddings"]
    (directory / "config.json").write_text(json.dumps(config), "utf-8")
    pair, options = ("the" + " the" * 2060, " ice"), {"max_length": 2100}
    assert_same_scores(
        get_logprobs(GpiqaLM(str(directory), **options), pair),
        get_logprobs(load_hflm(model_factory.get_checkpoint("llama"), **options), pair),
    )


def test_think_end_token_matches_hflm(model_factory, llama):
    request, checkpoint = (
        ("generate_until", ("The best", GREEDY)),
        model_factory.get_checkpoint("llama"),
    )
    reference = load_hflm(checkpoint)
    [full_text] = send_requests(reference, *request)
    prompt_ids, _ = reference.tok_batch_encode(["The best"])
    token_id = int(reference.model.generate(prompt_ids, max_new_tokens=4, do_sample=False)[0, -1])
    letter = next(letter for letter in full_text[2:] if letter.isascii() and letter.isalpha())
    for think_end_token in (token_id, str(token_id), letter):
        options = {"enable_thinking": True, "think_end_token": think_end_token}
        [text] = send_requests(GpiqaLM(str(llama), **options), *request)
        assert [text] == send_requests(load_hflm(checkpoint, **options), *request)
        assert len(text) < len(full_text)


def test_enable_thinking_reaches_the_template_and_the_request_cache_key(llama, llama_copy):
    (llama_copy / "chat_template.jinja").write_text(THINKING_TEMPLATE, "utf-8")
    default, disabled = GpiqaLM(str(llama_copy)), GpiqaLM(str(llama_copy), enable_thinking=False)
    assert default.apply_chat_template(QUESTION) == "Q"
    assert disabled.apply_chat_template(QUESTION) == "Q<think></think>"
    assert default.tokenizer_name != disabled.tokenizer_name
    without_variable = GpiqaLM(str(llama), enable_thinking=False)
    assert without_variable.apply_chat_template(QUESTION).endswith("[assistant]\n")
    enabled = GpiqaLM(str(llama_copy), enable_thinking=True, think_end_token="</think>")
    with pytest.raises(GpiqaError, match="generation tasks only"):
        get_logprobs(enabled, ("The ice", " melts"))


def test_request_cache_key_covers_the_chat_template(llama, llama_copy):
    original_name = GpiqaLM(str(llama)).tokenizer_name
    assert GpiqaLM(str(llama_copy)).tokenizer_name == original_name
    (llama_copy / "chat_template.jinja").write_text(THINKING_TEMPLATE, "utf-8")
    assert GpiqaLM(str(llama_copy)).tokenizer_name != original_name


@pytest.mark.parametrize("content_filter", ["", " | trim"])
def test_continued_final_message_matches_hflm(model_factory, llama_copy, content_filter):
    source = "{% for m in messages %}[{{ m.content" + content_filter + " }}</s>{% endfor %}"
    (llama_copy / "chat_template.jinja").write_text(source, "utf-8")
    actual = GpiqaLM(str(llama_copy))
    expected = load_hflm(model_factory.get_checkpoint("llama"), tokenizer=str(llama_copy))
    for content in ("s", "Answer: ", ""):  # "s" also occurs in the EOS token after it
        history = [*QUESTION, {"role": "assistant", "content": content}]
        assert actual.apply_chat_template(history, False) == expected.apply_chat_template(
            history, False
        )


def test_calibrated_items_are_counted_in_a_warning(llama_copy, caplog):
    prompt, other_prompt = (
        "To stop a drawer from sticking, rub it with",
        "To cool a cup of tea, add",
    )
    (llama_copy / CALIBRATION_HASHES).write_bytes(TextHashes.from_texts([prompt]).to_bytes())
    model = GpiqaLM(str(llama_copy))
    get_logprobs(model, (other_prompt, " ice"))
    assert not caplog.text
    get_logprobs(model, (prompt, " wax"), (prompt, " glue"), (other_prompt, " ice"))
    assert "calibrated on 1 of the 2 items, so" in caplog.text
    requests = [
        Instance(
            "generate_until", {"goal": text}, (f"Question: {text}?", GREEDY), 0, ("tips", index, 1)
        )
        for index, text in enumerate([prompt, other_prompt, "Boil"])
    ]
    model.generate_until(requests)
    assert "calibrated on 1 of the 3 items of tips" in caplog.text


def test_named_chat_template_raises(llama):
    with pytest.raises(GpiqaError, match="only the default chat template, not 'tool_use'"):
        GpiqaLM(str(llama)).chat_template("tool_use")


def test_trust_remote_code_is_accepted_and_runs_no_code(llama, llama_copy, tmp_path):
    marker = tmp_path / "executed"
    (llama_copy / "custom.py").write_text(f"open({str(marker)!r}, 'w')", "utf-8")
    edit_json(llama_copy / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T"] * 2})
    edit_json(llama_copy / "config.json", auto_map={"AutoConfig": "custom.C"})
    model, pair = GpiqaLM(str(llama_copy), trust_remote_code=True), ("The ice", " melts")
    assert get_logprobs(model, pair) == get_logprobs(GpiqaLM(str(llama)), pair)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"dtype": "float16"},
            "no argument 'dtype'; it takes activations, add_bos_token, .*threads",
        ),
        ({"add_bos_token": "no"}, "add_bos_token must be of type bool"),
        ({"max_length": -1}, "max_length must be at least 2"),
        ({"enable_thinking": True}, "needs think_end_token"),
    ],
)
def test_invalid_argument_is_named(llama, options, message):
    with pytest.raises(GpiqaError, match=message):
        GpiqaLM(str(llama), **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_gen_toks": 0}, "max_gen_toks must be at least 1"),
        ({"do_sample": True, "temperature": -1}, "temperature must be at least 0"),
        ({"temperature": 1, "top_p": 95}, "top_p must be above 0 and at most 1"),
        ({"num_beams": 4}, "the task sets num_beams"),
    ],
)
def test_invalid_generation_setting_is_named(llama, settings, message):
    with pytest.raises(GpiqaError, match=message):
        send_requests(GpiqaLM(str(llama)), "generate_until", ("x", settings))


@pytest.mark.parametrize(
    ("request_type", "arguments"),
    [
        ("loglikelihood", ("The", " x")),
        ("loglikelihood_rolling", ("x",)),
        ("generate_until", ("x", GREEDY)),
    ],
)
def test_token_id_outside_the_vocabulary_raises(llama_copy, request_type, arguments):
    model_json = json.loads((llama_copy / "tokenizer.json").read_bytes())["model"]
    model_json["vocab"]["x"] = 5000
    edit_json(llama_copy / "tokenizer.json", model=model_json)
    with pytest.raises(GpiqaError, match="outside the model's 640"):
        send_requests(GpiqaLM(str(llama_copy)), request_type, arguments)
