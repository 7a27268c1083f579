"""Makes in-process exports of tiny models cheap. Tests of tracing and of the CLI do without it."""

import contextlib
import dataclasses
import hashlib
from unittest import mock

from filelock import FileLock
from gpiqa_export import pipeline, tracing
from gpiqa_export.quantizers.calibrated import EFFORTS

from gpiqa_ort.common.files import atomic_directory

CALIBRATION_TOKEN_COUNT = 1536


@contextlib.contextmanager
def speed_up_exports(trace_root):
    """Calibrate on fewer tokens, and trace equal models only once, into `trace_root`."""

    def trace_once(model, _output_directory):
        digest = hashlib.sha256(model.config.to_json_string().encode())
        for tensor in model.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        directory = trace_root / f"trace-{digest.hexdigest()[:16]}"
        with FileLock(f"{directory}.lock"):
            if not directory.exists():
                with atomic_directory(directory) as temporary_directory:
                    tracing.trace_model(model, temporary_directory)
        return directory / "model.onnx"

    effort = dataclasses.replace(EFFORTS["normal"], token_count=CALIBRATION_TOKEN_COUNT)
    with (
        mock.patch.object(pipeline, "trace_model", trace_once),
        mock.patch.dict(EFFORTS, normal=effort),
    ):
        yield
