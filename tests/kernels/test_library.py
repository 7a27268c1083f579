"""Loading the C library, and the separation of its drivers from its instruction sets."""

import ctypes.util
import platform
import re
from pathlib import Path

import pytest

from gpiqa_ort import kernels

CPU_DIRECTORY = Path(kernels.__file__).parent / "cpu"
# Intrinsics, their types and headers, assembly, and macros that identify a target.
ISA_SPECIFIC_CODE = re.compile(
    r"\b(_mm\d*_\w+|__m(\d+|mask)\w*|INTRINSIC|\w+intrin\.h|__builtin_(ia32|neon|aarch64)\w+"
    r"|v\w+_[fsu](8|16|32|64)|(u?int|float)\d+x\d+\w*_t|arm_\w+\.h|(__)?asm(__)?"
    r"|__(AVX|SSE|FMA|ARM|x86|aarch64)\w*)\b"
    r"|^\s*#\s*(el)?if.*\b(LANES|[MNK]R\w*)\b",
    re.MULTILINE,
)


def test_drivers_contain_no_isa_specific_code():
    paths = {path for path in CPU_DIRECTORY.glob("*.[ch]") if path.name != "dispatch.c"}
    assert {"gemm.h", "attention.h", "logits.h"} <= {path.name for path in paths}
    matches = {path.name: ISA_SPECIFIC_CODE.search(path.read_text("utf-8")) for path in paths}
    assert not {name: match for name, match in matches.items() if match}


@pytest.mark.parametrize("header", ["avx2.h", "avxvnni.h", "avx512vnni.h", "neon.h", "neondot.h"])
def test_pattern_detects_isa_specific_code(header):
    assert ISA_SPECIFIC_CODE.search((CPU_DIRECTORY / "isa" / header).read_text("utf-8"))


def test_library_without_the_exported_functions_raises_kernel_library_error(monkeypatch):
    monkeypatch.setattr(kernels, "get_library_path", lambda: ctypes.util.find_library("m"))
    with pytest.raises(kernels.KernelLibraryError, match="gpiqa_get_instruction_set"):
        kernels.get_instruction_sets.__wrapped__()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_library_needs_no_symbol_newer_than_glibc_2_28():
    """A bundle for the host's platform carries this build, and promises glibc 2.28."""
    versions = re.findall(rb"GLIBC_2\.(\d+)", kernels.get_library_path().read_bytes())
    assert max(map(int, versions)) <= 28
