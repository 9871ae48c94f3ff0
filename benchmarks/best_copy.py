"""The memory's limit: one contiguous copy within a process, on every core, with no checks."""

import ctypes
import mmap
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from launcher.bench.transfer import REGION_BYTES, contents


def best_copies():
    """One for each way that this processor has."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "copy.so")
        subprocess.run(["cc", "-O2", "-march=native", "-shared", "-o", built, source], check=True)
        library = ctypes.CDLL(built)
    target, source = _on_huge_pages(), _on_huge_pages()
    source[:] = contents(0, REGION_BYTES)
    ways = ("by_libc", "by_microcode", "past_the_cache")
    return [Copy(library[way], target, source) for way in ways if hasattr(library, way)]


def _on_huge_pages():
    memory = mmap.mmap(-1, REGION_BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Copy:
    def __init__(self, function, target, source):
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
        self._function, self._target, self._source = function, target, source
        self._cores = sorted(os.sched_getaffinity(0))

    def time(self, direction, case, iterations):
        """Seconds for as many bytes as a batch has. The whole region is copied, several times."""
        self._target[:] = 0
        with ThreadPoolExecutor(len(self._cores)) as threads:
            seconds = max(threads.map(self._time_share, range(len(self._cores))))
        if not np.array_equal(self._target, self._source):
            raise SystemExit("a plain copy gave a wrong result")
        return seconds * case[0] * case[1] / REGION_BYTES

    def _time_share(self, index, rounds=8):
        os.sched_setaffinity(0, [self._cores[index]])
        target, source = (
            np.array_split(each.reshape(-1, mmap.PAGESIZE), len(self._cores))[index]
            for each in (self._target, self._source)
        )
        start = time.perf_counter()
        for _ in range(rounds):
            self._function(target.ctypes.data, source.ctypes.data, target.nbytes)
        return (time.perf_counter() - start) / rounds
