"""How many cores and how much memory this process may use. A container may get only a part."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_ASSUMED_MEMORY = 2**32  # This is for systems that do not tell, which are all but Linux.


def usable_cores() -> int:
    """Return the number of cores that the process's affinity and its CPU quota allow."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return max(1, int(min(cores, _cpu_quota())))


def available_memory() -> int:
    """Return the bytes that the process could still take, as far as the system tells."""
    found = re.search(r"MemAvailable:\s*(\d+) kB", _read(_PROC / "meminfo"))
    if not found:
        return _ASSUMED_MEMORY
    available = int(found[1]) * 1024
    for folder in _cgroup_folders("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if not limit.isdigit():
            continue
        # The group's cached files are not counted as used, since the kernel gives those up.
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
        available = min(available, int(limit) - (int(used[1]) if used else 0))
    return max(0, available)


@functools.cache
def _cpu_quota() -> float:
    cores = math.inf
    for folder in _cgroup_folders("cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:  # Version 1 of cgroups has a file for each number.
            quota = _read(folder / "cpu.cfs_quota_us")
            period = _read(folder / "cpu.cfs_period_us")
        if quota.isdigit():  # With no limit, it is "max" or -1.
            cores = min(cores, int(quota) / int(period))
    return cores


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of the process's control group and those above it, which all limit it."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield _CGROUPS / controllers / folder


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
