"""Finds the control group that limits this process's CPU time."""

import os
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def limiting_cpu_stat() -> bytes:
    """Return the path of `cpu.stat` in the nearest cgroup with a CPU limit, or an empty one."""
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            limit = "cpu.cfs_quota_us" if controllers else "cpu.max"  # cgroup v1 or v2
            for group in (own := Path(path.lstrip("/"))), *own.parents:
                folder = _ROOT / controllers / group
                with suppress(OSError):  # a container may see only its own cgroup, at the root
                    if (folder / limit).read_text()[:1].isdigit():
                        return bytes(folder / "cpu.stat")
    return b""
