"""What this process may really use of the machine."""

import os
from collections.abc import Collection
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def allowed_cores() -> Collection[int]:
    every = range(os.cpu_count() or 1)
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else every


def usable_cpus(cgroup: Path = CGROUP) -> int:
    """A container sees all the machine's cores, and its quota would throttle them all."""
    counts = [psutil.cpu_count(logical=False), len(allowed_cores())]
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / files[0]).is_file():
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            # "max" and -1 mean that there is none.
            counts.append(max(1, int(quota) // int(period)) if quota.isdecimal() else None)
    return min(filter(None, counts), default=1)
