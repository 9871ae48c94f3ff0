"""Measures the resources that a process holds, and compares two measurements."""

import ctypes
import gc
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import hixl

# Skip the trace ring, which has a fixed size but gets its pages as it fills, and `spawn`'s files.
_COUNTED = re.compile("/memfd:(?!hixl-trace|hixl-spawn)")


class _HeapInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


_libc = ctypes.CDLL(None)
_libc.mallinfo2.restype = _HeapInfo

# Python's table of interned strings doubles once, after enough strings were added and removed.
# Trigger that now, so that it does not look like a leak.
for _number in range(50_000):
    sys.intern(f"passing {_number}")


def measure():
    while gc.collect():  # freeing a native object can release more garbage
        pass
    device_bytes = hixl.current_device().usage().used_bytes  # first: it may create the device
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
    """Describe each count that grew by more than its tolerance. The default tolerance is 0."""
    return ", ".join(
        f"{name} went from {before[name]:,} to {after[name]:,}"
        for name, grown in growth(before, after).items()
        if grown > tolerances.get(name, 0)
    )
