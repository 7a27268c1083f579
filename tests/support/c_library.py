"""Build the C library and its check program with CMake."""

from tests.support.environment import ROOT, require_program, run_command


def build_library(build_directory, *options):
    """Return the path of the library. `check_kernels` is in the same directory."""
    cmake = require_program("cmake")
    run_command([cmake, "-S", ROOT, "-B", build_directory, "-DGPIQA_CHECK_PROGRAM=ON", *options])
    run_command([cmake, "--build", build_directory, "--parallel", "2"])
    return build_directory / "libgpiqa_kernels.so"
