"""The state behind a `Region`: its tokens, and the gates that guard its memory.

This process has one gate for the region. Each local peer that copies by itself gets a gate of its
own, which is dropped when that peer closes the region or dies. So a peer that is killed in the
middle of a write leaves no writer count behind.
"""

import secrets
import weakref

import numpy as np

from hixl._native import Gate, Window, locate
from hixl.base.arrays import Array
from hixl.engine.messages import Described
from hixl.engine.windows import wait_until, window_on
from hixl.errors import DeviceMemoryError, WaitTimeoutError
from hixl.memory.buffer import Block
from hixl.memory.device import current_exporter, new_cell
from hixl.memory.exporter import Grant


class Registration:
    def __init__(self, array: Array, writable: bool, name: str) -> None:
        self.name = name
        self.window: Window | None = window_on(array)  # None once the server has removed it
        self.gate = self.window.gate
        # No lock guards it, so that a signal handler can close the region at any point.
        self._peer_gates: set[weakref.ref[Block]] = set()

        self._exporter = exporter = current_exporter()
        address, nbytes, memory_token = array.ctypes.data, array.nbytes, 0
        segment_id, offset = locate(address, nbytes)
        if segment_id:
            grant = Grant(exporter.segment(segment_id), writable, offset, nbytes)
            memory_token = exporter.grant(grant)
        self.token = exporter.grant(self._grant_gate, secrets.randbits(64) | 1)
        self.description = Described(self.token, nbytes, writable, address, memory_token)

    def stop_access(self) -> None:
        """Refuse new transfers. Does not wait for the writers that are inside a gate."""
        self.gate.shut()
        self._exporter.revoke(self.token)
        self._exporter.revoke(self.description.memory_token)
        for gate in self.gates():
            gate.shut()

    def wait_for_writers(self, timeout_s: float) -> None:
        if not wait_until(lambda: all(gate.is_idle() for gate in self.gates()), timeout_s):
            raise WaitTimeoutError(
                f"a peer has been stalled in a write to the region for {timeout_s:g} s; "
                "the memory is not safe to reuse until close() succeeds"
            )

    def gates(self) -> list[Gate]:
        cells = [each() for each in list(self._peer_gates)]
        return [self.gate, *(Gate(np.asarray(cell)) for cell in cells if cell is not None)]

    def _grant_gate(self) -> Grant | None:
        """The exporter calls this each time that a local peer opens the region."""
        try:
            cell = new_cell()
        except DeviceMemoryError:
            return None
        Gate(np.asarray(cell)).open()
        self._peer_gates.add(weakref.ref(cell, self._peer_gates.discard))
        # Checked last: either `stop_access` finds the new gate, or this sees that it has run.
        return cell.grant(writable=True) if self.gate.is_open() else None
