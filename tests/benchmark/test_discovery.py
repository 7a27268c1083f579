"""A directory's item files are all read, or an error names the one that is not."""

import gzip
import re
import shutil

import pytest

from gpiqa_ort import GpiqaError
from tests.benchmark.item_files import (
    CONTENTS,
    HEADER,
    RECORDS,
    ROWS,
    TSV_HEADER,
    encode_delimited,
    encode_json_lines,
    encode_xlsx,
    load_contents,
    write_file,
)
from tests.support.environment import ROOT, TWO_CHOICES
from tests.support.hub import make_benchmark_files

CP1252_TSV = (TSV_HEADER + "Café\tx\ty\t0\n").encode("cp1252")
UNREADABLE_FILES = {
    "more.txt": lambda: CP1252_TSV,
    "no header.txt": lambda: encode_delimited(ROWS[2:4]),
    "more.xls": lambda: b"\xd0\xcf\x11\xe0",
    "more.ods": lambda: b"PK\3\4",
    "more.xlsm": lambda: encode_xlsx([HEADER, *ROWS]),
    "more.jsonl.gz": lambda: gzip.compress(encode_json_lines(RECORDS)),
    "round 2/more.jsonl": lambda: encode_json_lines(RECORDS),
    "round 2/nested/more.tsv": lambda: CP1252_TSV,
}


@pytest.mark.parametrize("name", UNREADABLE_FILES)
def test_item_file_that_cannot_be_read_raises(tmp_path, name):
    shutil.copy(TWO_CHOICES, tmp_path)
    path = write_file(tmp_path / name, UNREADABLE_FILES[name]())
    with pytest.raises(GpiqaError, match=re.escape(str(path))):
        load_contents(tmp_path)


def test_table_with_another_text_suffix_is_read(tmp_path):
    write_file(tmp_path / "a.tsv", encode_delimited([HEADER, *ROWS[:5]]))
    write_file(tmp_path / "b.tab", encode_delimited([HEADER, *ROWS[5:]]))
    assert load_contents(tmp_path) == CONTENTS


def test_files_without_items_and_run_directories_are_ignored(tmp_path):
    shutil.copy(TWO_CHOICES, tmp_path)
    shutil.copytree(ROOT / "tests/data/format_v1/fp32", tmp_path / "runs/fp32")
    write_file(tmp_path / "notes.txt", "Ann, Bo, René, and Di wrote these.\n".encode("cp1252"))
    write_file(tmp_path / "LICENSE", "Use, copy, modify, merge, or publish it.\n")
    write_file(tmp_path / "~$items.xlsx", b"lock")
    write_file(tmp_path / "model/config.json", '{"model_type": "llama"}')
    write_file(tmp_path / "tables/languages.csv", "language,accuracy,low,high\nxx,50,40,60\n")
    (tmp_path / "tables/cycle").symlink_to(tmp_path)
    assert load_contents(tmp_path) == CONTENTS


def test_repository_clone_counts_each_item_once(tmp_path):
    for name, content in make_benchmark_files("nonparallel").items():
        write_file(tmp_path / name, content)
    assert len(load_contents(tmp_path)) == 2 * 136
    assert len(load_contents(tmp_path, version="v0.1")) == 2 * 116


def test_extra_item_file_in_a_clone_raises(tmp_path):
    write_file(tmp_path / "data/nonparallel_eng_latn.tsv", TWO_CHOICES.read_bytes())
    shutil.copy(TWO_CHOICES, tmp_path / "data")
    with pytest.raises(GpiqaError, match=r"two_choices\.tsv may contain items"):
        load_contents(tmp_path)


def test_dataset_metadata_is_not_read_as_items(tmp_path):
    (tmp_path / "items.csv").write_text("prompt,solution0,solution1,label\np,x,y,0\n", "utf-8")
    (tmp_path / "dataset_infos.json").write_text('{"default": {"description": ""}}', "utf-8")
    assert len(load_contents(tmp_path)) == 1
