"""Run aarch64 programs under qemu-user, from the overlay that setup_aarch64.sh installs."""

import sys

from tests.support.environment import ROOT, require_dependency, require_overlay, run_command

PYTHON_VERSION = "3.11"
# cortex-a53 has only NEON, cortex-a76 adds dotprod, and neoverse-v1 adds i8mm and SVE.
CPU_MODELS = ("cortex-a53", "cortex-a76", "neoverse-v1")


def require_python():
    """Return the emulated interpreter, which reads its CPU model from QEMU_CPU."""
    python = require_overlay("aarch64") / "python"
    return require_dependency(python.is_file() and python, "a complete aarch64 overlay")


def run_python(cpu_model, *arguments, env=None, **options):
    """Run the emulated interpreter, which can import ONNX Runtime and this checkout."""
    env = {"QEMU_CPU": cpu_model, "PYTHONPATH": ROOT} | (env or {})
    return run_command([require_python(), *arguments], env=env, **options)


def run_executable(cpu_model, *command, **options):
    """Run an aarch64 executable that is static or needs at most glibc 2.28."""
    prefix = require_python().parent / "qemu"
    emulator = [prefix / "bin/qemu-execve-aarch64", "-cpu", cpu_model]
    return run_command(
        [*emulator, "-L", prefix / "aarch64-conda-linux-gnu/sysroot", *command], **options
    )


def compile_bytecode(directory):
    """Compile the packages in `directory` on the host, which is far faster than under qemu."""
    unused_directories = "tests?|tools|transformers|quantization|backend|reference|physics"
    run_command(
        [sys.executable, "-m", "compileall", "-q", "-x", f"/({unused_directories})/", directory]
    )
