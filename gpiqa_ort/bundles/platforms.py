"""The platforms that a bundle can target: their wheel tags, markers and compiler triples."""

import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.requirements import Requirement

from gpiqa_ort.common.errors import GpiqaError, require_choice

MAX_GLIBC_MINOR = 28  # as in RHEL 8, Debian 10 and Ubuntu 20.04
_MACOS_VERSION = 14  # the oldest that ONNX Runtime's wheels support


@dataclass(frozen=True)
class _Platform:
    markers: tuple[str, str, str]  # sys_platform, platform_system and platform_machine
    zig_triple: str


PLATFORMS = {
    "linux-x86_64": _Platform(
        ("linux", "Linux", "x86_64"), f"x86_64-linux-gnu.2.{MAX_GLIBC_MINOR}"
    ),
    "linux-aarch64": _Platform(
        ("linux", "Linux", "aarch64"), f"aarch64-linux-gnu.2.{MAX_GLIBC_MINOR}"
    ),
    "windows-x86_64": _Platform(("win32", "Windows", "AMD64"), "x86_64-windows-gnu"),
    "windows-arm64": _Platform(("win32", "Windows", "ARM64"), "aarch64-windows-gnu"),
    "macos-arm64": _Platform(("darwin", "Darwin", "arm64"), f"aarch64-macos.{_MACOS_VERSION}.0"),
}


def get_host_platform() -> str:
    host_markers = (sys.platform, platform.system(), platform.machine())
    return next(
        (name for name, entry in PLATFORMS.items() if entry.markers == host_markers),
        "-".join(host_markers),
    )


@dataclass(frozen=True)
class WheelTarget:
    platform: str
    python: str

    @staticmethod
    def from_options(platform_name: str | None, python_version: str | None) -> "WheelTarget":
        if platform_name == "macos-x86_64":
            raise GpiqaError(
                "macos-x86_64 is not supported, because ONNX Runtime has no wheel for it after "
                "1.23; use linux-x86_64, in a virtual machine or a container on that Mac"
            )
        require_choice("platform", platform_name := platform_name or get_host_platform(), PLATFORMS)
        match = re.fullmatch(r"3\.(\d+)(\.\d+)?", python_version or platform.python_version())
        if not match or int(match[1]) < 11:
            raise GpiqaError(
                f"the Python version must be 3.11 or later, such as 3.12; got {python_version}"
            )
        return WheelTarget(platform_name, f"3.{match[1]}")

    def __str__(self) -> str:
        return f"{self.platform} with Python {self.python}"

    @property
    def system(self) -> str:
        return self.platform.partition("-")[0]

    @property
    def machine(self) -> str:
        return PLATFORMS[self.platform].markers[2].lower()

    @property
    def tags(self) -> list[str]:
        """The platform tags of the wheels that the target can install, newest first."""
        if self.system == "linux":
            versions = [*(f"_2_{minor}" for minor in range(MAX_GLIBC_MINOR, 4, -1)), "2014"]
            return [f"manylinux{version}_{self.machine}" for version in versions]
        prefix = "win" if self.system == "windows" else f"macosx_{_MACOS_VERSION}_0"
        return [f"{prefix}_{self.machine}"]

    def filter_requirements(
        self, requirements: Iterable[str], extras: Iterable[str] = ()
    ) -> list[Requirement]:
        """Return the `requirements` whose markers match this target, with the markers removed."""
        marker_names = ("sys_platform", "platform_system", "platform_machine")
        environment = dict(zip(marker_names, PLATFORMS[self.platform].markers, strict=True)) | {
            "os_name": "nt" if self.system == "windows" else "posix",
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
        }
        applicable = []
        for requirement in map(Requirement, requirements):
            marker, requirement.marker = requirement.marker, None
            if not marker or any(
                marker.evaluate(environment | {"extra": extra}) for extra in ("", *extras)
            ):
                applicable.append(requirement)
        return applicable
