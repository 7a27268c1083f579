"""Files from the Hugging Face Hub, or from its cache when the Hub is unreachable."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.serialization import decode_json

_TIMEOUT_SECONDS = 5
_MAX_CONCURRENT_DOWNLOADS = 8
# Stored beside the snapshots, so that a copied Hugging Face cache includes it.
_LISTING_FILE = "gpiqa_listing.json"


class _Listing(msgspec.Struct, frozen=True):
    commit: str
    file_names: list[str]


class Snapshot(msgspec.Struct, frozen=True):
    """One commit of a repository. `file_names` lists all of its files, downloaded or not."""

    repository: str
    repository_type: str
    commit: str
    file_names: list[str]
    offline_remedy: str
    connection_error: str | None = None  # set if `file_names` is the cached listing

    @property
    def directory(self) -> Path:
        return _get_snapshot_directory(self.repository, self.repository_type, self.commit)

    def download(self, file_names: Sequence[str]) -> Path:
        """Return `directory` once it contains every file in `file_names`."""
        import huggingface_hub

        missing = [name for name in file_names if not (self.directory / name).is_file()]
        cause = self.connection_error
        if missing and not cause:
            # Given a branch, the client silently substitutes another commit's cached file.
            download_file = functools.partial(
                huggingface_hub.hf_hub_download,
                self.repository,
                repo_type=self.repository_type,
                revision=self.commit,
            )
            try:
                with ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS) as executor:
                    list(executor.map(download_file, missing))
            except Exception as error:  # the HTTP client's error types differ between releases
                cause = get_first_line(error)
        if missing := [name for name in missing if not (self.directory / name).is_file()]:
            raise GpiqaError(
                f"could not download {missing[0]} of {self.repository} ({str(cause)[:120]}) and "
                f"it is not in the cache; {self.offline_remedy}"
            )
        return self.directory


def open_snapshot(
    repository: str, repository_type: str, revision: str | None, offline_remedy: str
) -> Snapshot:
    """List `repository` at `revision`. If the Hub is unreachable, use the last stored listing.

    The cached files cannot replace the listing, because they may be any subset of the repository.
    """
    import huggingface_hub
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    path = _get_repository_directory(repository, repository_type) / _LISTING_FILE
    connection_error = None
    try:
        info = huggingface_hub.HfApi().repo_info(
            repository, repo_type=repository_type, revision=revision, timeout=_TIMEOUT_SECONDS
        )
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        raise GpiqaError(
            f"the Hub has no {repository_type} {repository} at revision {revision or 'main'} that "
            "you may read; check the name, or log in with `hf auth login` if it is gated"
        ) from error
    except Exception as error:  # the HTTP client's error types differ between releases
        connection_error = get_first_line(error)[:120]
        if revision or not path.is_file():
            raise GpiqaError(
                f"could not list {repository} on the Hub ({connection_error}) and no complete "
                f"download of it is recorded in the cache; {offline_remedy}"
            ) from error
        listing = decode_json(_Listing, path.read_bytes(), path)
    else:
        listing = _Listing(str(info.sha), [file.rfilename for file in info.siblings or []])
        if not revision:
            with contextlib.suppress(OSError):  # the cache may be read-only
                write_json(path, listing)
    return Snapshot(
        repository,
        repository_type,
        listing.commit,
        listing.file_names,
        offline_remedy,
        connection_error,
    )


def fetch_snapshot(
    repository: str,
    repository_type: str,
    commit: str,
    select_files: Callable[[list[str]], list[str]],
    offline_remedy: str,
) -> Path:
    """Return the snapshot directory of a pinned `commit`, with the files from `select_files`.

    `select_files` must raise GpiqaError if the list lacks a required file. A cached snapshot that
    passes this check is used without a request.
    """
    directory = _get_snapshot_directory(repository, repository_type, commit)
    cached_paths = (path for path in directory.rglob("*") if path.is_file())
    with contextlib.suppress(GpiqaError):
        select_files([path.relative_to(directory).as_posix() for path in cached_paths])
        return directory
    snapshot = open_snapshot(repository, repository_type, commit, offline_remedy)
    return snapshot.download(select_files(snapshot.file_names))


def list_cached_snapshots(repository: str, repository_type: str) -> list[Path]:
    return sorted(_get_repository_directory(repository, repository_type).glob("snapshots/*"))


def _get_repository_directory(repository: str, repository_type: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "--".join([f"{repository_type}s", *repository.split("/")]))


def _get_snapshot_directory(repository: str, repository_type: str, commit: str) -> Path:
    return _get_repository_directory(repository, repository_type) / "snapshots" / commit
