import contextlib
import gc
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import hypothesis
import pytest

import gpiqa_ort
from tests.support.environment import TWO_CHOICES
from tests.support.subprocesses import run_in_process

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Exclude the objects of torch and other imports from each later garbage collection."""
    gc.freeze()


@pytest.fixture(scope="session")
def session_directory(request, tmp_path_factory):
    """A directory that all xdist workers share: the parent of each one's base directory."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if hasattr(request.config, "workerinput") else base_directory


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(session_directory):
    os.environ["GPIQA_CACHE"] = str(session_directory / "cache")


@pytest.fixture(scope="session", autouse=True)
def _rewrite_graphs_in_process():
    """Start-up would dominate for a tiny model. Tests of the CLI use real subprocesses."""
    with contextlib.ExitStack() as stack:
        for module in ("rewriting", "validation"):
            stack.enter_context(
                mock.patch(f"gpiqa_ort.engine.{module}.run_in_worker", run_in_process)
            )
        yield


@pytest.fixture(scope="session")
def model_factory(session_directory):
    from tests.support.model_factory import ModelFactory

    # GPIQA_TEST_MODELS keeps the models between test runs; delete it after changing the exporter.
    root = Path(os.environ.get("GPIQA_TEST_MODELS") or session_directory / "model_factory")
    root.mkdir(exist_ok=True)
    return ModelFactory(root)


@pytest.fixture(scope="session")
def llama(model_factory):
    return model_factory.get_export("llama")


@pytest.fixture
def llama_copy(llama, tmp_path):
    """A copy of the `llama` export that the test may modify."""
    return shutil.copytree(llama, tmp_path / "llama")


@pytest.fixture
def evaluate_model(tmp_path):
    """A wrapper of `gpiqa_ort.evaluate` that writes each run to a new directory."""
    run_indices = itertools.count()

    def evaluate(model, data=TWO_CHOICES, **options):
        return gpiqa_ort.evaluate(model, data, tmp_path / f"run{next(run_indices)}", **options)

    return evaluate
