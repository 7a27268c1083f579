"""Column layouts of other data sets, and explicit column mappings."""

import importlib.util
import json
import runpy

import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.sources import Selection, load_items
from tests.benchmark.item_files import (
    RECORDS,
    REGRESSION_ITEMS,
    REGRESSIONS,
    encode_delimited,
    encode_json_lines,
    encode_parquet,
    encode_xlsx,
    load_contents,
    load_questions,
    write_file,
)
from tests.support.environment import SHARED, make_item, needs_shared


@pytest.mark.parametrize("name", ["choices_list.jsonl", "endings_list.jsonl"])
def test_choice_list_is_read(name):
    assert load_questions(REGRESSIONS / name) == REGRESSION_ITEMS


def test_sol1_to_sol4_are_four_choices():
    assert load_questions(REGRESSIONS / "sol1_to_sol4.csv") == [
        (prompt, (*solutions, "wait a year.", "sing to it."), label)
        for prompt, solutions, label in REGRESSION_ITEMS
    ]


LAYOUTS = {
    "from 1": {"prompt": "p q", "solution1": "x", "solution2": "y", "solution3": "z", "label": "C"},
    "sol0": {"goal": "p q", "sol0": "x", "sol1": "y", "sol2": "z", "label": 2},
    "letters": {"Question": "p q", "A": "x", "B": "y", "C": "z", "Answer": "C"},
    "siqa": {"context": "p", "question": "q", "answerA": "x", "answerB": "y", "answerC": "z"}
    | {"label": "3"},
    "hellaswag": {"ind": 4, "ctx_a": "p", "ctx_b": "q", "ctx": "p q", "endings": ["x", "y", "z"]}
    | {"label": "2"},
    "arc": {"question": "p q", "choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}}
    | {"answerKey": "3"},
    "arc original": {
        "question": {
            "stem": "p q",
            "choices": [{"text": text, "label": text.upper()} for text in "xyz"],
        },
        "answerKey": "Z",
    },
    "json in a cell": {"query": "p q", "choices": '["x", "y", "z"]', "gold": 2},
    "python in a cell": {"query": "p q", "choices": "['x', 'y', 'z']", "gold": 2},
    "standard names first": make_item("p q", "x", "y", "z", label=2, question="r", answer=0)
    | {"choices": ["a", "b"], "choice1": "a", "choice2": "b"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_read(tmp_path, layout):
    path = write_file(tmp_path / "items.parquet", encode_parquet([LAYOUTS[layout]]))
    assert load_questions([LAYOUTS[layout]]) == load_questions(path) == [("p q", tuple("xyz"), 2)]


def test_choice_lists_may_differ_in_length(evaluate_model, llama):
    records = [{"query": "p", "choices": list(choices), "gold": 0} for choices in ["wx", "wxyz"]]
    assert evaluate_model(llama, records)["chance"] == 37.5


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("prompt,solution0,answer1,label", "no column 'solution1'"),
        ("prompt,solution0,solution1,solution3,label", "no column 'solution2'"),
        ("goal,sol1,sol2,sol4,label", "no column 'sol3'"),
        ("question,A,B,D,answer", "no column 'c'"),
        ("prompt,solution0,solution1,sol3,label", "both solutionN and solN"),
        ("prompt,goal,solution0,solution1,label", "two columns for 'prompt'"),
        ("prompt,label," + ",".join(f"solution{index}" for index in range(27)), "limit is 26"),
    ],
)
def test_invalid_header_raises(tmp_path, header, message):
    path = write_file(tmp_path / "items.csv", f"{header}\np,x,y,1,1\n")
    with pytest.raises(GpiqaError, match=f"items.csv.*{message}"):
        load_contents(path)


def test_record_without_a_prompt_key_raises():
    with pytest.raises(GpiqaError, match="row 1: no column 'prompt'"):
        load_contents([{"promt": "p", "solution0": "x", "solution1": "y", "label": 0}, *RECORDS])


MAPPING = {"prompt": "Frage", "solution0": "Erste", "solution1": "zweite", "label": "Lösung"}
MAPPED_TABLE = [["Frage", "Zweite", "Erste", "label", "Lösung"], ["p", "y", "x", "0", "1"]]
MAPPED_RECORDS = [dict(zip(*MAPPED_TABLE, strict=True))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("items.csv", lambda: encode_delimited([["Titel"], *MAPPED_TABLE], ";")),
        ("items.xlsx", lambda: encode_xlsx(MAPPED_TABLE)),
        ("items.jsonl", lambda: encode_json_lines(MAPPED_RECORDS)),
        ("items.parquet", lambda: encode_parquet(MAPPED_RECORDS)),
    ],
)
def test_mapping_overrides_standard_columns(tmp_path, name, content):
    write_file(tmp_path / name, content())
    assert load_questions(tmp_path, columns=MAPPING) == [("p", ("x", "y"), 1)]


