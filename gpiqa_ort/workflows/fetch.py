"""The `fetch` command: download the benchmark for offline runs."""

from pathlib import Path
from typing import Unpack

from gpiqa_ort.benchmark.official import Release, save_release
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.options.data import ReleaseKwargs
from gpiqa_ort.options.definition import expand_options


@expand_options
def fetch(out: PathLike, **options: Unpack[ReleaseKwargs]) -> Json:
    """Save one split into `out`. A run with `out` as its data recognizes it as official."""
    release = Release.from_options(options["split"], options["benchmark_version"])
    output_directory = Path(out).expanduser()
    save_release(release, output_directory)
    return {
        "folder": str(output_directory),
        "split": release.split,
        "benchmark_version": release.version,
        "varieties": release.variety_count,
    }
