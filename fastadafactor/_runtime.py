"""Thread control, and a description of the build in use."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _native
from ._checks import integer
from ._native import cpu
from ._native.cpu import MAX_THREADS as MAX_THREADS

__version__ = "0.1.0"

OMP_PAUSE_SOFT = 1


def get_num_threads() -> int:
    """The number of threads that the next call may use."""
    return cpu.thread_count()


def set_num_threads(n: int | None) -> None:
    """Use `n` threads from now on. `None` returns to the default, which follows torch and threadpoolctl."""
    cpu.choose_threads(0 if n is None else integer("n", n, 1, MAX_THREADS))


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
        # Version 1 may mount its controllers under another order of their names.
        mounts = [mount for mount in root.glob("*cpu*") if "cpu" in mount.name.split(",")] if controllers else [root]
        for folder in (mount / part for mount in mounts for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    limit = min(limit, math.ceil(int(quota) / int(period)))
    return limit


def _stop_pools() -> None:
    """torch may bring a second libgomp under another name. Being global, it serves the kernels that load after it."""
    _native.pool.stop()
    process = ctypes.CDLL(None)
    if _is_libgomp(process) and hasattr(process, "omp_pause_resource_all"):
        process.omp_pause_resource_all(OMP_PAUSE_SOFT)


def _avoid_lost_pool() -> None:
    """A libgomp too old to be stopped would wait for ever for its parent's threads."""
    process = ctypes.CDLL(None)
    if _is_libgomp(process) and not hasattr(process, "omp_pause_resource_all"):
        cpu.forbid_threads()


def _is_libgomp(library: ctypes.CDLL) -> bool:
    return hasattr(library, "GOMP_parallel") and not hasattr(library, "__kmpc_fork_call")  # LLVM's has both


if not os.environ.get("OMP_NUM_THREADS"):
    cpu.limit_default_threads(cgroup_cpu_limit())
os.register_at_fork(before=_stop_pools, after_in_child=_avoid_lost_pool)
