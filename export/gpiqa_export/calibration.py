"""A calibration: the Hessians of a model, and its logits on held-out text. It is cached on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from gpiqa_export.calibration_text import build_sequences
from gpiqa_export.hessians import compute_hessians
from gpiqa_export.interpreter import GraphInterpreter
from gpiqa_export.progress import track_stage
from gpiqa_export.verification import compute_logits, open_decoder
from gpiqa_export.weights import find_weights
from gpiqa_ort.common.cache import ensure_cache_entry
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.model.directory import open_graph

_CACHE_KEY_FIELDS = ("checkpoint", "source_files", "exporter")
_HELD_OUT_FILE = "held_out.npy"


@dataclass(frozen=True)
class Calibration:
    directory: Path

    def read_hessian(self, key: str) -> Tensor:
        """Return a symmetric matrix, or a vector if only the diagonal was kept."""
        if (path := self.directory / f"{key}.diagonal.npy").exists():
            return torch.from_numpy(np.load(path))
        triangle = np.load(self.directory / f"{key}.npy")
        size = int((2 * len(triangle)) ** 0.5)
        hessian, is_upper = np.empty((size, size), np.float32), np.tri(size, dtype=bool).T
        hessian[is_upper] = hessian.T[is_upper] = triangle
        return torch.from_numpy(hessian)

    def write_hessian(self, key: str, hessian: Tensor) -> None:
        if hessian.ndim == 1:
            np.save(self.directory / f"{key}.diagonal.npy", hessian.numpy())
        else:
            is_upper = np.tri(len(hessian), dtype=bool).T
            np.save(self.directory / f"{key}.npy", hessian.numpy()[is_upper])

    def measure_kl(self, model_directory: Path) -> float:
        """Return the mean KL per held-out token of a model from fp32, on stock ONNX Runtime."""
        decoder = open_decoder(open_graph(model_directory / "model.onnx"))
        sequences = torch.from_numpy(np.load(self.directory / _HELD_OUT_FILE))
        total = 0.0
        stage = track_stage("measuring KL on held-out text", sequences, len(sequences))
        for index, token_ids in enumerate(stage):
            logits = torch.from_numpy(np.load(self.directory / f"logits{index}.npy"))
            expected = logits.float().log_softmax(-1)
            actual = compute_logits(decoder, token_ids).log_softmax(-1)
            total += float((expected.exp() * (expected - actual)).sum(-1).mean())
        return total / len(sequences)


def ensure_calibration(
    model: ir.Model, fp32_directory: Path, record: Json, user_texts: Sequence[str], token_count: int
) -> Calibration:
    """Calibrate `model`, which is saved in `fp32_directory`, unless the cache has the result."""

    def write_calibration(directory: Path) -> None:
        saved_model, weights = open_graph(fp32_directory / "model.onnx"), find_weights(model.graph)
        sequences, held_out_sequences = build_sequences(
            saved_model, weights[-1].shape[0], user_texts, token_count
        )
        interpreter = GraphInterpreter(model, saved_model.config.head_size)
        for key, hessian in compute_hessians(interpreter, weights, sequences):
            Calibration(directory).write_hessian(key, hessian)
        np.save(directory / _HELD_OUT_FILE, held_out_sequences)
        decoder = open_decoder(saved_model)
        for index, token_ids in enumerate(torch.from_numpy(held_out_sequences)):
            # Relative to the maximum, where float16 is the most precise for the likeliest tokens.
            logits = compute_logits(decoder, token_ids)
            logits -= logits.amax(-1, keepdim=True)
            np.save(directory / f"logits{index}.npy", logits.clamp_min(-1e4).half().numpy())

    if "exporter" in record:
        identity = [*map(record.get, _CACHE_KEY_FIELDS), list(user_texts), token_count]
        key = compute_json_digest(identity)
        return Calibration(ensure_cache_entry("calibrations", key, write_calibration))
    directory = fp32_directory / f"calibration{token_count}"  # nothing identifies the source
    directory.mkdir()
    write_calibration(directory)
    return Calibration(directory)
