"""The import helpers restore the interpreter's state."""

import contextlib
import gc
import importlib
import sys

import pytest

from gpiqa_ort.common.imports import defer_imports, pause_garbage_collection


def test_deferred_module_is_imported_on_first_use(tmp_path, monkeypatch, capsys):
    (tmp_path / "slow_module.py").write_text("print('imported'); VALUE = 3", "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    with defer_imports("slow_module", "gc"):
        module = importlib.import_module("slow_module")
        assert sys.modules["gc"] is gc
    assert "slow_module" not in sys.modules and not capsys.readouterr().out
    assert (module.VALUE, module.VALUE, capsys.readouterr().out) == (3, 3, "imported\n")
    del sys.modules["slow_module"]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_pause_restores_the_collector_and_keeps_frozen_objects(is_enabled):
    assert gc.get_freeze_count()  # by conftest.py
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        (gc.enable if is_enabled else gc.disable)()
        with pause_garbage_collection():
            assert not gc.isenabled()
        assert gc.isenabled() == is_enabled and gc.get_freeze_count()
