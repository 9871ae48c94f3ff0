"""The memory and the cores that this process can use, within the limits of its container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")

# Each tuple lists the files of cgroup v2, and then those of cgroup v1.
_MEMORY_FILES = (  # the limit, the usage, and the prefix of the keys in memory.stat
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def total_bytes() -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _memory_limits())])


def available_bytes() -> int:
    rooms = (max(0, limit - used) for limit, used in _memory_limits())
    return min([int(psutil.virtual_memory().available), *rooms])


def num_cores() -> int:
    """How many threads can run at once. A CPU quota can make it fewer than the visible cores."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage, in bytes, of each cgroup that has a limit."""
    for folder in _control_groups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The kernel drops all cached files, even active ones, before it kills a process.
                cached = (stats.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
                yield limit, used - sum(map(int, cached))


def _quotas() -> Iterator[int]:
    for folder in _control_groups("cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups = Path(path), *Path(path).parents
                yield from (Path(f"{_CGROUPS / controllers}{group}") for group in groups)