@pytest.mark.parametrize(
    ("data", "columns", "message"),
    [
        (RECORDS, {"label": "Corrected"}, "no column 'Corrected'"),
        (RECORDS, {"answer": "label"}, "got 'answer'"),
        (RECORDS, {"solution0": "prompt", "prompt": "prompt"}, "two names to 'prompt'"),
        ("sample", {"prompt": "goal"}, "only to your own data"),
    ],
)
def test_invalid_mapping_raises(data, columns, message):
    with pytest.raises(GpiqaError, match=message):
        load_items(data, Selection.from_options(None, None, "", None, columns=columns))


COPA_RECORD = {"premise": "Rain fell.", "choice1": "It was wet.", "choice2": "X", "label": 0}


@pytest.mark.parametrize(
    ("name", "relation", "language", "prompt"),
    [
        ("COPA/val.jsonl", "cause", "eng_latn", "Rain fell because"),
        ("val.it.jsonl", "effect", "ita_latn", "Rain fell quindi"),
        ("tr/test.jsonl", "cause", "tur_latn", "Rain fell çünkü"),
    ],
)
def test_copa_question_becomes_a_conjunction(tmp_path, name, relation, language, prompt):
    path = write_file(tmp_path / name, encode_json_lines([COPA_RECORD | {"question": relation}]))
    assert load_contents(path) == [(language, prompt, ("it was wet.", "x"), 0)]


def test_copa_item_in_an_unknown_language_raises():
    with pytest.raises(GpiqaError, match="row 1: a cause or effect question needs a conjunction"):
        load_contents([COPA_RECORD | {"question": "cause"}])


def import_xcopa_task():
    """Load the module by its path, because importing `lm_eval` takes seconds."""
    package = importlib.util.find_spec("lm_eval").submodule_search_locations[0]
    return runpy.run_path(f"{package}/tasks/xcopa/utils.py")


@pytest.mark.parametrize("relation", ["cause", "effect"])
def test_xcopa_text_equals_lm_eval_in_every_language(relation):
    task = import_xcopa_task()
    for code in ["et", "ht", "id", "it", "qu", "sw", "ta", "th", "tr", "vi", "zh"]:
        record = COPA_RECORD | {"question": relation, "language": code}
        expected = task[f"doc_to_text_{code}"](record), tuple(task["doc_to_choice"](record)), 0
        assert load_questions([record]) == [expected]


@needs_shared
@pytest.mark.parametrize(("code", "language"), [("sw", "swh_latn"), ("th", "tha_thai")])
def test_published_xcopa_file_is_read_and_keeps_every_letter(code, language):
    path = SHARED / f"data/other/xcopa_val.{code}.jsonl"
    records = list(map(json.loads, path.read_bytes().splitlines()))
    items = load_items(path, Selection()).items
    assert [(item.language, item.label) for item in items] == [
        (language, record["label"]) for record in records
    ]
    for loaded_item, record in zip(items, records, strict=True):
        assert loaded_item.prompt.startswith(record["premise"].strip().removesuffix(".") + " ")
