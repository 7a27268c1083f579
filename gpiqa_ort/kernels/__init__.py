"""Locate the C custom-op library, and query its instruction sets and its KV cache alignment."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from gpiqa_ort.common import machine
from gpiqa_ort.common.errors import GpiqaError, get_first_line

LIBRARY_NAME = "libgpiqa_kernels.so"


class KernelLibraryError(Exception):
    """The C library was not built, cannot be loaded, or lacks a required function."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    index: int  # the value of a custom-op node's `isa` attribute
    nr: int  # columns per packed weight panel; 0 if there is no tuned GEMM
    target: str | None = None  # the device whose arithmetic the GEMM computes


@functools.cache
def get_library_path() -> Path:
    """Return the path in GPIQA_KERNELS if it is set, and otherwise the installed library's."""
    if override := os.environ.get("GPIQA_KERNELS"):
        return Path(override)
    default_path = Path(__file__).with_name(LIBRARY_NAME)
    # An editable install puts the library in site-packages, not beside this file.
    installed_paths = (Path(entry, "gpiqa_ort", "kernels", LIBRARY_NAME) for entry in sys.path)
    return next(filter(Path.is_file, [default_path, *installed_paths]), default_path)


def _load_function(name: str) -> "ctypes._NamedFuncPointer":
    try:
        return ctypes.CDLL(str(get_library_path()))[name]
    except (OSError, AttributeError) as error:  # AttributeError: a build of another version
        raise KernelLibraryError(
            f"the C library is not available ({get_first_line(error)})"
        ) from error


@functools.cache
def get_instruction_sets() -> list[InstructionSet]:
    """Return the instruction sets that both the library and this CPU support, fastest first."""
    get_name = _load_function("gpiqa_get_instruction_set")
    get_name.restype = ctypes.c_char_p
    supported: list[InstructionSet] = []
    nr = ctypes.c_size_t()
    while name := get_name(ctypes.c_size_t(len(supported)), ctypes.byref(nr)):
        supported.append(InstructionSet(name.decode(), len(supported), nr.value))
    return supported


@functools.cache
def get_kv_cache_alignment() -> int:
    """Return the multiple to which the KV cache's slot count and each value head are padded."""
    return _read_size("gpiqa_get_kv_cache_alignment")


@functools.cache
def get_state_alignment() -> int:
    """Return the multiple to which the value columns of a recurrent state are padded."""
    return _read_size("gpiqa_get_state_alignment")


def _read_size(function_name: str) -> int:
    get_size = _load_function(function_name)
    get_size.restype = ctypes.c_size_t
    return int(get_size())


def get_host_target() -> str | None:
    """Return the target that names this CPU's arithmetic, or None if it is neither x86 nor ARM."""
    names = {isa.name for isa in get_instruction_sets()}
    if "neon" in names:
        return "arm-dotprod" if "neondot" in names else "arm-neon"
    return "x86" if "avx2" in names or machine.get_architecture() == "x86_64" else None


def choose_instruction_set(name: str | None = None, target: str | None = None) -> InstructionSet:
    """Return the instruction set named by `name` or else by GPIQA_ISA; by default, the fastest.

    Its GEMM computes the arithmetic of `target`; by default, the host's.
    """
    supported = {isa.name: isa for isa in get_instruction_sets()}
    name = name or os.environ.get("GPIQA_ISA") or next(iter(supported))
    if name not in supported:
        names = ", ".join(supported)
        raise GpiqaError(f"this CPU can't run the {name!r} kernels; choose from {names}")
    isa, host_target = supported[name], get_host_target()
    if not isa.nr and target not in {None, host_target}:
        names = " or ".join(candidate.name for candidate in supported.values() if candidate.nr)
        raise GpiqaError(
            f"the {name} kernels leave matrix multiplications to ONNX Runtime, so they can't "
            f"compute --target {target}; omit --target"
            + (f", or use --kernels {names}" if names else "")
        )
    return replace(isa, target=target or host_target)
