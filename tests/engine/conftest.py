import shutil

import pytest


@pytest.fixture
def traced_llama(model_factory, tmp_path):
    """A writable copy of the model as Optimum exports it."""
    return shutil.copytree(
        model_factory.get_optimum_export("llama"), tmp_path / "get_optimum_export"
    )
