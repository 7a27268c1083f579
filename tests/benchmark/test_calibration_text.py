"""Calibration files are read as text, and rejected if they may contain benchmark items."""

import json

import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.calibration_text import load_calibration_texts
from gpiqa_ort.benchmark.sources import Selection, load_items

PROSE = "The ferry leaves at dawn, and returns once the fog has lifted."
PROMPT = "To stop a wooden drawer from sticking, rub its runners with"
ITEM_TABLE = f"prompt\tsolution0\tsolution1\tlabel\n{PROMPT}\twax\tglue\t0\n"


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, "utf-8")
        return path

    return write


def test_documents_and_text_columns_are_read(write_file):
    paths = [
        write_file("parallel_corpus.txt", PROSE * 30),
        write_file("gpiqa-notes.csv", 'id,text\n1,"first, row"\n2,second row\n'),
        write_file("c.jsonl", json.dumps({"text": "third row", "url": "a"})),
    ]
    *chunks, first, second, third = load_calibration_texts(paths)
    assert len(chunks) > 1 and "".join(chunks) == PROSE * 30
    assert (first, second, third) == ("first, row", "second row", "third row")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("nonparallel_deu_latn.txt", PROSE, "name of a benchmark file"),
        ("Global-PIQA dump.md", PROSE, "name of a benchmark file"),
        ("a.tsv", ITEM_TABLE, "multiple-choice items"),
        ("a.txt", ITEM_TABLE, "multiple-choice items"),
        ("a.csv", "text,prompt,solution0,solution1\na,b,c,d\n", "multiple-choice items"),
        ("a.jsonl", '{"goal": "a", "sol1": "b", "sol2": "c"}', "multiple-choice items"),
        ("a.csv", "title,body\na,b\n", "name the column text$"),
        ("a.csv.gz", "", "unsupported format"),
        ("a.txt", " \n", "contains no"),
    ],
)
def test_unsuitable_file_raises(write_file, name, content, message):
    with pytest.raises(GpiqaError, match=message):
        load_calibration_texts([write_file(name, content)])


def test_missing_file_raises(tmp_path):
    with pytest.raises(GpiqaError, match="not a file; give each file as a --calibration"):
        load_calibration_texts([tmp_path])


def test_text_that_quotes_a_scored_or_cached_item_raises(write_file):
    paths = [write_file("a.txt", PROSE), write_file("b.txt", f"{PROSE} {PROMPT.lower()} soap.")]
    assert len(load_calibration_texts(paths)) == 2
    items = load_items(write_file("mine.tsv", ITEM_TABLE), Selection()).items
    with pytest.raises(GpiqaError, match=r"b\.txt contains mine\.tsv, item 0"):
        load_calibration_texts(paths, items)
    snapshot = "hub/datasets--mrlbenchmarks--global-piqa-parallel/snapshots/abc/data"
    write_file(f"{snapshot}/parallel_deu_latn.tsv", "corrupt")
    write_file(f"{snapshot}/parallel_eng_latn.tsv", ITEM_TABLE)
    with pytest.raises(GpiqaError, match=r"b\.txt contains parallel_eng_latn\.tsv, item 0"):
        load_calibration_texts(paths)
