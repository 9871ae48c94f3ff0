"""A region: memory of this process that peers may use until it is closed.

Every way to the memory leads through a gate (`native/engine/transfer.hpp`). This process has one. A peer
that copies for itself gets its own, which lasts until it lets go or dies, so that a writer killed
in mid-copy leaves no count behind.
"""

import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hixl._native import Gate, Window, locate
from hixl.base.arrays import Array, as_array
from hixl.base.closable import Closable
from hixl.base.settings import parse_seconds
from hixl.engine.messages import Described, Descriptor
from hixl.errors import DeviceMemoryError, UsageError, WaitTimeoutError
from hixl.memory.buffer import Block
from hixl.memory.device import current_exporter, new_cell
from hixl.memory.exporter import Grant

DEREGISTERED = "the region is stale: it has been deregistered"
LOCAL_CLOSED = "the local region has been closed"
REMOTE_CLOSED = "the remote region has been closed"


def as_memory(value: Any) -> Array:
    array = as_array(value)
    if array.dtype.hasobject:
        raise UsageError("the array holds Python objects, which cannot leave their process")
    if not array.flags.c_contiguous:
        raise UsageError(
            f"offsets need a contiguous array, but this has shape {array.shape} and strides "
            f"{array.strides}; use the array that it is a view of"
        )
    return array


def open_gate() -> Gate:
    """One that only this process uses."""
    gate = Gate(bytearray(4))
    gate.open()
    return gate


def window_on(array: Array) -> Window:
    return Window(array.ctypes.data, array.nbytes, array.flags.writeable, open_gate(), array)


def wait_until(is_idle: Callable[[], bool], timeout_s: float) -> bool:
    """For writers that found a gate open: each has one batch to finish, unless it is stalled."""
    deadline, pause_s = time.monotonic() + timeout_s, 1e-5
    while not is_idle():
        if time.monotonic() > deadline:
            return False
        pause_s = min(2 * pause_s, 0.02)
        time.sleep(pause_s)
    return True


class Region(Closable):
    """Registered memory. The `descriptor` lets a peer read it, and if `writable`, write it."""

    def __init__(
        self,
        array: Array,
        writable: bool,
        engine: Descriptor,
        timeout_s: float,
        on_closed: Callable[["Region"], None],
    ) -> None:
        self.nbytes: int = array.nbytes
        self.writable = writable
        self._timeout_s, self._on_closed, self._pid = timeout_s, on_closed, os.getpid()
        self._address: int = array.ctypes.data
        self._local_window: Window | None = window_on(
            array
        )  # native/engine/bind_transfer.cpp reads this
        self._gate = self._local_window.gate
        self._lock = threading.Lock()
        self._peer_gates: weakref.WeakSet[Block] = weakref.WeakSet()

        self._exporter = exporter = current_exporter()
        segment_id, offset = locate(self._address, self.nbytes)
        self._memory_token = 0
        if segment_id:
            grant = Grant(exporter.segment(segment_id), writable, offset, self.nbytes)
            self._memory_token = exporter.grant(grant)
        self._token = exporter.grant(self._grant_gate, secrets.randbits(64) | 1)
        self.descriptor = engine._replace(token=self._token).encode()

    def __repr__(self) -> str:
        access = "writable" if self.writable else "read-only"
        state = access if self._gate.is_open() else "closed"
        return f"<hixl.Region of {self.nbytes} bytes, {state}>"

    def close(self, timeout_s: float | None = None) -> None:
        """Deregister. Once this has returned, no transfer writes here. Twice is harmless.

        If a peer is stalled in mid-write, it raises after `timeout_s`, and may be called again.
        """
        timeout_s = self._timeout_s if timeout_s is None else parse_seconds(timeout_s)
        if os.getpid() != self._pid:
            return
        self._shut()
        if not wait_until(lambda: all(gate.is_idle() for gate in self._gates()), timeout_s):
            raise WaitTimeoutError(
                f"a peer has been stalled in a write to the region for {timeout_s:g} s; "
                "the memory is not safe to reuse until close() succeeds"
            )
        self._local_window = None
        self._on_closed(self)

    def __reduce__(self) -> Any:
        raise UsageError("a region cannot be pickled; send its descriptor, and call Engine.open")

    def _describe(self) -> Described:
        return Described(self._token, self.nbytes, self.writable, self._address, self._memory_token)

    def _shut(self) -> None:
        with self._lock:
            self._gate.shut()
        self._exporter.revoke(self._token)
        self._exporter.revoke(self._memory_token)
        for gate in self._gates():
            gate.shut()

    def _gates(self) -> list[Gate]:
        with self._lock:
            return [self._gate, *(Gate(np.asarray(cell)) for cell in self._peer_gates)]

    def _grant_gate(self) -> Grant | None:
        try:
            cell = new_cell()
        except DeviceMemoryError:
            return None
        with self._lock:
            if not self._gate.is_open():
                return None
            Gate(np.asarray(cell)).open()
            self._peer_gates.add(cell)
        return cell.grant(writable=True)
