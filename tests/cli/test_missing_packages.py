"""A minimal install lacks some packages; a command that needs one says so in one line."""

import sys

from tests.support.environment import run_command


def test_missing_optional_package_prints_one_line(tmp_path):
    script = (
        "import sys, gpiqa_ort; sys.modules['matplotlib'] = None;"
        "gpiqa_ort.convert = lambda *_: __import__('matplotlib.figure');"
        "from gpiqa_ort.cli.main import main; main()"
    )
    [line] = run_command([sys.executable, "-c", script, "convert", tmp_path], 1).stderr.splitlines()
    assert line.startswith("error: ") and "pip install matplotlib" in line
