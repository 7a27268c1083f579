"""A path that is not UTF-8 works, or one line names the cause."""

import os
import shutil

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from tests.support.environment import TWO_CHOICES, read_logprobs

LATIN_1_NAME = os.fsdecode("café".encode("latin-1"))


def test_data_file_name_is_accepted(llama, tmp_path, evaluate_model):
    path = shutil.copy(TWO_CHOICES, tmp_path / f"{LATIN_1_NAME}.tsv")
    assert read_logprobs(evaluate_model(llama, path)) == read_logprobs(evaluate_model(llama))


def test_model_directory_is_rejected(llama, tmp_path, evaluate_model):
    with pytest.raises(GpiqaError, match=r"caf\\xe9.* is not valid UTF-8"):
        evaluate_model(shutil.copytree(llama, tmp_path / LATIN_1_NAME))


def test_export_paths_are_rejected(model_factory, tmp_path):
    checkpoint = model_factory.get_checkpoint("llama")
    with pytest.raises(GpiqaError, match="is not valid UTF-8"):
        gpiqa_ort.export(checkpoint, tmp_path / LATIN_1_NAME)
    with pytest.raises(GpiqaError, match="is not valid UTF-8"):
        gpiqa_ort.export(shutil.copytree(checkpoint, tmp_path / LATIN_1_NAME), tmp_path / "out")
