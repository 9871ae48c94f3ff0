"""How much memory the host, or the container around this process, can really give."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_FILES = {  # by controller: the mount, the limit, the use, and the prefix of its figures
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def total_bytes() -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _cgroups())])


def available_bytes() -> int:
    rooms = (max(0, limit - used) for limit, used in _cgroups())
    return min([int(psutil.virtual_memory().available), *rooms])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the use of each limited control group above this process."""
    try:
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in memberships):
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, use_file, prefix = _CGROUP_FILES[controller]
        for group in (Path(path), *Path(path).parents):
            folder = Path(f"{mount}{group}")
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / use_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # not mounted, or "max"
                continue
            # The kernel drops cached files before it kills, also those that were read lately.
            cached = (stats.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
            yield limit, used - sum(map(int, cached))
