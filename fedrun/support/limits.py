"""The cores and memory that this process may use, and refusing what cannot fit."""

import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

from fedrun.errors import UsageError
from fedrun.support import console

GROUPS_FILE, GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_platform() -> None:
    if sys.platform == "win32":
        raise UsageError("fedrun does not train on Windows. Run it in WSL: `wsl --install`.")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [tuple(limit.split()) for limit in _control_groups("", "cpu.max")]
    periods = _control_groups("cpu", "cpu.cfs_period_us")
    quotas += zip(_control_groups("cpu", "cpu.cfs_quota_us"), periods, strict=False)
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min([allowed or 1, *limits]))


def memory() -> float:
    """Of the machine, or of the control group that a scheduler or container has set."""
    limits = _control_groups("", "memory.max") + _control_groups("memory", "memory.limit_in_bytes")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


class Ulimit(NamedTuple):
    """How many more bytes `ulimit -v` and `ulimit -d` let this process take."""

    memory: float = math.inf
    with_mapped_files: float = math.inf  # which only -v counts


def left_by_ulimit() -> Ulimit:
    """They count the libraries too, and PyTorch alone maps gigabytes. Only Linux enforces them."""
    if sys.platform != "linux":
        return Ulimit()
    import resource  # which Windows lacks

    def left(kind: int, used_pages: str) -> float:
        cap = resource.getrlimit(kind)[0]
        if cap == resource.RLIM_INFINITY:
            return math.inf
        return max(0, cap - int(used_pages) * resource.getpagesize())

    pages = Path("/proc/self/statm").read_text().split()
    addresses = left(resource.RLIMIT_AS, pages[0])
    return Ulimit(min(addresses, left(resource.RLIMIT_DATA, pages[5])), addresses)


def check_fits(size: float, what: str) -> None:
    """`what` names the settings that ask for `size` bytes in one process."""
    limit = min(memory(), left_by_ulimit().memory)
    if size > limit:
        raise UsageError(
            f"{what} would need about {console.size(size)}, and the limit is the "
            f"{console.size(limit)} of memory that this process may use. Choose a smaller size."
        )


def _control_groups(controller: str, name: str) -> list[str]:
    """That file's content in this process's group and in each one above it.

    Version 1 has a tree for each controller, and version 2 one tree, whose controller is "".
    """
    own = Path()
    for line in GROUPS_FILE.read_text().splitlines() if GROUPS_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
    paths = [GROUPS_ROOT / controller / folder / name for folder in (own, *own.parents)]
    return [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
