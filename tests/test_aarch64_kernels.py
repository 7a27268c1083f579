"""The AArch64 kernels and each target, compared with the aarch64 ONNX Runtime under qemu."""

import platform
import re

import numpy as np
import pytest
from filelock import FileLock

from gpiqa_ort.kernels import get_instruction_sets
from tests.support.aarch64 import CPU_MODELS, run_executable, run_python
from tests.support.c_library import build_library
from tests.support.environment import require_program, run_command
from tests.support.matmul_cases import CASES, compute_kernel_output, compute_stock_output

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates ARM on x86-64")
# CPU model: its target, and the instruction sets with a GEMM that it must detect
CPU_KERNELS = {
    "cortex-a53": ("arm-neon", ["neon"]),
    "cortex-a76": ("arm-dotprod", ["neondot", "neon"]),
    "neoverse-v1": ("arm-dotprod", ["neondot", "neon"]),
}


@pytest.fixture(scope="module")
def library(session_directory):
    compiler = require_program("aarch64-linux-gnu-gcc")
    # The check program is static, because the compiler's glibc is newer than the emulator's.
    options = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    with FileLock(session_directory / "aarch64.lock"):
        directory = session_directory / "aarch64"
        return build_library(directory, f"-DCMAKE_C_COMPILER={compiler}", *options)


def assert_close(actual, expected, label):
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max(), label


def disassemble(library, function):
    """Return the (address, text) of the instructions of every function with that name."""
    objdump = [require_program("aarch64-linux-gnu-objdump"), "-d", "--no-show-raw-insn", library]
    bodies = re.findall(rf"<{function}[.\w]*>:\n(.*?)\n\n", run_command(objdump).stdout, re.DOTALL)
    lines = re.findall(r"^ *(\w+):\s+(.*)", "\n".join(bodies), re.MULTILINE)
    return [(int(address, 16), text) for address, text in lines]


def find_loops(instructions):
    """Yield the instructions from the target of each backward branch to that branch."""
    indices = {address: index for index, (address, _) in enumerate(instructions)}
    for end, (_, text) in enumerate(instructions):
        branch = re.match(r"(?:b|b\.\w+|[ct]bn?z)\s.*?(\w+) <", text)
        if branch and (start := indices.get(int(branch[1], 16), end)) < end:
            yield [text for _, text in instructions[start : end + 1]]


def test_check_program_passes(library):
    output = run_executable("cortex-a76", library.with_name("check_kernels")).stdout
    assert output.split()[1::2] == ["neondot", "neon", "portable", "generic_gemm"]


@pytest.mark.parametrize("cpu_model", CPU_MODELS)
def test_kernels_and_targets_match_onnx_runtime(library, cpu_model, tmp_path):
    path = tmp_path / "outputs.npz"
    run_python(cpu_model, "-m", "tests.support.matmul_cases", path, env={"GPIQA_KERNELS": library})
    outputs = dict(np.load(path))
    target, isa_names = CPU_KERNELS[cpu_model]
    assert {key.split("/")[0] for key in outputs} == {"stock", *isa_names}
    for name in CASES:
        arm_output, x86_output = outputs[f"stock/{name}"], compute_stock_output(name)
        for isa_name in isa_names:
            assert_close(outputs[f"{isa_name}/{target}/{name}"], arm_output, (isa_name, name))
            assert_close(outputs[f"{isa_name}/x86/{name}"], x86_output, (isa_name, name))
        for isa in (isa for isa in get_instruction_sets() if isa.nr):
            assert_close(compute_kernel_output(name, isa, target), arm_output, (isa.name, name))
            assert_close(compute_kernel_output(name, isa, "x86"), x86_output, (isa.name, name))
    with pytest.raises(AssertionError):  # the tolerance tells the targets apart
        assert_close(compute_stock_output("int4"), outputs["stock/int4"], "int4")


@pytest.mark.parametrize(
    ("function", "mnemonic", "product_count", "max_length", "kernel_count"),
    [
        # One K group of a 6 x 8 tile, in each of 10 combinations of weight format and scheme.
        ("dispatch_int8_microkernel", "sdot", 96, 210, 10),
        # One K group of an 8 x 8 and of a 4 x 16 tile, for neon and for neondot.
        ("dispatch_f32_microkernel", "fmla", 256, 320, 4),
    ],
)
def test_tile_loops_do_not_spill(
    library, function, mnemonic, product_count, max_length, kernel_count
):
    loops = [
        loop
        for loop in find_loops(disassemble(library, function))
        if len(loop) <= max_length
        and sum(text.startswith(mnemonic) for text in loop) == product_count
        and not any(text.startswith("st") or "[sp" in text for text in loop)
    ]
    assert len(loops) == kernel_count


@pytest.mark.parametrize("function", ["multiply_cache", "run_logits_task"])
def test_attention_and_logits_are_vectorized(library, function):
    instructions = disassemble(library, function)
    assert sum(bool(re.match(r"fmla\s+v\d+\.4s", text)) for _, text in instructions) >= 8
