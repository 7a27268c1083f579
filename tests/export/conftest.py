import itertools
from pathlib import Path

import pytest

import gpiqa_ort
from gpiqa_ort.inputs import exports
from tests.support.fast_exports import speed_up_exports
from tests.support.subprocesses import run_in_process


@pytest.fixture
def fast_exports(model_factory):
    with speed_up_exports(model_factory.root):
        yield


@pytest.fixture
def export_model(tmp_path, monkeypatch, fast_exports):
    """A wrapper of `gpiqa_ort.export` that runs in this process and returns a new directory."""
    export_indices = itertools.count()

    def export(source, precision="fp32", **options):
        output_directory = tmp_path / f"export{next(export_indices)}"
        return Path(gpiqa_ort.export(source, output_directory, precision, **options)["folder"])

    monkeypatch.setattr(exports, "run_in_subprocess", run_in_process)
    return export
