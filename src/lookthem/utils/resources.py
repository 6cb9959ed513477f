"""The CPU time and memory that this process may use, within a container's limits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import joblib
import psutil
import torch

_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which is unnamed in cgroup v2.
_MEMORY_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@contextmanager
def limit_threads(process_count: int = 1) -> Iterator[None]:
    """Use no more threads than this process's share of the CPU quota, or `OMP_NUM_THREADS`."""
    previous, share = torch.get_num_threads(), max(1, joblib.cpu_count() // process_count)
    if previous <= share or os.environ.get("OMP_NUM_THREADS"):
        yield
        return
    torch.set_num_threads(share)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def get_memory_limit() -> int:
    """The machine's memory in bytes, or the lowest limit on this process's control groups."""
    limits = [psutil.virtual_memory().total]
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for _, controller, group in (line.split(":", 2) for line in lines):
        if name := _MEMORY_LIMIT_FILES.get(controller):
            path = Path(group.lstrip("/"))
            for directory in (path, *path.parents):  # A container mounts its own group as the root.
                with suppress(OSError, ValueError):  # No limit is written as "max".
                    limits.append(int((_CGROUP_ROOT / controller / directory / name).read_text()))
    return min(limits)
