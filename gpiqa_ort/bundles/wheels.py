"""Download the wheels that gpiqa_ort depends on, for a target platform."""

import email
import hashlib
import re
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from gpiqa_ort.bundles.pip import PipError, run_pip
from gpiqa_ort.bundles.platforms import WheelTarget
from gpiqa_ort.common.errors import GpiqaError

_METADATA_PATTERN = re.compile(r"[^/]+\.dist-info/METADATA")
_MAX_DOWNLOAD_ROUNDS = 10
# Not needed to run, bench or compare a local model. tokenizers also requires huggingface-hub, but
# imports it only to download, and rich imports the last two only to render code and Markdown.
NON_MINIMAL_PACKAGES = frozenset(
    {"datasets", "huggingface-hub", "matplotlib", "openpyxl", "pyarrow", "wheel"}
    | {"markdown-it-py", "pygments"}
)


def download_dependencies(
    roots: list[str], target: WheelTarget, excluded_names: Collection[str], directory: Path
) -> list[Path]:
    """Download the requirements `roots` and their dependencies, and return the wheels' paths.

    The packages in `excluded_names` are omitted, with the dependencies that only they have.

    pip resolves versions for `target`, but evaluates markers for the host. The requirements are
    therefore re-evaluated for `target`, and pip is run again with those that it omitted.
    """
    requirements = _resolve_dependencies(roots, [], target, excluded_names)[1]
    for attempt in range(_MAX_DOWNLOAD_ROUNDS):
        downloaded = _download_wheels(requirements, target, directory / str(attempt))
        wheels, missing = _resolve_dependencies(roots, downloaded, target, excluded_names)
        if not missing:
            return sorted(wheels)
        requirements += missing
    raise GpiqaError(f"pip downloaded no wheel of {missing[0]} for {target}; nothing was written")


def format_requirements(wheels: Iterable[Path]) -> str:
    """Return a pip requirements file that pins `wheels`, except pip's, by version and hash."""
    lines = []
    for wheel in wheels:
        name, version, _, _ = parse_wheel_filename(wheel.name)
        if name == "pip":
            continue
        with wheel.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        lines.append(f"{name}=={version} --hash=sha256:{digest}\n")
    return "".join(lines)


def _resolve_dependencies(
    roots: list[str], wheel_paths: list[Path], target: WheelTarget, excluded_names: Collection[str]
) -> tuple[set[Path], list[Requirement]]:
    """Return the transitive closure of `roots` in `wheel_paths`, and the unmet requirements."""
    wheels_by_name = {parse_wheel_filename(wheel.name)[0]: wheel for wheel in wheel_paths}
    pending = target.filter_requirements(roots)
    visited, dependencies, missing = set(), set(), []
    while pending:
        requirement = pending.pop(0)
        name = canonicalize_name(requirement.name)
        if requirement in visited or name in excluded_names:
            continue
        visited.add(requirement)
        wheel = wheels_by_name.get(name)
        if wheel and requirement.specifier.contains(
            parse_wheel_filename(wheel.name)[1], prereleases=True
        ):
            dependencies.add(wheel)
            pending += target.filter_requirements(read_requirements(wheel), requirement.extras)
        else:
            missing.append(requirement)
    return dependencies, missing


def _download_wheels(
    requirements: list[Requirement], target: WheelTarget, directory: Path
) -> list[Path]:
    options = ["--implementation=cp", f"--python-version={target.python}", f"--dest={directory}"]
    options += (f"--platform={tag}" for tag in target.tags)
    try:
        run_pip("download", [*options, *map(str, requirements)], directory.parent)
    except PipError as error:
        raise GpiqaError(
            f"a wheel for {target} is missing ({error}); nothing was written. Check that pip "
            "reaches its index, or choose another Python version"
        ) from error
    return list(directory.glob("*.whl"))


def read_requirements(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        metadata_name = next(filter(_METADATA_PATTERN.fullmatch, archive.namelist()))
        return email.message_from_bytes(archive.read(metadata_name)).get_all("Requires-Dist", [])
