"""Locates and identifies the files of an ONNX model."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.paths import is_path_traversal, require_utf8_path
from gpiqa_ort.common.serialization import Json, read_optional_json
from gpiqa_ort.model.config import ModelConfig, is_genai_config_generated, read_config
from gpiqa_ort.model.graph_info import GraphInfo, get_graph_info, make_graph_changed_error
from gpiqa_ort.model.tokenizer import TOKENIZER_FILES, Tokenizer

EXPORT_RECORD = "gpiqa_export.json"
CALIBRATION_HASHES = "gpiqa_calibration.bin"  # of the user's calibration text
_TOKENIZER_AND_TEMPLATE_FILES = (*TOKENIZER_FILES, "chat_template.jinja", "chat_template.json")
_CONFIG_FILES = ("config.json", "generation_config.json", "genai_config.json")
_ARCHITECTURE_KEYS = {"model_type", "vocab_size", "hidden_size", "num_hidden_layers"}
_DIGESTED_FILES = (*_TOKENIZER_AND_TEMPLATE_FILES, *_CONFIG_FILES, CALIBRATION_HASHES)
_METADATA_FILES = (*_DIGESTED_FILES, EXPORT_RECORD)
_LICENSE_FILE_PATTERN = re.compile(
    r"(LICEN[CS]E|NOTICE)[^/]*|README\.md"
)  # a model card states the license


@dataclass(frozen=True)
class ModelSummary:
    """The description of a model that is stored in results."""

    name: str
    source: str | None  # the Hub id, or the name of the checkpoint directory
    commit: str | None
    precision: str
    accuracy_levels: list[int]
    size_bytes: int
    weights: str  # the digest of the graph and its external data
    modified_since_export: bool = False
    checkpoint: str | None = None  # the digest in the export record
    bits: list[int] = field(default_factory=list)  # of the block-quantized matrices
    block_sizes: list[int] = field(default_factory=list)
    bits_per_weight: float | None = None  # their mean, with scales and zero points
    activations: str = "fp32"

    def format_precision(self) -> str:
        """Return the precision with its bit widths and block sizes, if it has any."""
        if not self.bits:
            return self.precision
        bits, block_sizes = ("/".join(map(str, values)) for values in (self.bits, self.block_sizes))
        suffix = " with fp16 activations" if self.activations == "fp16" else ""
        text = f"{self.precision}{suffix}, {bits} bits in blocks of {block_sizes}"
        if self.bits_per_weight and len(self.bits) * len(self.block_sizes) > 1:
            text += f", {self.bits_per_weight:.2f} bits per weight"
        return text

    def __str__(self) -> str:
        levels = "/".join(map(str, self.accuracy_levels))
        level_suffix = f" at accuracy level {levels}" if levels else ""
        size = f"{self.size_bytes / 1e6:,.0f} MB"
        modified_suffix = ", modified since export" if self.modified_since_export else ""
        return f"{self.name} ({self.format_precision()}{level_suffix}, {size}{modified_suffix})"


@dataclass(frozen=True)
class ModelDirectory:
    name: str
    root: Path  # contains the config
    graph: Path
    config: ModelConfig
    graph_info: GraphInfo
    graph_digest: str
    tokenizer_directory: Path  # contains the tokenizer and the chat template
    origin: Json = field(default_factory=dict)  # `source` and `commit`, for ONNX from the Hub
    add_bos: bool | None = None  # overrides the tokenizer's setting

    @property
    def weight_files(self) -> list[Path]:
        return [self.graph, *(self.graph.parent / name for name in self.graph_info.data_files)]

    @property
    def files(self) -> dict[str, Path]:
        """The files that a copy of the model needs, by relative path."""
        paths = {path.relative_to(self.root).as_posix(): path for path in self.weight_files}
        paths |= {
            name: self.root / name
            for name in select_metadata_files(path.name for path in self.root.iterdir())
        }
        paths |= {name: self.tokenizer_directory / name for name in _TOKENIZER_AND_TEMPLATE_FILES}
        return {name: path for name, path in paths.items() if path.is_file()}

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.weight_files)

    @functools.cached_property
    def _weight_file_digests(self) -> list[str]:
        return [self.graph_digest, *map(compute_file_digest, self.weight_files[1:])]

    @property
    def weights_digest(self) -> str:
        return compute_json_digest(self._weight_file_digests)

    def require_unchanged(self) -> None:
        """Hash the graph and its data again, and raise if they differ from `weights_digest`."""
        if self._weight_file_digests != list(map(compute_file_digest, self.weight_files)):
            raise make_graph_changed_error(self.graph)

    def require_valid_export(self) -> None:
        """Reject an export by 0.1.0 of a transformers 5 config, whose RoPE settings it ignored."""
        if read_optional_json(self.root / EXPORT_RECORD).get("gpiqa") != "0.1.0":
            return
        config = read_optional_json(self.root / "config.json")
        parameters = config.get("rope_parameters")
        exported_parameters = {
            "rope_type": "default",
            "rope_theta": config.get("rope_theta", 10000),
        }
        if parameters and not config.get("rope_scaling") and parameters != exported_parameters:
            raise GpiqaError(
                f"{self.root} was exported by gpiqa 0.1.0, which ignored rope_parameters in "
                "config.json, so its scores would be wrong; export the checkpoint again"
            )

    def load_tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer_directory, self.config, self.add_bos)

    def compute_file_digests(self) -> dict[str, str]:
        """Return the digest of each file that can change a result, by its relative path."""
        weight_digests = dict(zip(self.weight_files, self._weight_file_digests, strict=True))
        return {
            name: weight_digests.get(path) or compute_file_digest(path)
            for name, path in self.files.items()
            if path in weight_digests or name in _DIGESTED_FILES
        }

    def build_summary(self) -> ModelSummary:
        export_record = read_optional_json(self.root / EXPORT_RECORD) or self.origin
        source, commit, checkpoint = (
            str(export_record[key]) if export_record.get(key) else None
            for key in ("source", "commit", "checkpoint")
        )
        graph_info = self.graph_info
        return ModelSummary(
            self.name,
            source,
            commit,
            graph_info.precision,
            graph_info.accuracy_levels,
            self.size_bytes,
            self.weights_digest,
            "files" in export_record and export_record["files"] != self.compute_file_digests(),
            checkpoint,
            graph_info.bits,
            graph_info.block_sizes,
            graph_info.bits_per_weight,
            graph_info.activations,
        )


def select_metadata_files(names: Iterable[str]) -> list[str]:
    """Return the tokenizer, config and license files among `names`."""
    return [
        name for name in names if name in _METADATA_FILES or _LICENSE_FILE_PATTERN.fullmatch(name)
    ]


def _has_conflicting_config(directory: Path, other_directory: Path) -> bool:
    """Return whether the config.json files of two directories describe different models."""
    config, other = (
        read_optional_json(path / "config.json") for path in (directory, other_directory)
    )
    return any(
        config[key] != other[key] for key in _ARCHITECTURE_KEYS & config.keys() & other.keys()
    )


def open_graph(
    graph: Path,
    top_directory: Path | None = None,
    name: str | None = None,
    origin: Json | None = None,
    tokenizer: Path | None = None,
) -> ModelDirectory:
    """Open the ONNX file `graph`, with the nearest tokenizer and config up to `top_directory`.

    `tokenizer` is a directory whose tokenizer and chat template replace the model's.
    """
    graph = graph.absolute()
    require_utf8_path(graph)
    top_directory = top_directory or graph.parent
    if top_directory.name == "onnx":
        top_directory = top_directory.parent
    parents = [parent for parent in graph.parents if parent.is_relative_to(top_directory)]

    def find_directory(*names: str) -> Path | None:
        return next((path for path in parents for name in names if (path / name).is_file()), None)

    root = find_directory("genai_config.json", "tokenizer.json", "config.json") or parents[-1]
    nearest_tokenizer = find_directory("tokenizer.json")
    if nearest_tokenizer and not _has_conflicting_config(root, nearest_tokenizer):
        tokenizer = tokenizer or nearest_tokenizer
        # The outer directory also has generation_config.json, with the stop tokens.
        genai_path = root / "genai_config.json"
        has_own_config = genai_path.is_file() and not is_genai_config_generated(genai_path)
        if (nearest_tokenizer / "config.json").is_file() and not has_own_config:
            root = nearest_tokenizer
    digest = compute_file_digest(graph)
    graph_info = get_graph_info(graph, digest)
    if tokenizer is None:
        raise GpiqaError(
            f"{root / 'tokenizer.json'} is missing; copy the model's tokenizer there, or name it "
            "with --tokenizer"
        )
    require_utf8_path(tokenizer)
    for location in graph_info.data_files:
        if is_path_traversal(location):
            raise GpiqaError(
                f"{graph} names data outside its directory ({location}); export it again"
            )
        if not (graph.parent / PurePosixPath(location)).is_file():
            raise GpiqaError(
                f"{graph.parent / location} is missing; copy that external data file there"
            )
    name = name or root.resolve().name
    if graph.stem != "model" and not name.endswith(graph.stem):
        name += f"/{graph.stem}"
    config = read_config(root, graph_info.rope_switch_length)
    return ModelDirectory(name, root, graph, config, graph_info, digest, tokenizer, origin or {})
