"""The wheel of gpiqa_ort itself for a target platform."""

import importlib.metadata
import shutil
import zipfile
from pathlib import Path

from packaging.utils import parse_wheel_filename

from gpiqa_ort.bundles.library import get_cmake_lists_path
from gpiqa_ort.bundles.platforms import WheelTarget
from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.version import __version__
from gpiqa_ort.kernels import LIBRARY_NAME


def copy_package_wheel(wheel: Path, target: WheelTarget, directory: Path) -> Path:
    try:
        name, _, _, tags = parse_wheel_filename(wheel.name)
    except ValueError as error:
        raise GpiqaError(f"{wheel} is not a wheel ({get_first_line(error)})") from error
    system, machine = target.system[:3], target.machine
    matches_platform = any(
        system in tag.platform and tag.platform.endswith(machine) for tag in tags
    )
    if name != "gpiqa-ort" or not matches_platform or not zipfile.is_zipfile(wheel):
        raise GpiqaError(f"{wheel} is not a wheel of gpiqa_ort for {target.platform}")
    return Path(shutil.copy(wheel, directory))


def read_package_license() -> str:
    return importlib.metadata.distribution("gpiqa_ort").read_text("licenses/LICENSE") or ""


def build_package_wheel(target: WheelTarget, library: Path | None, directory: Path) -> Path:
    """Repack the installed package as a wheel in `directory`, with `library` if it is not None.

    The C sources are included, so that the installed copy can make bundles too.
    """
    from wheel.wheelfile import WheelFile  # a minimal install lacks it

    tag = f"py3-none-{target.tags[0] if library else 'any'}"
    stem = f"gpiqa_ort-{__version__}"
    path, package = directory / f"{stem}-{tag}.whl", Path(__file__).parents[1]
    files = {
        file.relative_to(package.parent).as_posix(): file
        for file in package.rglob("*")
        if file.is_file() and file.suffix not in {".pyc", ".so"}
    }
    files["gpiqa_ort/kernels/CMakeLists.txt"] = get_cmake_lists_path()
    if library:
        files[f"gpiqa_ort/kernels/{LIBRARY_NAME}"] = library
    distribution = importlib.metadata.distribution("gpiqa_ort")
    with WheelFile(str(path), "w") as wheel:
        for name, file in sorted(files.items()):
            wheel.write(str(file), name)
        for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
            wheel.writestr(f"{stem}.dist-info/{name}", distribution.read_text(name) or "")
        wheel_metadata = (
            f"Wheel-Version: 1.0\nGenerator: gpiqa\nRoot-Is-Purelib: false\nTag: {tag}\n"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", wheel_metadata)
    return path
