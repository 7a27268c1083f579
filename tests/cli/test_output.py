"""A command prints its view unless `--out` is standard output."""

import os
import subprocess

import pytest

import gpiqa_ort
from tests.support.environment import GPIQA, ROOT, run_gpiqa

RUN_DIRECTORY = ROOT / "tests/data/format_v1/fp32"


@pytest.mark.parametrize(
    ("command", "write_output"), [("convert", "convert"), ("report", "write_report")]
)
def test_stdout_as_out_receives_only_the_file_content(tmp_path, command, write_output):
    getattr(gpiqa_ort, write_output)(RUN_DIRECTORY, tmp_path / "expected")
    (link := tmp_path / "stdout").symlink_to("/dev/fd/1")
    output = subprocess.check_output([*GPIQA, command, RUN_DIRECTORY, "--out", link])
    assert output == (tmp_path / "expected").read_bytes()


def test_view_is_printed_if_out_is_another_stream(tmp_path):
    (link := tmp_path / "null").symlink_to(os.devnull)
    assert "gpiqa_signature" in run_gpiqa("convert", RUN_DIRECTORY, "--out", link).stdout
