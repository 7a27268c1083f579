"""CPU and memory limits, memory usage, and a description of the machine."""

import contextlib
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpiqa_ort.common.errors import GpiqaError

CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_FEATURE_PATTERN = re.compile(r"avx|fma|amx|asimd|i8mm|sve|bf16")
_FREE_MEMORY_FRACTION = 0.8


def _read_optional_text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8")
    return ""


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield the process's cgroups (v2 and v1) and their ancestors, whose limits all apply."""
    yield from (CGROUP_ROOT, CGROUP_ROOT / controller)
    for line in _read_optional_text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            yield from (
                CGROUP_ROOT / controllers / ancestor for ancestor in (cgroup, *cgroup.parents)
            )


def _read_integers(cgroup: Path, *names: str) -> list[int]:
    fields = " ".join(_read_optional_text(cgroup / name) for name in names).split()
    return [int(field) for field in fields if field.isdigit()]


def get_default_thread_count() -> int:
    """Return the physical core count, capped by the CPU affinity and the cgroup quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for cgroup in _iter_cgroups("cpu"):
        match _read_integers(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return max(1, min(limits))


def get_resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _get_cgroup_used_bytes(cgroup: Path) -> int:
    """Return the memory that all processes in `group` use, less reclaimable page cache."""
    usage = _read_integers(cgroup, "memory.current", "memory.usage_in_bytes")
    if not usage:
        return get_resident_bytes()
    counters = dict(
        re.findall(r"^(\w+) (\d+)$", _read_optional_text(cgroup / "memory.stat"), re.MULTILINE)
    )

    def get_counter(v2_name: str, v1_name: str) -> int:
        return int(counters.get(v1_name) or counters.get(v2_name) or 0)

    page_cache = sum(
        get_counter(name, f"total_{name}") for name in ("active_file", "inactive_file")
    )
    # Mapped pages, such as a model's weights, are in use and count as resident.
    return usage[0] - max(0, page_cache - get_counter("file_mapped", "total_mapped_file"))


def get_default_memory_bytes() -> int:
    """Return the resident memory plus a fraction of the memory available to the cgroup."""
    free_bytes = [int(psutil.virtual_memory().available)]
    for cgroup in _iter_cgroups("memory"):
        limits = _read_integers(cgroup, "memory.max", "memory.limit_in_bytes")
        free_bytes += [limit - _get_cgroup_used_bytes(cgroup) for limit in limits]
    return get_resident_bytes() + int(_FREE_MEMORY_FRACTION * max(0, min(free_bytes)))


def get_peak_memory_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    # On Linux, ru_maxrss includes the peak of the parent process.
    if match := re.search(r"VmHWM:\s*(\d+)", _read_optional_text(Path("/proc/self/status"))):
        return int(match[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def parse_size(size: str | int, name: str = "memory") -> int:
    """Convert `size`, a byte count or a string such as `1.5GB` or `512MiB`, to bytes."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise GpiqaError(f"{name} must be a size such as 1.5GB or 512MiB; got {size!r}")
    exponent = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** exponent)


def get_architecture() -> str:
    """Return the CPU architecture, named as on Linux on every operating system."""
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@dataclass(frozen=True)
class Machine:
    cpu: str
    cpu_features: list[str]
    architecture: str
    system: str
    cores: int
    memory_bytes: int
    python: str

    def __str__(self) -> str:
        return f"{self.cpu}, {self.cores} cores ({self.system}, {self.architecture})"


def describe_machine() -> Machine:
    first_cpu = _read_optional_text(Path("/proc/cpuinfo")).partition("\n\n")[0]
    cpuinfo = dict(re.findall(r"^(.+?)\s*: (.*)$", first_cpu, re.MULTILINE))
    features = (cpuinfo.get("flags") or cpuinfo.get("Features") or "").split()
    return Machine(
        cpuinfo.get("model name") or platform.processor() or platform.machine(),
        sorted(filter(_CPU_FEATURE_PATTERN.search, features)),
        platform.machine(),
        platform.system(),
        get_default_thread_count(),
        int(psutil.virtual_memory().total),
        platform.python_version(),
    )
