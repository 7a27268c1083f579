"""Fixtures shared by the resume and shard tests."""

import json
import random

import pytest

from tests.support.environment import make_item


@pytest.fixture(scope="module")
def synthetic_data(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("data") / "synthetic.jsonl"
    texts = (
        " ".join(rng.choices(["the", "answer", "is", "ice"], k=rng.randint(3, 60)))
        for _ in range(300)
    )
    lines = (
        json.dumps(make_item(f"{index} {text}", "yes", "no", language=f"l{index % 3}"))
        for index, text in enumerate(texts)
    )
    path.write_text("\n".join(lines), "utf-8")
    return path
