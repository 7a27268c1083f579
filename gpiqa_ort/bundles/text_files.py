"""The text files of a bundle: its instructions and its licences."""

import re
import shlex

from gpiqa_ort.benchmark.items import ItemSet
from gpiqa_ort.benchmark.official import LICENSE_NOTICE
from gpiqa_ort.bundles.archive import WHEELS_DIRECTORY
from gpiqa_ort.bundles.package_wheel import read_package_license
from gpiqa_ort.bundles.platforms import WheelTarget
from gpiqa_ort.model.directory import ModelDirectory

REQUIREMENTS_FILE = f"{WHEELS_DIRECTORY}/requirements.txt"
_UNPACKED_DIRECTORY = "unpacked"


def format_instructions(
    file_name: str,
    model_names: list[str],
    target: WheelTarget | None,
    wheel_names: list[str],
    *,
    is_minimal: bool,
    plain_engine_only: bool,
) -> str:
    """`target` is None for a bundle without wheels."""
    is_windows = target is not None and target.system == "windows"
    if not re.fullmatch(r"[\w.+-]+", file_name):
        file_name = f'"{file_name}"' if is_windows else shlex.quote(file_name)
    if target:
        python, prefix = ("python", "env\\Scripts\\") if is_windows else ("python3", "env/bin/")
        source, wheels = _UNPACKED_DIRECTORY, f"{_UNPACKED_DIRECTORY}/{WHEELS_DIRECTORY}"
        # pip runs from its wheel: Debian omits ensurepip, and an installed pip takes 25 MB.
        pip_wheel = next(name for name in wheel_names if name.startswith("pip-"))
        lines = [
            f"To install, on {target}:",
            f"    {python} -m zipfile -e {file_name} {source}",
            f"    {python} -m venv --without-pip env",
            f"    {prefix}python {wheels}/{pip_wheel}/pip install --no-index --no-deps "
            f"--no-compile --find-links {wheels} -r {source}/{REQUIREMENTS_FILE}",
            f"You can then delete {file_name} and {wheels}.",
        ]
    else:
        prefix, source = "", file_name
        lines = ["This bundle has no wheels, so gpiqa must be installed already."]
    if plain_engine_only:
        lines.append("It has only the plain engine: no C library for that platform.")
    model = source + (" --bundled NAME" if len(model_names) > 1 else "")
    lines += [
        "",
        "To evaluate a model, and to measure its latency and memory:",
        f"    {prefix}gpiqa run {model} --out run",
        f"    {prefix}gpiqa bench {model} --out bench.json",
    ]
    if is_minimal:
        lines += [
            "To compare runs, with the baseline first:",
            f"    {prefix}gpiqa compare RUN RUN",
            "This is a minimal install. Copy the results to a full one for `gpiqa report`.",
        ]
    else:
        lines += ["To do that for all models:", f"    {prefix}gpiqa sweep {source} --out sweep"]
    return "\n".join([*lines, "", "Models:", *(f"    {name}" for name in model_names), ""])


def format_licences(models: list[ModelDirectory], items: ItemSet) -> str:
    collections = {item.collection for item in items.items}
    parts = [LICENSE_NOTICE] if "benchmark" in collections else []
    if collections & {"custom", "text"}:
        parts.append("Custom items are under the terms of whoever supplied them.\n")
    parts += [
        f"The model {model.name} is under its authors' licence: see any LICENSE or README.md in "
        f"its directory, or its source ({model.build_summary().source or 'not recorded'}).\n"
        for model in models
    ]
    parts.append("Each wheel holds its own licence. That of gpiqa, and of its sample items:\n")
    return "\n".join([*parts, read_package_license()])
