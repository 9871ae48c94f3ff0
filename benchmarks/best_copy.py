"""The fastest possible copy: within one process, on all cores and huge pages, with no checks."""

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

_WAYS = ("libc_memcpy", "prefetching", "rep_movsb", "streaming", "streaming_prefetching")
_ROUNDS = 6


def plain_copies():
    """Each way that this processor has: as one contiguous "copy", and as a "bare" loop."""
    with tempfile.TemporaryDirectory() as folder:
        code, built = Path(__file__).with_suffix(".c"), Path(folder, "copy.so")
        command = [
            "cc",
            "-O2",
            "-march=native",
            "-fPIC",
            "-fno-semantic-interposition",
            "-shared",
            "-o",
            built,
            code,
        ]
        subprocess.run(command, check=True)
        library = ctypes.CDLL(built)
    library.copy_blocks.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_size_t] * 2
    target, source = _on_huge_pages(), _on_huge_pages()
    source[:] = contents(0, REGION_BYTES)
    return [
        (label, Copy(library.copy_blocks, library[way], target, source, label == "bare"))
        for label in ("copy", "bare")
        for way in _WAYS
        if hasattr(library, way)
    ]


def _on_huge_pages():
    memory = mmap.mmap(-1, REGION_BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Copy:
    def __init__(self, copy_blocks, way, target, source, scatters):
        self._copy_blocks, self._way, self._scatters = copy_blocks, way, scatters
        self._target, self._source = target, source

    def time(self, direction, case, iterations):
        """Copy the whole region, and scale the seconds to the size of one batch."""
        cores = sorted(os.sched_getaffinity(0))
        nbytes = case[0] if self._scatters else REGION_BYTES >> (len(cores) - 1).bit_length()
        rng = np.random.default_rng(0)
        here, there = (rng.permutation(REGION_BYTES // nbytes) for _ in range(2))

        def time_share(core, here, there):
            os.sched_setaffinity(0, [core])
            targets = self._target.ctypes.data + here * nbytes
            sources = self._source.ctypes.data + there * nbytes
            start = time.perf_counter()
            for _ in range(_ROUNDS):
                self._copy_blocks(self._way, targets.ctypes, sources.ctypes, len(here), nbytes)
            return (time.perf_counter() - start) / _ROUNDS

        self._target[:] = 0
        with ThreadPoolExecutor(len(cores)) as threads:
            shares = (np.array_split(each, len(cores)) for each in (here, there))
            seconds = max(threads.map(time_share, cores, *shares))
        written, read = (
            each.view("u8").reshape(len(here), -1) for each in (self._target, self._source)
        )
        if not np.array_equal(written[here], read[there]):
            raise SystemExit("a plain copy gave a wrong result")
        return seconds * case[0] * case[1] / REGION_BYTES
