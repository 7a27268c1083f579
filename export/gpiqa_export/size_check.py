"""The size check that starts an export, on its own. It runs in a subprocess."""

import logging
from pathlib import Path

from gpiqa_export.loading import load_checkpoint
from gpiqa_export.onnx_source import load_source_graph
from gpiqa_export.size_limit import (
    estimate_checkpoint_min_bytes,
    estimate_graph_min_bytes,
    require_reachable_size,
)
from gpiqa_ort.model.directory import ModelDirectory


def validate_target_size(source: Path | ModelDirectory, target_size_bytes: int) -> None:
    """Raise if no export of a checkpoint directory or an fp32 graph fits `target_size_bytes`."""
    logging.disable(logging.WARNING)
    if isinstance(source, ModelDirectory):
        min_size_bytes = estimate_graph_min_bytes(load_source_graph(source))
    else:
        min_size_bytes = estimate_checkpoint_min_bytes(load_checkpoint(source))
    require_reachable_size(target_size_bytes, min_size_bytes)
