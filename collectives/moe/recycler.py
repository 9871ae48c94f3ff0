"""Memory for results, reused once nothing views it. Fresh pages cost more than filling them."""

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
_MAX_PASSED_OVER = 8  # requests that a spare may fail to suit
_LINE = 64


class Recycler:
    """Safe from any thread. Its spares go when it does."""

    def __init__(self, on_device: bool) -> None:
        self._on_device = on_device
        self._lock = threading.Lock()
        self._returned: deque[Array] = deque(maxlen=_MAX_SPARES)  # by the garbage collector
        self._spares: list[tuple[Array, int]] = []  # with the times each was passed over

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
        loan = RawMemory(memory.ctypes.data, memory.nbytes, writable=True, owner=memory)
        weakref.finalize(loan, _give_back, weakref.ref(self), memory).atexit = False
        return np.ndarray(shape, dtype, np.asarray(loan))

    def _allocate(self, nbytes: int) -> Array:
        if self._on_device:
            return current_device().empty(nbytes, np.uint8).numpy()
        memory = np.empty(nbytes + _LINE, np.uint8)
        return memory[-memory.ctypes.data % _LINE :]

    def _drop_spares(self) -> None:
        with self._lock:
            self._spares.clear()
            self._returned.clear()

    def _find_spare(self, nbytes: int) -> Array | None:
        with self._lock:
            spares = self._spares
            while self._returned:
                spares.append((self._returned.popleft(), 0))
            suited = (m for m, _ in reversed(spares) if nbytes <= len(m) <= nbytes * 3 // 2)
            found = next(suited, None) if nbytes >= _FROM_BYTES else None
            self._spares = [
                (memory, times + 1)
                for memory, times in spares[-_MAX_SPARES:]
                if memory is not found and times < _MAX_PASSED_OVER
                if found is not None or not nbytes // 4 < len(memory) < nbytes  # outgrown
            ]
            return found


def _give_back(owner: weakref.ref[Recycler], memory: Array) -> None:
    if recycler := owner():
        recycler._returned.append(memory)


_shared: weakref.WeakValueDictionary[bool, Recycler] = weakref.WeakValueDictionary()


def shared_recycler(on_device: bool) -> Recycler:
    """One for all the layers of a model, for as long as any of them lives."""
    return _shared.setdefault(on_device, Recycler(on_device))
