"""The cores and the memory that a process may use."""

import os

import pytest

from jaxbatch._running import machine
from tests.helpers import run_python

GIB = 2**30
MEMINFO = f"MemTotal: {64 * GIB // 1024} kB\nMemAvailable:   {60 * GIB // 1024} kB\n"
MACHINES = {
    "no limit": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 96, 60),
    "Docker": (
        "0::/",
        {
            "cpu.max": "450000 100000",
            "memory.max": str(8 * GIB),
            "memory.stat": f"anon {GIB}\nfile {6 * GIB}",
        },
        4,
        7,
    ),
    "half a core": ("0::/", {"cpu.max": "50000 100000"}, 1, 60),
    "a limit further up": (
        "0::/slurm/job/step",
        {
            "slurm/job/cpu.max": "800000 100000",
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/job/memory.max": str(16 * GIB),
        },
        8,
        16,
    ),
    "version 1": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "600000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": str(4 * GIB),
            "memory/memory.stat": f"rss 5\ntotal_rss {GIB}",
        },
        6,
        3,
    ),
    "version 1, no limit": (
        "2:cpu:/\n3:memory:/",
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9223372036854771712",
        },
        96,
        60,
    ),
}


@pytest.mark.parametrize("name", MACHINES)
def test_a_containers_limits_are_followed(name, tmp_path, monkeypatch):
    groups, files, cores, memory = MACHINES[name]
    files = {f"cgroup/{path}": text for path, text in files.items()}
    for path, text in (files | {"proc/self/cgroup": groups, "proc/meminfo": MEMINFO}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_cpu_quota", machine._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    assert (machine.usable_cores(), machine.available_memory()) == (cores, memory * GIB)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="sets the affinity")
def test_the_affinity_is_followed():
    script = """
import os
from jaxbatch._running.machine import usable_cores
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(usable_cores())
"""
    assert run_python("-c", script).stdout == "1\n"
