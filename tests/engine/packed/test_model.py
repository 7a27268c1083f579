"""The size of the packed model's KV cache."""

from pathlib import Path

import pytest

from gpiqa_ort.engine.packed.model import PackedModel


@pytest.mark.parametrize(
    ("metadata", "expected_bytes"),
    [
        ({"floats_per_slot": 64}, 256),
        ({"floats_per_slot": 64, "cache_dtype": "float16"}, 128),
        ({"floats_per_slot": 19, "cache_dtype": "float16"}, 40),
    ],
)
def test_slot_size_follows_cache_dtype(metadata, expected_bytes):
    model = PackedModel(Path("body.onnx"), Path("head.onnx"), metadata | {"vocabulary_size": 9})
    assert model.bytes_per_slot == expected_bytes
    assert model.allocate_kv_cache(32).nbytes == 32 * expected_bytes
