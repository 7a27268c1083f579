"""Inspect a bundle's wheels and C library, and follow its instructions without a network."""

import email
import shlex
import zipfile

import lief
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tests.support.environment import run_command, wrap_without_network

lief.disable_leak_warning()

MAX_MINIMAL_INSTALL_BYTES = 250 * 10**6
_MARKER_NAMES = ("os_name", "sys_platform", "platform_system", "platform_machine")


def extract_wheels(bundle, directory):
    """Extract `bundle` into `directory`, and return its wheels by package name."""
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(directory)
    return {parse_wheel_filename(path.name)[0]: path for path in directory.glob("wheels/*.whl")}


def get_wheelhouse_env(directory):
    """Return the variables that limit pip to the wheels of the extracted bundle `directory`."""
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(directory / "wheels")}


def assert_dependencies_complete(wheels, tag, markers, python_version):
    environment = dict(zip(_MARKER_NAMES, markers, strict=True), extra="")
    environment |= {"python_version": python_version, "python_full_version": f"{python_version}.0"}
    for path in wheels.values():
        platforms = [wheel_tag.platform for wheel_tag in parse_wheel_filename(path.name)[3]]
        assert any(name == "any" or tag in name for name in platforms)
        entries = zipfile.Path(path).iterdir()
        [dist_info] = (entry for entry in entries if entry.name.endswith(".dist-info"))
        metadata = email.message_from_bytes((dist_info / "METADATA").read_bytes())
        for requirement in map(Requirement, metadata.get_all("Requires-Dist", [])):
            if not requirement.marker or requirement.marker.evaluate(environment):
                version = parse_wheel_filename(wheels[canonicalize_name(requirement.name)].name)[1]
                assert requirement.specifier.contains(version, prereleases=True)
    assert "cp" + python_version.replace(".", "") in wheels["numpy"].name
    assert tag in wheels["gpiqa-ort"].name


def read_library(wheel):
    return zipfile.Path(wheel, "gpiqa_ort/kernels/libgpiqa_kernels.so").read_bytes()


def get_glibc_minor(library):
    """Return the minor version of the oldest glibc that can load the ELF bytes `library`."""
    binary = lief.parse(library)
    return max(
        int(version.name.split(".")[1])
        for requirement in binary.symbols_version_requirement
        for version in requirement.get_auxiliary_symbols()
    )


def read_commands(bundle):
    """Return the indented commands of INSTALL.txt, as argument lists."""
    instructions = zipfile.Path(bundle, "INSTALL.txt").read_text("utf-8")
    lines = instructions.partition("Models:")[0].splitlines()
    return [shlex.split(line) for line in lines if line.startswith(" ")]


def run_offline(directory, *command, status=0):
    """Run `command` in `directory`, with no network, no inherited variables and a new home."""
    (home := directory / "home").mkdir(exist_ok=True)
    prefix = ["env", "-i", f"HOME={home}", "PATH=/usr/bin:/bin", "PIP_CONFIG_FILE=/dev/null"]
    return run_command(wrap_without_network([*prefix, *command]), status, cwd=directory)


def get_disk_usage_bytes(directory):
    return int(run_command(["du", "--summarize", "--block-size=1", directory]).stdout.split()[0])
