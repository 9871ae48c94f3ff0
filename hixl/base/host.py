"""What the host, or the container around this process, can really give: memory and cores."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")

# Each for both versions of control groups.
_MEMORY_FILES = (  # the limit, the use, and the prefix of its figures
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
    """How many threads can be kept busy. Under a quota, that is fewer than the cores in sight."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each with its use."""
    for folder in _control_groups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version, or "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The kernel drops cached files before it kills, also those that were read lately.
                cached = (stats.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
                yield limit, used - sum(map(int, cached))


def _quotas() -> Iterator[int]:
    for folder in _control_groups("cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # the other version, or "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group, and of those above it."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups = Path(path), *Path(path).parents
                yield from (Path(f"{_CGROUPS / controllers}{group}") for group in groups)
