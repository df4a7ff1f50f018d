"""Thread control, and a description of the build in use."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _native
from ._checks import integer
from ._native import cpu

__version__ = "0.1.0"

# OpenMP aborts the process when it cannot start a thread.
MAX_THREADS = 1024


def get_num_threads() -> int:
    """The number of threads that the next call may use."""
    return cpu.thread_count()


def set_num_threads(n: int | None) -> None:
    """Use `n` threads from now on. `None` returns to the default, which follows torch and threadpoolctl."""
    count = 0 if n is None else integer("n", n, 1, MAX_THREADS)
    cpu.choose_threads(count if _native.pool.OPENMP else 0)


def info() -> dict[str, Any]:
    """The version, the instruction set in use and those available, the thread count, and whether OpenMP is built in."""
    return {
        "version": __version__,
        "isa": _native.isa,
        "available_isas": list(_native.available_isas),
        "threads": get_num_threads(),
        "openmp": _native.pool.OPENMP,
    }


def cgroup_cpu_limit(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The tightest CPU quota on this process's control groups and their parents, rounded up. OpenMP ignores it."""
    limit = MAX_THREADS
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = " ".join((root / controllers / folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    limit = min(limit, math.ceil(int(quota) / int(period)))
    return limit


if not os.environ.get("OMP_NUM_THREADS"):
    cpu.limit_default_threads(cgroup_cpu_limit())
os.register_at_fork(before=lambda: _native.pool.stop())
