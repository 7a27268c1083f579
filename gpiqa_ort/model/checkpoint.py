"""A transformers checkpoint, and the files that loading it reads."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.paths import is_path_traversal
from gpiqa_ort.common.serialization import read_json
from gpiqa_ort.model.directory import select_metadata_files

Download = Callable[[Sequence[str]], Path]  # returns the directory that contains the named files
# In transformers' order of preference.
_WEIGHT_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SLOW_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")


class Checkpoint(msgspec.Struct, frozen=True):
    directory: Path
    file_names: list[str]  # every file that an export reads
    source: str  # the Hub id, or the directory's name
    commit: str | None = None

    def compute_digest(self) -> str:
        return compute_json_digest(
            {name: compute_file_digest(self.directory / name) for name in self.file_names}
        )


def has_checkpoint(file_names: Sequence[str]) -> bool:
    return any(name in file_names for name in _WEIGHT_FILE_NAMES)


def is_weight_file(name: str) -> bool:
    """Include the weights of an adapter or an incomplete checkpoint, which cannot be exported."""
    return name.endswith(".safetensors") or (
        name.startswith(("pytorch_model", "adapter_model")) and name.endswith(".bin")
    )


def open_checkpoint(
    source: str, file_names: Sequence[str], download: Download, commit: str | None = None
) -> Checkpoint:
    """Resolve the files among `file_names` that transformers loads, and download them."""
    if "adapter_config.json" in file_names:
        raise GpiqaError(
            f"{source} contains a PEFT adapter, which an export would leave out; merge it into "
            "the weights (merge_and_unload) and save the result in a new directory"
        )
    if not has_checkpoint(file_names) or "config.json" not in file_names:
        raise GpiqaError(
            f"{source} has no checkpoint (config.json and model.safetensors); check the name"
        )
    extra_names = ["hf_quant_config.json"]  # the exporter rejects pre-quantized weights
    if "tokenizer.json" not in file_names:
        extra_names += _SLOW_TOKENIZER_FILES
    names = select_metadata_files(file_names) + [name for name in extra_names if name in file_names]
    config = read_json(download(names) / "config.json")
    for key in ("configuration_files", "transformers_weights"):
        if key in config:
            raise GpiqaError(
                f"{source}: config.json redirects to other files with {key}; delete that key, and "
                "name the intended files config.json and model.safetensors"
            )
    weight_names = [next(name for name in _WEIGHT_FILE_NAMES if name in file_names)]
    if weight_names[0].endswith(".index.json"):
        weight_names += _read_shard_names(download(weight_names) / weight_names[0])
    for name in weight_names:
        if is_path_traversal(name) or name not in file_names:
            raise GpiqaError(f"{source} lacks the weight file {name}; download or save it again")
    return Checkpoint(download(weight_names), sorted(names + weight_names), source, commit)


def _read_shard_names(index_path: Path) -> list[str]:
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise GpiqaError(f"{index_path} has no weight_map; download or save the checkpoint again")
    return sorted(set(map(str, weight_map.values())))
