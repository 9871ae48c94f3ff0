"""What rank 0 tells readers: the latest version, and which host to fetch each chunk from.

A host is sent to the last host that asked for the same chunk, even if that host is still waiting
for it. So the hosts form a chain in which each sends one copy, and all receive at the same time. A
host only waits for hosts that asked earlier, so no wait is circular.
"""

import math
import weakref
from functools import partial

import numpy as np

from hixl import rpc
from hixl.base.arrays import Array
from hixl.errors import StaleHandleError
from hixl.weights import messages
from hixl.weights.messages import GetLatest, Locate, WaitForNewer
from hixl.weights.roster import Roster, Watched
from hixl.weights.server import ChunkServer, Served


class Chains:
    """The last host that has asked for each chunk of one version.

    Hosts with the same base can pass on the same changes, so each base has its own chain.
    """

    def __init__(self, num_chunks: int) -> None:
        self._num_chunks = num_chunks
        self._addresses = {"": 0}  # 0 stands for the publisher
        self._last: dict[int, Array] = {}

    def join(self, address: str, chunks: range, base_stamp: int, has_base: bool) -> list[str]:
        """Return each chunk's source. `has_base` is whether the publisher still has that base."""
        part = slice(chunks.start, chunks.stop)
        if base_stamp not in self._last:
            self._last[base_stamp] = np.zeros(self._num_chunks, np.int32)
        sources = self._last[base_stamp][part].copy()
        if not has_base:  # the publisher would send whole chunks, which any host can do
            for last in self._last.values():
                sources = np.where(sources, sources, last[part])
        if number := self._addresses.setdefault(address, len(self._addresses)):
            self._last[base_stamp][part] = number
        addresses = list(self._addresses)
        return ["" if source == number else addresses[source] for source in sources]


class Directory:
    """All methods but `announce` run on the reactor's thread."""

    def __init__(self, name: str, server: ChunkServer) -> None:
        self._name, self._server = name, server
        self._latest: Served | None = None
        self._chains: weakref.WeakKeyDictionary[Served, Chains] = weakref.WeakKeyDictionary()
        self._stamp, self._roster = Watched(), Roster(name)
        self._first_stamp = math.inf

    @property
    def handlers(self) -> rpc.Handlers:
        return {
            GetLatest: self._get_latest,
            WaitForNewer: lambda _, request: self._stamp.exceeds(request.stamp),
            Locate: self._locate,
            **self._roster.handlers,
        }

    def announce(self, served: Served | None) -> None:
        self._latest = served
        if served is not None:
            stamp = served.copy.manifest.stamp
            self._first_stamp = min(self._first_stamp, stamp)
            rpc.current_reactor().call_soon(partial(self._stamp.set, stamp))

    def _get_latest(self, connection: rpc.Connection, request: GetLatest) -> bytes:
        if request.name != self._name or (served := self._latest) is None:
            raise StaleHandleError("publishes no such weights")
        latest = served.copy.manifest
        if 0 < request.known.stamp < self._first_stamp:
            self._roster.add_earlier_version(request.known.version)
        if latest.stamp == request.known.stamp:
            return b""
        for stamp, older in self._server.versions.copy().items():
            if stamp < latest.stamp and older.copy.manifest.version == request.version:
                served = older
        served.note_pull(connection)
        return served.copy.heading()

    def _locate(self, connection: rpc.Connection, request: Locate) -> list[str]:
        chunks = range(request.start, request.stop)
        served = self._server.find(request.stamp, chunks, messages.MAX_LOCATED_CHUNKS)
        served.note_pull(connection)
        chains = self._chains.setdefault(served, Chains(len(served.copy.chunks)))
        has_base = request.base_stamp in self._server.versions
        return chains.join(request.address, chunks, request.base_stamp, has_base)
