"""The tokenizer, config and licence files of an export."""

import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers

from gpiqa_export.genai_config import GENAI_CONFIG, copy_genai_config
from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.model.directory import EXPORT_RECORD, ModelDirectory, select_metadata_files
from gpiqa_ort.model.tokenizer import TOKENIZER_FILES


def copy_metadata_files(
    source_directory: Path, output_directory: Path, excluded_names: Collection[str] = ()
) -> None:
    # Byte for byte: saving a tokenizer through transformers can change its token ids.
    for name in select_metadata_files(
        file.name for file in source_directory.iterdir() if file.is_file()
    ):
        if name not in excluded_names:
            shutil.copyfile(source_directory / name, output_directory / name)


def copy_model_metadata(source: ModelDirectory, output_directory: Path) -> None:
    """Copy the metadata files of an ONNX model, whose tokenizer may be in a parent directory."""
    paths = source.files
    for name in select_metadata_files(paths):
        if name == GENAI_CONFIG:
            copy_genai_config(paths[name], output_directory)
        elif name != EXPORT_RECORD:
            shutil.copyfile(paths[name], output_directory / name)


def write_missing_tokenizer(checkpoint: Path, output_directory: Path, config: Any) -> None:
    """Convert the vocabulary files of `checkpoint` if `output_directory` has no tokenizer.json."""
    if (output_directory / "tokenizer.json").exists():
        return
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint, config=config, trust_remote_code=False, local_files_only=True
        )
        if not tokenizer.is_fast:
            raise TypeError(f"{type(tokenizer).__name__} has no converter")
    except Exception as error:  # transformers propagates whatever its readers raise
        raise GpiqaError(
            f"{checkpoint} has no tokenizer.json, and transformers could not build one "
            f"({get_first_line(error)[:160]}); add tokenizer.json, or vocab.json and merges.txt, "
            "or tokenizer.model (which needs `pip install sentencepiece`)"
        ) from error
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
        # The other files declare the special tokens that the tokenizer class has by default.
        for path in map(Path, tokenizer.save_pretrained(temporary_directory)):
            destination = output_directory / path.name
            if path.name in TOKENIZER_FILES and path.exists() and not destination.exists():
                path.rename(destination)
