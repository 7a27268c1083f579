"""The C library in a bundle: cross-builds for macOS and Windows, and when the host's is used."""

import logging
import re
import zipfile

import lief
import pytest

import gpiqa_ort
from gpiqa_ort.bundles import library
from gpiqa_ort.kernels import get_library_path
from tests.support import bundles
from tests.support.environment import ROOT


@pytest.fixture(autouse=True)
def _use_link_check_toolchain(monkeypatch):
    monkeypatch.setattr(library, "_TOOLCHAIN_FILE", ROOT / "tests/c/link_check_toolchain.cmake")


def assert_exports_and_kernels(content, kernel_names):
    """The exports are the host library's. A kernel table contains its name as a string."""
    exports, expected = (
        {function.name.removeprefix("_") for function in binary.exported_functions}
        for binary in (lief.parse(content), lief.parse(get_library_path()))
    )
    exports -= {"_mh_dylib_header", "__dso_handle"}  # added by the Mach-O linker
    assert exports == expected and "RegisterCustomOps" in exports
    assert all(name.encode() + b"\0" in content for name in kernel_names)


def test_macos_library_has_the_exports_and_the_arm_kernels():
    content = library.ensure_library("macos-arm64").read_bytes()
    binary = lief.parse(content)
    assert binary.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64
    assert binary.build_version.minos[0] <= 14
    assert binary.has_code_signature  # Apple silicon loads no unsigned code
    assert [entry.name for entry in binary.libraries][1:] == ["/usr/lib/libSystem.B.dylib"]
    assert_exports_and_kernels(content, ["neondot"])


def test_windows_bundle_contains_all_dependencies_and_the_library(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-march=a-host-only-cpu")
    target = {"platform": "windows-x86_64", "python_version": "3.12"}
    summary = gpiqa_ort.bundle(llama, "sample", tmp_path / "a.zip", wheels=True, **target)
    assert not summary["plain_engine_only"]
    wheels = bundles.extract_wheels(tmp_path / "a.zip", tmp_path)
    markers = ("nt", "win32", "Windows", "AMD64")
    bundles.assert_dependencies_complete(wheels, "win_amd64", markers, "3.12")
    assert "colorama" in wheels
    content = bundles.read_library(wheels["gpiqa-ort"])
    binary = lief.parse(content)
    assert binary.header.machine == lief.PE.Header.MACHINE_TYPES.AMD64
    assert_exports_and_kernels(content, ["avx2", "avxvnni", "avx512vnni"])


@pytest.mark.parametrize(
    ("versions", "is_reused"),
    [
        ([b"GLIBC_2.2.5", b"GLIBC_2.28"], True),
        ([b"GLIBC_2.2.5", b"GLIBC_2.29"], False),
        ([b"GLIBC_2.2.5", b"GLIBC_ABI_DT_RELR"], False),
        ([], False),  # musl
    ],
)
def test_host_library_is_reused_only_if_glibc_2_28_loads_it(
    tmp_path, monkeypatch, versions, is_reused
):
    (path := tmp_path / "host.so").write_bytes(b"\0".join([b"", *versions, b""]))
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "get_host_platform", lambda: "linux-x86_64")
    monkeypatch.setattr(library, "get_library_path", lambda: path)
    monkeypatch.setattr(library, "build_library", lambda platform, directory: None)
    assert (library.ensure_library("linux-x86_64") == path) == is_reused


def test_bundle_without_a_compiler_has_the_plain_engine_and_warns(
    llama, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    (pip_wheel := tmp_path / "pip-1-py3-none-any.whl").touch()
    monkeypatch.setattr("gpiqa_ort.workflows.bundle.download_dependencies", lambda *_: [pip_wheel])
    with caplog.at_level(logging.WARNING):
        summary = gpiqa_ort.bundle(
            llama, "sample", tmp_path / "a.zip", wheels=True, platform="windows-arm64"
        )
    assert summary["plain_engine_only"] and summary["wheels"][0].endswith("-any.whl")
    assert re.search("only the plain engine.*No matching distribution.*ziglang", caplog.text)
    instructions = zipfile.Path(tmp_path / "a.zip", "INSTALL.txt").read_text("utf-8")
    assert "only the plain engine" in instructions and r"env\Scripts\gpiqa run" in instructions
