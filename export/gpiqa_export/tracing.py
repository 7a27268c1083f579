"""Traces a torch model with Optimum."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

from gpiqa_ort.common.errors import GpiqaError, get_first_line


def trace_model(model: Any, output_directory: Path) -> Path:
    # The generation config does not affect the graph, but Optimum fails to save an invalid one.
    model.generation_config = transformers.GenerationConfig()
    try:
        with warnings.catch_warnings(action="ignore"), _externalize_matrices(output_directory):
            onnx_export_from_model(
                model,
                output_directory,
                task="text-generation-with-past",
                do_validation=False,
                no_post_process=True,
            )
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Optimum and torch raise many exception types
        raise GpiqaError(
            f"Optimum could not export this {model.config.model_type} model "
            f"({get_first_line(error)[:160]}); try onnxruntime-genai's builder (docs/models.md)"
        ) from error
    return output_directory / "model.onnx"


@contextlib.contextmanager
def _externalize_matrices(directory: Path) -> Iterator[None]:
    """Make torch's exporter store each matrix as external data in `directory`.

    Below 2 GB, torch has no option for that, and holds three more copies of all weights while it
    serializes them. It is given empty placeholders instead, which are then pointed at the files.
    """
    serialize_graph = torch._C.Graph._export_onnx  # type: ignore[attr-defined]

    def serialize_with_external_data(
        graph: Any, parameters: dict[str, torch.Tensor], *arguments: Any
    ) -> tuple[Any, ...]:
        matrices = {name: tensor for name, tensor in parameters.items() if tensor.ndim == 2}
        placeholders = {name: tensor.new_empty(0) for name, tensor in matrices.items()}
        serialized, *results = serialize_graph(graph, parameters | placeholders, *arguments)
        proto = onnx.load_from_string(serialized)
        for index, initializer in enumerate(proto.graph.initializer):
            if (matrix := matrices.get(initializer.name)) is not None:
                location = f"matrix_{index}"
                (directory / location).write_bytes(matrix.detach().contiguous().numpy().data)
                initializer.dims[:] = matrix.shape
                initializer.ClearField("raw_data")
                initializer.data_location = onnx.TensorProto.EXTERNAL
                initializer.external_data.add(key="location", value=location)
        return proto.SerializeToString(), *results

    with mock.patch.object(torch._C.Graph, "_export_onnx", serialize_with_external_data):
        yield
