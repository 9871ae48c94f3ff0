"""A local peer: an engine on this host, whose memory this process can copy without its help."""

import logging
import os
import secrets
from functools import cache, cached_property

import numpy as np

from hixl import _native
from hixl._native import Blocks, Copy, Gate, Window
from hixl.base.settings import Settings
from hixl.engine.messages import Described, Welcome
from hixl.engine.windows import window_on
from hixl.errors import StaleHandleError
from hixl.memory.importer import Owner, connect

_log = logging.getLogger("hixl")

# Peers try process_vm_readv and process_vm_writev on these bytes. They are never freed.
CANARY = np.frombuffer(bytearray(secrets.token_bytes(16)), np.uint8)


class LocalPeer:
    def __init__(self, owner: Owner, welcome: Welcome) -> None:
        self.owner, self._welcome = owner, welcome
        self._mappings: set[_native.Mapping] = set()  # kept, so that pages fault in only once

    @classmethod
    def find(cls, welcome: Welcome, settings: Settings, timeout_s: float) -> "LocalPeer | None":
        """None if the peer is not local. A rank table's servers count as different hosts."""
        servers = {welcome.server_id, settings.server_id} - {""}
        if settings.transport == "zmq" or not welcome.exporter or len(servers) > 1:
            return None
        try:
            return cls(connect(welcome.exporter, timeout_s), welcome)
        except StaleHandleError:
            return None

    def window(self, region: Described, timeout_s: float) -> Window | None:
        """Open a window on the region. Returns None if only ZeroMQ can reach it."""
        if not region.memory_token and not self._can_reach_ordinary_memory:
            return None
        gate = Gate(np.asarray(self.owner.open_block(region.token, timeout_s)))
        if not region.memory_token:
            return self._process_vm_window(region.address, region.nbytes, region.writable, gate)
        block = self.owner.open_block(region.memory_token, timeout_s)
        self._mappings.add(block.mapping)
        memory = np.asarray(block)
        return Window(memory.ctypes.data, memory.nbytes, memory.flags.writeable, gate, memory)

    def _process_vm_window(self, address: int, nbytes: int, writable: bool, gate: Gate) -> Window:
        owner = self.owner
        return Window(address, nbytes, writable, gate, owner, owner.pid, owner.socket.fileno())

    @cached_property
    def _can_reach_ordinary_memory(self) -> bool:
        if obstacle := self._probe():
            _report_once(obstacle)
        return not obstacle

    def _probe(self) -> str:
        """Read the peer's canary and write it back. Returns the reason if that fails."""
        if self.owner.pid == 0:
            return "the peer is in another PID namespace"
        seen = np.zeros_like(CANARY)
        local, whole = window_on(seen), np.array([0, 0, seen.nbytes])[:, None]
        remote = self._process_vm_window(
            self._welcome.canary_address, seen.nbytes, True, local.gate
        )
        blocks = Blocks(whole[0], whole[1], whole[2], seen.nbytes, seen.nbytes)
        for call, writes in (("process_vm_readv", False), ("process_vm_writev", True)):
            if failure := Copy(blocks, local, remote, writes).run(np.inf):
                return f"{call}: {os.strerror(failure)}"
            if seen.tobytes() != self._welcome.canary:
                return f"{call} reaches a process that is not the peer"
        return ""


@cache
def _report_once(obstacle: str) -> None:
    _log.warning(
        "hixl: ordinary arrays of peers on this host will be sent over ZeroMQ, "
        "which is slower (%s); device buffers are not affected",
        obstacle,
    )
