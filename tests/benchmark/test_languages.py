"""Each item's language, and the metadata of each language."""

import csv
import json

import pandas
import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.languages import get_known_languages, get_language_metadata
from gpiqa_ort.benchmark.sources import Selection, load_items
from tests.benchmark.item_files import (
    HEADER,
    RECORDS,
    REGRESSIONS,
    ROWS,
    encode_delimited,
    encode_json_lines,
    encode_parquet,
    encode_xlsx,
    load_contents,
    write_file,
)
from tests.support.environment import SHARED, make_item, needs_shared


def load_languages(data, **selection_options):
    return [content[0] for content in load_contents(data, **selection_options)]


def create_records(*languages):
    return [make_item(f"p{index}", "x", "y", language=code) for index, code in enumerate(languages)]


def create_table(*languages):
    return [HEADER, *(list(record.values()) for record in create_records(*languages))]


def test_blank_language_raises():
    with pytest.raises(GpiqaError, match=r"blank_language\.tsv, row 3: the language is missing"):
        load_contents(REGRESSIONS / "blank_language.tsv")


MISSING_LANGUAGE_FILES = {
    "space.csv": lambda: encode_delimited(create_table("eng_latn", "\xa0")),
    "error.csv": lambda: encode_delimited(create_table("eng_latn", "#N/A")),
    "pandas.csv": lambda: encode_delimited(create_table("eng_latn", "nan")),
    "r.csv": lambda: encode_delimited(create_table("eng_latn", "NA")),
    "dash.csv": lambda: encode_delimited(create_table("eng_latn", "-")),
    "deu_latn.csv": lambda: encode_delimited(create_table("eng_latn", "")),
    "error.xlsx": lambda: encode_xlsx(create_table("eng_latn", "#N/A")),
    "merged.xlsx": lambda: encode_xlsx(create_table("eng_latn", "eng_latn"), merged_range="E2:E3"),
    "nan.jsonl": lambda: encode_json_lines(create_records("eng_latn", "eng_latn", float("nan"))),
    "null.jsonl": lambda: encode_json_lines(create_records("eng_latn", "eng_latn", None)),
    "no key.jsonl": lambda: encode_json_lines([*RECORDS[:2], make_item("p", "x", "y")]),
    "null.parquet": lambda: encode_parquet(create_records("eng_latn", "eng_latn", None)),
}


@pytest.mark.parametrize("name", MISSING_LANGUAGE_FILES)
def test_missing_language_raises_in_every_format(tmp_path, name):
    with pytest.raises(GpiqaError, match=f"{name}, row 3: the language is missing"):
        load_contents(write_file(tmp_path / name, MISSING_LANGUAGE_FILES[name]()))


def test_missing_language_in_a_data_frame_raises():
    with pytest.raises(GpiqaError, match="row 2: the language is missing"):
        load_contents(pandas.DataFrame(create_records("eng_latn", None)))


@pytest.mark.parametrize("languages", [("", ""), ("eng_latn", ""), ("#N/A", "#N/A")])
def test_file_name_gives_the_language_if_no_row_contradicts_it(tmp_path, languages):
    path = write_file(tmp_path / "eng_latn.tsv", encode_delimited(create_table(*languages)))
    assert load_languages(path) == ["eng_latn"] * 2


def test_language_comes_from_the_record_else_the_file_name(tmp_path):
    content = json.dumps(make_item("p", "x", "y")) + json.dumps(
        make_item("q", "x", "y", language="xx")
    )
    path = write_file(tmp_path / "Round 2 - deu_latn.jsonl", content)
    assert load_languages(path) == ["deu_latn", "xx"]
    assert get_language_metadata("xx").region == "other"


def test_spelling_variants_are_one_language():
    assert load_languages(REGRESSIONS / "language_spelling.tsv") == ["eng_latn"] * 4
    assert load_languages(create_records("Eng Latn", "eng\u2011latn\u200b")) == ["eng_latn"] * 2


def test_unknown_code_keeps_its_spelling_unless_it_has_several():
    assert load_languages(create_records("pt-BR", "PT-br")) == ["pt-br"] * 2
    assert load_languages([create_records("pt-BR"), create_records("pt_BR")]) == ["pt_br"] * 2
    assert load_languages(create_records("nan")) == ["nan"]


def test_language_filter_accepts_spelling_variants():
    selection = Selection.from_options(None, None, "ENG-Latn,pt_br", None)
    items = load_items(create_records("eng_latn", "xx", "pt-BR"), selection).items
    assert [item.language for item in items] == ["eng_latn", "pt-br"]


def test_benchmark_file_name_may_have_a_spelling_variant(tmp_path):
    content = encode_delimited([HEADER[:4], ROWS[0][:4]])
    path = write_file(tmp_path / "nonparallel_eng-Latn.tsv", content)
    [loaded_item] = load_items(path, Selection()).items
    assert (loaded_item.language, loaded_item.collection) == ("eng_latn", "benchmark")


@needs_shared
def test_language_metadata_matches_the_paper():
    lines = (SHARED / "data/published/v0.1_language_metadata.tsv").read_text("utf-8").splitlines()
    expected = {
        row["language"]: (
            "Americas" if "America" in row["region"] else row["region"],
            row["resource_level"],
        )
        for row in csv.DictReader(lines, delimiter="\t")
    }
    actual = {
        code: (metadata.region, metadata.resource_level)
        for code, metadata in get_known_languages().items()
        if not metadata.model_labelled
    }
    assert actual == expected


@pytest.mark.parametrize("spelling", ["eng", "English"])
def test_name_or_prefix_beside_its_language_code_is_rejected(spelling):
    records = [make_item("p", "x", "y", language=language) for language in ("eng_latn", spelling)]
    with pytest.raises(GpiqaError, match=r"row 2: the language .* may be eng_latn"):
        load_contents(records)
    assert load_contents(records[1:])[0][0] == spelling.lower()
