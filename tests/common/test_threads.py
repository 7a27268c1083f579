"""The default thread count and memory budget respect the cgroup's limits."""

import os

import psutil
import pytest

from gpiqa_ort.common import machine


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "200000 100000"},
        {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_default_thread_count_respects_the_cgroup_quota(
    llama, evaluate_model, tmp_path, monkeypatch, files
):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(48))
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    assert machine.get_default_thread_count() == 48
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    assert (evaluate_model(llama)["threads"], evaluate_model(llama, threads=3)["threads"]) == (2, 3)


def test_default_memory_budget_respects_the_cgroup_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    limit = machine.get_resident_bytes() + 10**8
    (tmp_path / "memory.max").write_text(str(limit), "utf-8")
    assert machine.get_resident_bytes() < machine.get_default_memory_bytes() < limit
