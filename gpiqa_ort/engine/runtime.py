"""Resolve the runtime options on the host that executes the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import msgspec

from gpiqa_ort.common import machine
from gpiqa_ort.common.errors import GpiqaError, require_choice
from gpiqa_ort.model.provider import Provider, find_provider
from gpiqa_ort.options.definition import get_option_fields, require_known_options, select_options
from gpiqa_ort.options.runtime import ENGINES, TARGETS, RuntimeKwargs

_MAX_THREADS = 1024


class Runtime(msgspec.Struct, frozen=True):
    """Runtime options, resolved for one host."""

    threads: int
    memory_bytes: int  # the budget of the whole process
    provider: Provider
    engine: str = "auto"
    instruction_set: str | None = None
    target: str | None = None


@dataclass(init=False)
class RuntimeOptions:
    """Unresolved runtime options. `resolve_defaults` fills each None on the executing host."""

    values: RuntimeKwargs
    # A Ray driver reads these two to allocate actors, before the options are resolved.
    threads: int | None
    provider: str

    def __init__(
        self, values: Mapping[str, object] | None = None, **overrides: Unpack[RuntimeKwargs]
    ) -> None:
        """Take the runtime options among a command's `values`, and apply `overrides`."""
        require_known_options("RuntimeOptions", overrides, get_option_fields(RuntimeKwargs))
        self.values = select_options(RuntimeKwargs, {**(values or {}), **overrides})
        self.threads, self.provider = self.values["threads"], self.values["provider"]

    def resolve_defaults(self, process_count: int = 1) -> Runtime:
        """The default memory budget is split between `process_count` processes on this host."""
        values = self.values
        require_choice("engine", values["engine"], ENGINES)
        if values["target"] is not None:
            require_choice("target", values["target"], TARGETS)
        if self.threads is not None and not 1 <= self.threads <= _MAX_THREADS:
            raise GpiqaError(f"threads must be from 1 to {_MAX_THREADS}; got {self.threads}")
        library_path = Path(values["provider_library"]) if values["provider_library"] else None
        return Runtime(
            self.threads or machine.get_default_thread_count(),
            machine.get_default_memory_bytes() // process_count
            if values["memory"] is None
            else machine.parse_size(values["memory"]),
            find_provider(self.provider, values["provider_options"], library_path),
            values["engine"],
            values["kernels"],
            values["target"],
        )
