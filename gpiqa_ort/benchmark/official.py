"""Official benchmark files: on the Hub, in a repository clone or saved by `gpiqa fetch`."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from gpiqa_ort.common.digests import compute_file_digest
from gpiqa_ort.common.errors import GpiqaError, require_choice
from gpiqa_ort.common.files import atomic_directory, write_json
from gpiqa_ort.common.hub import fetch_snapshot, list_cached_snapshots
from gpiqa_ort.common.serialization import read_json

SPLITS = ("nonparallel", "parallel")
VERSIONS = ("v1", "v0.1")
MANIFEST_NAME = "global-piqa.json"
LICENSE_NOTICE = (
    "Global PIQA (Chang et al., arXiv:2510.24081) was written and labelled by its contributors.\n"
    "Licence: CC BY-SA 4.0, https://creativecommons.org/licenses/by-sa/4.0/\n"
    "It is for evaluation only: its terms forbid training on it.\n"
)
_REVISIONS = {
    "nonparallel": "6777742fa3634c0583cda3b7f8a482ea7b1b0937",
    "parallel": "b0b18516a8bc2cb1106bce3dd4db32848ca715ea",
}
_VARIETY_COUNTS = {
    ("nonparallel", "v1"): 136,
    ("nonparallel", "v0.1"): 116,
    ("parallel", "v1"): 131,
}


class Release(msgspec.Struct, frozen=True):
    split: str
    version: str

    @staticmethod
    def from_options(split: str | None, version: str | None) -> "Release":
        release = Release(split or SPLITS[0], version or VERSIONS[0])
        require_choice("split", release.split, SPLITS)
        require_choice("benchmark version", release.version, VERSIONS)
        if (release.split, release.version) not in _VARIETY_COUNTS:
            raise GpiqaError("the parallel split exists only in v1; omit the benchmark version")
        return release

    @property
    def repository(self) -> str:
        return f"mrlbenchmarks/global-piqa-{self.split}"

    @property
    def revision(self) -> str:
        return _REVISIONS[self.split]

    @property
    def subdirectory(self) -> str:
        return "data" if self.version == "v1" else "data_v0p1"

    @property
    def variety_count(self) -> int:
        return _VARIETY_COUNTS[self.split, self.version]

    def list_files(self, repository_directory: Path) -> list[Path]:
        return sorted((repository_directory / self.subdirectory).glob(f"{self.split}_*.tsv"))


def infer_split(path: Path) -> str | None:
    return next((split for split in SPLITS if path.name.lower().startswith(f"{split}_")), None)


def download_release(release: Release, languages: Sequence[str] = ()) -> list[Path]:
    """Download the files of `languages`, or all files if `release` lacks one of them."""
    prefix = f"{release.subdirectory}/{release.split}_"
    requested_names = [f"{prefix}{language}.tsv" for language in languages]

    def select_names(names: list[str]) -> list[str]:
        if requested_names and set(requested_names) <= set(names):
            return requested_names
        release_names = [
            name for name in names if name.startswith(prefix) and name.endswith(".tsv")
        ]
        if len(release_names) != release.variety_count:
            raise GpiqaError(
                f"{release.repository} has {len(release_names)} files that match {prefix}*.tsv, "
                f"expected {release.variety_count}; download them and pass the directory as --data"
            )
        return release_names

    remedy = "run `gpiqa fetch --out DIR` on a connected machine and pass DIR as --data"
    snapshot = fetch_snapshot(release.repository, "dataset", release.revision, select_names, remedy)
    downloaded_names = [
        f"{release.subdirectory}/{file.name}" for file in release.list_files(snapshot)
    ]
    return [snapshot / name for name in select_names(downloaded_names)]


def iter_cached_files() -> Iterator[tuple[Release, Path]]:
    """Yield the files of every release and every revision in the Hub cache."""
    for release in (Release(*key) for key in _VARIETY_COUNTS):
        for snapshot in list_cached_snapshots(release.repository, "dataset"):
            yield from ((release, file) for file in release.list_files(snapshot))


def save_release(release: Release, output_directory: Path) -> None:
    """Copy the files of `release`, its licence and a manifest with their digests."""
    files = download_release(release)
    with atomic_directory(output_directory) as temporary_directory:
        for file in files:
            shutil.copyfile(file, temporary_directory / file.name)
        (temporary_directory / "LICENSE.txt").write_text(LICENSE_NOTICE, encoding="utf-8")
        manifest = {"split": release.split, "version": release.version}
        digests = {file.name: compute_file_digest(file) for file in files}
        write_json(
            temporary_directory / MANIFEST_NAME,
            manifest | {"revision": release.revision, "files": digests},
        )


def open_saved_release(directory: Path) -> tuple[Release, list[Path]]:
    """Verify the files that `save_release` wrote to `directory` against their digests."""
    match read_json(directory / MANIFEST_NAME):
        case {"split": str(split), "version": str(version), "files": dict(digests)}:
            files = [directory / Path(name).name for name in digests]
        case _:
            raise GpiqaError(f"{directory / MANIFEST_NAME} is corrupt; fetch the benchmark again")
    for file in files:
        if not file.is_file() or compute_file_digest(file) != digests.get(file.name):
            raise GpiqaError(
                f"{file} is missing or has changed since it was fetched; fetch it again, or "
                f"remove {MANIFEST_NAME} to score the modified files"
            )
    return Release.from_options(split, version), files
