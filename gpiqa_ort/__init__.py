"""Evaluate small, quantized language models on Global PIQA with ONNX Runtime."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from gpiqa_ort.common.imports import pause_garbage_collection
from gpiqa_ort.common.version import __version__ as __version__

# ONNX Runtime reads this once, when it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from gpiqa_ort.common.errors import GpiqaError
    from gpiqa_ort.workflows.bench import bench
    from gpiqa_ort.workflows.bundle import bundle
    from gpiqa_ort.workflows.cache import cache
    from gpiqa_ort.workflows.compare import compare
    from gpiqa_ort.workflows.convert import convert
    from gpiqa_ort.workflows.evaluate import evaluate
    from gpiqa_ort.workflows.export import export
    from gpiqa_ort.workflows.fetch import fetch
    from gpiqa_ort.workflows.merge import merge
    from gpiqa_ort.workflows.sweep import sweep
    from gpiqa_ort.workflows.write_report import write_report

__all__ = [
    "GpiqaError",
    "bench",
    "bundle",
    "cache",
    "compare",
    "convert",
    "evaluate",
    "export",
    "fetch",
    "merge",
    "sweep",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Import each function on first use, to keep the start-up time short."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = "common.errors" if name == "GpiqaError" else f"workflows.{name}"
    with pause_garbage_collection():
        return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
