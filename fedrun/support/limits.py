"""Find the cores and memory that this process may use, and refuse sizes that cannot fit."""

import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

from fedrun.errors import UsageError
from fedrun.support import console

CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_platform() -> None:
    if sys.platform == "win32":
        raise UsageError("fedrun does not train on Windows. Run it in WSL: `wsl --install`.")


def cores() -> int:
    """Count the usable cores. `joblib.cpu_count` misses quotas on nested control groups."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [tuple(limit.split()) for limit in _read_cgroups("", "cpu.max")]
    periods = _read_cgroups("cpu", "cpu.cfs_period_us")
    quotas += zip(_read_cgroups("cpu", "cpu.cfs_quota_us"), periods, strict=False)
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min([allowed or 1, *limits]))


def memory() -> float:
    limits = _read_cgroups("", "memory.max") + _read_cgroups("memory", "memory.limit_in_bytes")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


class Ulimit(NamedTuple):
    """How many more bytes `ulimit -v` and `ulimit -d` let this process take."""

    memory: float = math.inf
    with_mapped_files: float = math.inf  # Only -v counts memory-mapped files.


def remaining_ulimit() -> Ulimit:
    """Return the bytes left under `ulimit` on Linux. PyTorch's libraries use gigabytes of it."""
    if sys.platform != "linux":
        return Ulimit()
    import resource  # Windows lacks this module.

    def left(kind: int, used_pages: str) -> float:
        cap = resource.getrlimit(kind)[0]
        if cap == resource.RLIM_INFINITY:
            return math.inf
        return max(0, cap - int(used_pages) * resource.getpagesize())

    pages = Path("/proc/self/statm").read_text().split()
    addresses = left(resource.RLIMIT_AS, pages[0])
    return Ulimit(min(addresses, left(resource.RLIMIT_DATA, pages[5])), addresses)


def check_fits(size: float, what: str) -> None:
    limit = min(memory(), remaining_ulimit().memory)
    if size > limit:
        raise UsageError(
            f"{what} would need about {console.size(size)}, and the limit is the "
            f"{console.size(limit)} of memory that this process may use. Choose a smaller size."
        )


def _read_cgroups(controller: str, name: str) -> list[str]:
    """Read the file `name` in this process's control group and in each group above it.

    Version 1 has a tree for each controller, and version 2 one tree, whose controller is "".
    """
    group = Path()
    for line in CGROUP_FILE.read_text().splitlines() if CGROUP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
    paths = [CGROUP_ROOT / controller / folder / name for folder in (group, *group.parents)]
    return [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
