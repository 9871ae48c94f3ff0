"""Memory for results, reused once nothing views it. Fresh pages cost more than filling them."""

import math
import threading
import weakref
from collections import deque

import numpy as np

from hixl.arrays import Array, DType
from hixl.units import KiB

_FROM_BYTES = 256 * KiB
_MAX_SPARES = 4
_MAX_PASSED_OVER = 8  # requests that a spare may fail to suit
_LINE = 64


class _Loan:
    """Every view refers to it, so its death means that nobody is left."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.__array_interface__ = memory.__array_interface__


class Recycler:
    """Safe from any thread. Its spares go when it does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._returned: deque[Array] = deque(maxlen=_MAX_SPARES)  # by the garbage collector
        self._spares: list[tuple[Array, int]] = []  # with the times each was passed over

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        memory = self._find_spare(nbytes)
        if nbytes < _FROM_BYTES:
            return np.empty(shape, dtype)
        if memory is None:
            memory = np.empty(nbytes + nbytes // 8, np.uint8)  # the next batch may be larger
            memory = memory[-memory.ctypes.data % _LINE :]
        loan = _Loan(memory)
        weakref.finalize(loan, _give_back, weakref.ref(self), memory).atexit = False
        return np.ndarray(shape, dtype, np.asarray(loan))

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


_shared: weakref.WeakValueDictionary[None, Recycler] = weakref.WeakValueDictionary()


def shared_recycler() -> Recycler:
    """One for all the layers of a model, for as long as any of them lives."""
    return _shared.setdefault(None, Recycler())
