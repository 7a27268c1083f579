"""The default memory budget inside a cgroup."""

from types import SimpleNamespace

import psutil
import pytest

from gpiqa_ort.common import machine

MB = 10**6
V2 = {"memory.max": 2000 * MB, "memory.current": 1800 * MB}
V1 = {"memory/memory.limit_in_bytes": 2000 * MB, "memory/memory.usage_in_bytes": 1800 * MB}
V2_STAT = f"inactive_file {500 * MB}\nactive_file {400 * MB}\nfile_mapped {100 * MB}\nshmem {MB}\n"
V1_STAT = f"inactive_file 1\ntotal_inactive_file {900 * MB}\ntotal_mapped_file {100 * MB}\n"


@pytest.mark.parametrize(
    ("files", "expected_mb"),
    [
        (V2, 50 + 160),
        (V1, 50 + 160),
        (V2 | {"memory.stat": V2_STAT}, 50 + 800),
        (V1 | {"memory/memory.stat": V1_STAT}, 50 + 800),
        (V2 | {"memory.current": 2100 * MB}, 50),
        (V2 | {"memory.max": "max"}, 50 + 8000),
    ],
)
def test_default_budget_counts_cgroup_usage(tmp_path, monkeypatch, files, expected_mb):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "get_resident_bytes", lambda: 50 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000 * MB))
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(str(content), "utf-8")
    assert machine.get_default_memory_bytes() == expected_mb * MB
