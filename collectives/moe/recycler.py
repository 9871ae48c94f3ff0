"""Allocates results, and reuses their memory once no array refers to it.

The page faults of new memory take longer than writing the result.
"""

import math
import threading
import weakref
from collections import deque

import numpy as np

from hixl.base.arrays import Array, DType, RawMemory
from hixl.base.units import KiB
from hixl.memory.device import current_device

_FROM_BYTES = 256 * KiB
_MAX_SPARES = 4
_MAX_MISSES = 8  # a spare buffer is freed after this many requests that did not use it
_CACHE_LINE_BYTES = 64


class Recycler:
    """Thread-safe. Its spare buffers are freed together with it."""

    def __init__(self, on_device: bool) -> None:
        self._on_device = on_device
        self._lock = threading.Lock()
        self._returned: deque[Array] = deque(maxlen=_MAX_SPARES)  # filled by finalizers, unlocked
        self._spares: list[tuple[Array, int]] = []  # each with its number of misses

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        memory = self._find_spare(nbytes)
        if nbytes < _FROM_BYTES:
            return np.empty(shape, dtype)
        if memory is None:
            try:
                memory = self._allocate(nbytes + nbytes // 8)  # the next batch may be larger
            except MemoryError:
                self._drop_spares()
                memory = self._allocate(nbytes)
        view = RawMemory(memory.ctypes.data, memory.nbytes, writable=True, owner=memory)
        weakref.finalize(view, _give_back, weakref.ref(self), memory).atexit = False
        return np.ndarray(shape, dtype, np.asarray(view))

    def give_back(self, memory: Array) -> None:
        self._returned.append(memory)

    def _allocate(self, nbytes: int) -> Array:
        if self._on_device:
            return current_device().empty(nbytes, np.uint8).numpy()
        memory = np.empty(nbytes + _CACHE_LINE_BYTES, np.uint8)
        return memory[-memory.ctypes.data % _CACHE_LINE_BYTES :]

    def _drop_spares(self) -> None:
        with self._lock:
            self._spares.clear()
            self._returned.clear()

    def _find_spare(self, nbytes: int) -> Array | None:
        with self._lock:
            spares = self._spares
            while self._returned:
                spares.append((self._returned.popleft(), 0))
            fitting = (m for m, _ in reversed(spares) if nbytes <= len(m) <= nbytes * 3 // 2)
            found = next(fitting, None) if nbytes >= _FROM_BYTES else None
            self._spares = [
                (memory, misses + 1)
                for memory, misses in spares[-_MAX_SPARES:]
                if memory is not found and misses < _MAX_MISSES
                if found is not None or not nbytes // 4 < len(memory) < nbytes  # too small by now
            ]
            return found


def _give_back(owner: weakref.ref[Recycler], memory: Array) -> None:
    if recycler := owner():
        recycler.give_back(memory)


_shared: weakref.WeakValueDictionary[bool, Recycler] = weakref.WeakValueDictionary()


def shared_recycler(on_device: bool) -> Recycler:
    """All MoE layers of the process share one recycler, which lives as long as any of them."""
    return _shared.setdefault(on_device, Recycler(on_device))
