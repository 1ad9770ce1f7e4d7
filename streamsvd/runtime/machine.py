"""What the machine, a container, a batch system or a Dask worker allows this process."""

import math
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import psutil

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# Above memory.high a process is not killed, but slowed to a crawl.
_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def granted_memory() -> float:
    """The bytes that a container or a batch job may hold."""
    return min(_container_limit(), _slurm_limit())


def enclosing_worker() -> Any:
    """The Dask worker whose task this thread is running, or None."""
    module = sys.modules.get("distributed.worker")
    state = getattr(getattr(module, "thread_state", None), "execution_state", None)
    return state["worker"] if state else None


def mount_of(path: str) -> tuple[str, str]:
    """The mount point and the type of the filesystem that holds `path`, which need not exist."""
    real = Path(os.path.realpath(path))
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    point = next((folder for folder in (real, *real.parents) if folder in kinds), Path(real.anchor))
    return str(point), kinds.get(point, "")


@cache
def is_in_ram(path: str) -> bool:
    return mount_of(path)[1] in ("tmpfs", "ramfs", "devtmpfs")


def _container_limit() -> float:
    """The least limit on this process's control group or those above it."""
    groups = dict.fromkeys(_LIMIT_FILES, Path())
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in groups:
            groups[controllers] = Path(path.lstrip("/"))
    files = [
        _CONTROL_GROUPS / controllers / folder / name
        for controllers, group in groups.items()
        for folder in (group, *group.parents)
        for name in _LIMIT_FILES[controllers]
    ]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def _slurm_limit() -> float:
    """Some sites enforce a job's memory by polling, and so set no control group."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    mebibytes = number("MEM_PER_NODE") or number("MEM_PER_CPU") * max(number("CPUS_ON_NODE"), 1)
    return mebibytes << 20 or math.inf  # --mem=0 asks for the whole node
