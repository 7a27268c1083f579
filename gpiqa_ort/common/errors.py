"""User-facing exceptions and argument validation."""

import errno
import importlib.util
import os
import re
from collections.abc import Collection

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHORT_WRITE_PATTERN = re.compile(r"\d+ requested and \d+ written")  # numpy's tofile omits errno


class GpiqaError(Exception):
    """An error that the user can fix. Its one-line message states the cause and the remedy."""


class SignatureMismatchError(GpiqaError):
    """The output directory holds a run other than the requested one."""

    requested_signature: str


def find_storage_error(error: Exception) -> OSError | None:
    """Return `error` as an OSError with an errno if a write ran out of space, else None."""
    if isinstance(error, OSError) and error.errno:
        return error if error.errno in _STORAGE_ERRNOS else None
    if isinstance(error, GpiqaError):
        return None
    if _SHORT_WRITE_PATTERN.search(str(error)):
        cause = f"{os.strerror(errno.ENOSPC)}, or a quota or file size limit was reached"
        return OSError(errno.ENOSPC, cause)
    for (
        error_code
    ) in _STORAGE_ERRNOS:  # native libraries quote strerror in their own exception types
        if os.strerror(error_code) in str(error):
            return OSError(error_code, os.strerror(error_code))
    return None


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise GpiqaError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_at_least(name: str, value: float | None, minimum: float) -> None:
    if value is not None and not minimum <= value < 2**63:
        raise GpiqaError(f"{name} must be at least {minimum}; got {value!r}")


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise GpiqaError(f"{purpose} needs the [{extra}] extra: pip install 'gpiqa_ort[{extra}]'")
