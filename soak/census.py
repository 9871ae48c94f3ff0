"""What a process holds, and what counts as growth."""

import ctypes
import gc
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import hixl

# Not the trace, a ring of a fixed size that takes pages as it fills, nor the ranks' answers.
_COUNTED = re.compile("/memfd:(?!hixl-trace|hixl-spawn)")


class _HeapInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


_libc = ctypes.CDLL(None)
_libc.mallinfo2.restype = _HeapInfo

# Python's table of interned strings doubles once when enough have come and gone. Let that be now.
for _number in range(50_000):
    sys.intern(f"passing {_number}")


def take():
    while gc.collect():  # what a native object held is found only once that has gone
        pass
    device_bytes = hixl.current_device().usage().used_bytes  # first, since it may make the device
    _libc.malloc_trim(0)
    heap = _libc.mallinfo2()
    status = Path("/proc/self/status").read_text()
    descriptors, shared_bytes = list(os.scandir("/proc/self/fd")), {}
    for descriptor in descriptors:
        with suppress(FileNotFoundError):
            if _COUNTED.match(os.readlink(descriptor)):
                file = descriptor.stat()
                shared_bytes[file.st_ino] = 512 * file.st_blocks
    return {
        "descriptors": len(descriptors),
        "threads": int(re.search(r"Threads:\s*(\d+)", status)[1]),
        "shared mappings": Path("/proc/self/maps").read_text().count("/memfd:"),
        "shared bytes": sum(shared_bytes.values()),
        "device bytes": device_bytes,
        "heap bytes": heap.hblkhd + heap.uordblks,
        "private bytes": 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
        "Python objects": sys.getallocatedblocks(),
    }


def growth(before, after):
    return {name: after[name] - before[name] for name in before}


def excess(before, after, tolerances):
    """Names all that has grown by more than its tolerance, which is by default none."""
    return ", ".join(
        f"{name} went from {before[name]:,} to {after[name]:,}"
        for name, grown in growth(before, after).items()
        if grown > tolerances.get(name, 0)
    )
