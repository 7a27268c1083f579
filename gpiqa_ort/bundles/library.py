"""The C library for a bundle's platform: the installed one, or one cross-compiled with zig."""

import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

from gpiqa_ort.bundles.pip import PipError, run_pip
from gpiqa_ort.bundles.platforms import MAX_GLIBC_MINOR, PLATFORMS, get_host_platform
from gpiqa_ort.common.cache import compute_code_digest, ensure_cache_entry
from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.temporary import scratch_directory
from gpiqa_ort.kernels import LIBRARY_NAME, KernelLibraryError, get_library_path

# Pinned, because the toolchain file depends on details of zig's and CMake's behaviour.
_BUILD_TOOLS = ["ziglang==0.17.1", "cmake==4.5.2", "ninja==1.13.2"]
_TOOL_DIRECTORIES = ("ziglang", "cmake/data/bin", "bin", "Scripts")
_TOOLCHAIN_FILE = Path(__file__).with_name("zig_toolchain.cmake")
_KERNELS_DIRECTORY = Path(__file__).parents[1] / "kernels"
logger = logging.getLogger(__name__)


def ensure_library(platform: str) -> Path:
    """Return a library that loads on `platform`. Raise KernelLibraryError if the build fails."""
    installed_path = get_library_path()
    if (
        platform == get_host_platform()
        and installed_path.is_file()
        and (not platform.startswith("linux") or is_manylinux_library(installed_path))
    ):
        return installed_path
    key = compute_json_digest(
        [
            PLATFORMS[platform].zig_triple,
            compute_code_digest("kernels/**/*.[ch]", "bundles/library.py"),
            *map(compute_file_digest, (get_cmake_lists_path(), _TOOLCHAIN_FILE)),
        ]
    )
    entry_directory = ensure_cache_entry(
        "libraries", key, lambda directory: build_library(platform, directory)
    )
    return entry_directory / LIBRARY_NAME


def is_manylinux_library(path: Path) -> bool:
    """Return whether the library `path` links to glibc, and needs at most 2.MAX_GLIBC_MINOR."""
    # A version that is not numeric, such as GLIBC_ABI_DT_RELR, is newer.
    versions = re.findall(rb"\0GLIBC_(?:2\.(\d+))?", path.read_bytes())
    return bool(versions) and all(minor and int(minor) <= MAX_GLIBC_MINOR for minor in versions)


def get_cmake_lists_path() -> Path:
    """Return the project's CMakeLists.txt: a wheel has it in kernels/, a checkout at its root."""
    path = _KERNELS_DIRECTORY / "CMakeLists.txt"
    return path if path.is_file() else _KERNELS_DIRECTORY.parents[1] / path.name


def build_library(platform: str, output_directory: Path) -> None:
    """Cross-compile the library for `platform` into `output_directory`."""
    tools_directory = ensure_cache_entry(
        "compilers", compute_json_digest([_BUILD_TOOLS, get_host_platform()]), _install_build_tools
    )
    zig, cmake, ninja = (_find_tool(name, tools_directory) for name in ("zig", "cmake", "ninja"))
    logger.info("compiling the C library for %s", platform)
    with scratch_directory() as source_directory:
        shutil.copy(get_cmake_lists_path(), source_directory)
        shutil.copytree(_KERNELS_DIRECTORY, source_directory / "gpiqa_ort/kernels")
        build_directory = source_directory / "build"
        zig_cache = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(source_directory / "zig-cache")
        environment = {
            # These describe the host: a -march or a -L there would break the target's library.
            **{name: value for name, value in os.environ.items() if not _is_host_setting(name)},
            "GPIQA_ZIG": zig,
            "GPIQA_ZIG_TARGET": PLATFORMS[platform].zig_triple,
            "ZIG_GLOBAL_CACHE_DIR": zig_cache,
            "ZIG_LOCAL_CACHE_DIR": zig_cache,
        }
        options = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}", f"--toolchain={_TOOLCHAIN_FILE}"]
        _run_tool([cmake, "-S", source_directory, "-B", build_directory, *options], environment)
        _run_tool([ninja, "-C", build_directory], environment)
        shutil.copy(build_directory / LIBRARY_NAME, output_directory)


def _is_host_setting(variable_name: str) -> bool:
    return bool(re.fullmatch(r"CFLAGS|LDFLAGS|CPATH|C_INCLUDE_PATH|CMAKE_.*", variable_name))


def _install_build_tools(directory: Path) -> None:
    logger.info("downloading a C cross-compiler into the cache")
    options = ["--no-deps", "--no-compile", "--no-user", f"--target={directory}"]
    try:
        with scratch_directory() as temporary_directory:
            run_pip("install", [*options, *_BUILD_TOOLS], temporary_directory)
    except PipError as error:
        raise KernelLibraryError(f"pip could not install the cross-compiler ({error})") from error


def _find_tool(name: str, tools_directory: Path) -> str:
    search_path = os.pathsep.join(str(tools_directory / entry) for entry in _TOOL_DIRECTORIES)
    if not (path := shutil.which(name, path=search_path)):
        raise KernelLibraryError(f"{name} in {tools_directory} is not executable")
    return path


def _run_tool(command: list[str | Path], environment: dict[str, str]) -> None:
    process = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
    )
    if process.returncode:
        lines = process.stdout.decode(errors="replace").strip().splitlines() or ["no output"]
        cause = next((line for line in lines if re.search(r"\berror\b", line, re.I)), lines[-1])
        raise KernelLibraryError(f"{Path(command[0]).name} failed ({cause[:300]})")
