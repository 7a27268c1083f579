"""Ways to shorten the time that imports take."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Run no collection for the block's objects. Imports create many objects and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # unfreezing would undo the caller's freeze
            gc.freeze()
            gc.unfreeze()  # moves every object to the oldest generation, without a scan
        if was_enabled:
            gc.enable()


class _DeferredModule(ModuleType):
    """Imports the real module on the first access to one of its attributes."""

    def __getattr__(self, name: str) -> object:
        self.unregister()
        return getattr(importlib.import_module(self.__name__), name)

    def unregister(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def defer_imports(*module_names: str) -> Iterator[None]:
    """Within the block, an import of one of `module_names` takes effect on its first use.

    importlib's LazyLoader is unsuitable, because an import statement triggers its load.
    """
    modules = [_DeferredModule(name) for name in module_names if name not in sys.modules]
    sys.modules.update({module.__name__: module for module in modules})
    try:
        yield
    finally:
        for module in modules:
            module.unregister()
