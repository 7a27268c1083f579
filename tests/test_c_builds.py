"""Other builds of the C library: with sanitizers, with an old compiler, and invalid."""

import platform
import re
import sys

import pytest

from gpiqa_ort.kernels import get_instruction_sets
from tests.support.c_library import build_library
from tests.support.environment import (
    ROOT,
    TWO_CHOICES,
    require_overlay,
    require_program,
    run_command,
    run_gpiqa,
)

KERNEL_TEST_COMMAND = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    ROOT / "tests/kernels",
]


def test_declared_abi_matches_onnx_runtime_header():
    [header] = require_overlay("headers").rglob("onnxruntime_c_api.h")
    include_flags = [f"-I{header.parent}", f"-I{ROOT / 'gpiqa_ort/kernels/ops'}"]
    run_command(
        [require_program("gcc"), "-fsyntax-only", *include_flags, ROOT / "tests/c/check_abi.c"]
    )


def test_kernels_pass_under_asan_and_ubsan(tmp_path):
    library = build_library(
        tmp_path, "-DGPIQA_SANITIZE=ON", f"-DCMAKE_C_COMPILER={require_program('gcc')}"
    )
    output = run_command(
        [tmp_path / "check_kernels"], env={"ASAN_OPTIONS": "detect_leaks=0"}
    ).stdout
    expected = [isa.name for isa in get_instruction_sets()] + ["generic_gemm"]
    if "avx2" in expected:
        expected += ["emulated_avxvnni", "emulated_avx512vnni"]
    assert sorted(output.split()[1::2]) == sorted(expected)
    # ASan resolves __cxa_throw at start-up, and Python does not link to libstdc++.
    preloads = (
        run_command(["gcc", f"-print-file-name={name}"]).stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    sanitizer_env = {"LD_PRELOAD": " ".join(preloads), "ASAN_OPTIONS": "detect_leaks=0"}
    run_command(KERNEL_TEST_COMMAND, env=sanitizer_env | {"GPIQA_KERNELS": library}, cwd=ROOT)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_build_omits_only_the_instruction_set_that_the_compiler_rejects(tmp_path):
    """The wrapper rejects -mavxvnni as GCC 10 does, and disables optimization to compile faster."""
    compiler = tmp_path / "gcc-without-avxvnni"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *-mavxvnni*) exit 1;; esac\n'
        f'exec {require_program("gcc")} "$@" -O0 -DGPIQA_FAST_BUILD -w\n'
    )
    compiler.chmod(0o755)
    library = build_library(tmp_path / "build", f"-DCMAKE_C_COMPILER={compiler}")
    symbols = run_command([require_program("nm"), library]).stdout
    assert set(re.findall(r" kernels_(\w+)", symbols)) == {"portable", "avx2", "avx512vnni"}
    expected = [isa.name for isa in get_instruction_sets() if isa.name != "avxvnni"]
    output = run_command([tmp_path / "build/check_kernels"]).stdout
    assert output.split()[1::2] == [*expected, "generic_gemm"]


def test_invalid_library_falls_back_to_plain_engine_with_warning(llama, tmp_path):
    (invalid_library := tmp_path / "invalid.so").write_bytes(b"not a library")
    result = run_gpiqa(
        "run",
        llama,
        "--data",
        TWO_CHOICES,
        "--out",
        tmp_path / "run",
        env={"GPIQA_KERNELS": invalid_library},
    )
    assert "engine: plain" in result.stdout
    assert "plain engine, because the C library is not available" in result.stderr
