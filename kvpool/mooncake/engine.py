"""`TransferEngine`: a peer is `HOST:PORT`, and its memory is named by its own addresses.

Each engine keeps a *catalogue*, a named region that lists where its other regions lie.
"""

import itertools
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hixl import Engine, Peer, Region, RemoteRegion, Transfer
from hixl.base.arrays import Array, memory_at
from hixl.base.settings import Settings, parse_seconds
from hixl.base.work import join
from hixl.errors import HixlError, PeerLostError, StaleHandleError, UsageError
from kvpool.mooncake.codes import FAILED, OK, or_else

_CATALOGUE = "catalogue"
_OVERLAPS, _UNREACHABLE = -7, -102
_MAX_TRIES = 100

Integers = Sequence[int]


class _Remote(NamedTuple):
    peer: Peer
    catalogue: Array  # starts and sizes, by start
    opened: dict[int, RemoteRegion]  # by start


class _Batch(NamedTuple):
    writes: bool
    name: str
    blocks: Array
    transfers: list[Transfer]


class TransferEngine:
    """Safe from any thread. Registered memory must stay allocated until it is unregistered."""

    def __init__(self) -> None:
        self._started: Engine | None = None
        self._lock = threading.Lock()
        self._regions: dict[int, Region] = {}
        self._catalogue: Region | None = None
        self._remotes: dict[str, _Remote] = {}
        self._batches: dict[int, _Batch] = {}
        self._batch_ids = itertools.count(1)

    @or_else(FAILED)
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Listens on a free port of that host. The protocol and the device make no difference."""
        if metadata_server != "P2PHANDSHAKE":
            raise UsageError(f"peers meet only by P2PHANDSHAKE, not through {metadata_server!r}")
        timeout_s = max(5, parse_seconds(Settings.from_environment().mooncake_timeout))
        self._started = Engine(listen=f"{host_of(local_hostname)}:0", timeout_s=timeout_s)
        self._publish()
        return OK

    def get_rpc_port(self) -> int:
        return int(self._engine.address.rpartition(":")[2])

    def get_engine(self) -> "TransferEngine":
        return self

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        return self.batch_register_memory([buffer_addr], [capacity])

    def unregister_memory(self, buffer_addr: int) -> int:
        return self.batch_unregister_memory([buffer_addr])

    @or_else(FAILED)
    def batch_register_memory(
        self, buffer_addresses: Integers, capacities: Integers, location: str = "*"
    ) -> int:
        starts, sizes = _columns(buffer_addresses, capacities)
        with self._lock:
            spans = sorted([*self._spans(), *zip(starts.tolist(), sizes.tolist(), strict=True)])
            if any(start + size > later for (start, size), (later, _) in itertools.pairwise(spans)):
                return _OVERLAPS
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                memory = memory_at(start, size)
                self._regions[start] = self._engine.register(memory, name=f"{start:x}+{size:x}")
            self._publish()
        return OK

    @or_else(FAILED)
    def batch_unregister_memory(self, buffer_addresses: Integers) -> int:
        """Once this has returned 0, no peer writes there."""
        with self._lock:
            for start in buffer_addresses:
                if region := self._regions.get(start):
                    region.close()
                    del self._regions[start]
            self._publish()
        return OK

    @or_else(_UNREACHABLE)
    def send_probe(self, peer_server_name: str) -> int:
        self._look_up(peer_server_name)
        return OK

    def transfer_sync_read(
        self, target_hostname: str, buffer: int, peer_buffer_address: int, length: int
    ) -> int:
        return self._finish(False, target_hostname, [buffer], [peer_buffer_address], [length])

    def transfer_sync_write(
        self, target_hostname: str, buffer: int, peer_buffer_address: int, length: int
    ) -> int:
        return self._finish(True, target_hostname, [buffer], [peer_buffer_address], [length])

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
    ) -> int:
        return self._finish(False, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
    ) -> int:
        return self._finish(True, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
    ) -> int:
        return self._begin(False, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
    ) -> int:
        return self._begin(True, target_hostname, buffers, peer_buffer_addresses, lengths)

    def get_batch_transfer_status(self, batch_ids: Integers) -> int:
        """Waits for them all, and forgets them."""
        batches = [self._batches.pop(each, None) for each in batch_ids]
        codes = [FAILED if each is None else self._conclude(each) for each in batches]
        return min(codes, default=OK)

    def close(self) -> None:
        """Mooncake has no such call: it closes with its last reference, as this does too."""
        if self._started is not None:
            self._started.close()

    def __del__(self) -> None:
        if self._started is not None and threading.current_thread() is threading.main_thread():
            with suppress(HixlError):
                self.close()

    @property
    def _engine(self) -> Engine:
        if self._started is None:
            raise UsageError("the engine has not been initialized")
        return self._started

    def _spans(self) -> list[tuple[int, int]]:
        return [(start, region.nbytes) for start, region in self._regions.items()]

    def _publish(self) -> None:
        listed = np.array([(0, 0), *sorted(self._spans())], "<i8")
        old = self._catalogue
        self._catalogue = self._engine.register(listed, writable=False, name=_CATALOGUE)
        if old is not None:
            old.close()

    def _look_up(self, name: str) -> _Remote:
        peer = self._engine.connect(name)
        for _ in range(_MAX_TRIES):
            with suppress(StaleHandleError), peer.open(_CATALOGUE) as region:  # or it has changed
                catalogue = np.empty((region.nbytes // 16, 2), "<i8")
                self._engine.read(catalogue, 0, region, 0, catalogue.nbytes).wait()
                remote = self._remotes[name] = _Remote(peer, catalogue, {})
                return remote
        raise PeerLostError(f"{name} is no TransferEngine")

    def _finish(self, writes: bool, name: str, *blocks: Integers) -> int:
        return self.get_batch_transfer_status([self._begin(writes, name, *blocks)])

    @or_else(0)
    def _begin(self, writes: bool, name: str, *lists: Integers) -> int:
        blocks = _columns(*lists)
        try:
            transfers = self._start(writes, name, blocks)
        except StaleHandleError:
            self._remotes.pop(name, None)
            transfers = self._start(writes, name, blocks)
        self._batches[batch_id := next(self._batch_ids)] = _Batch(writes, name, blocks, transfers)
        return batch_id

    @or_else(FAILED)
    def _conclude(self, batch: _Batch) -> int:
        try:
            _wait(batch.transfers)
        except StaleHandleError:  # the same addresses may have been registered anew
            self._remotes.pop(batch.name, None)
            _wait(self._start(*batch[:3]))
        return OK

    def _start(self, writes: bool, name: str, blocks: Array) -> list[Transfer]:
        """Nothing moves unless every block lies in a registered region."""
        here, there, sizes = blocks
        remote = self._remotes.get(name)
        if (
            remote is None
            or not _is_current(remote)
            or (places := _places(remote, there, sizes)) is None
        ):
            places = _places(remote := self._look_up(name), there, sizes)
        if places is None:
            raise UsageError(f"a block lies outside the memory that {name} has registered")
        prepare, prepared = self._engine.prepare_write if writes else self._engine.prepare_read, []
        for place in np.unique(places):
            (start, size), chosen = remote.catalogue[place].tolist(), places == place
            if start not in remote.opened:
                remote.opened[start] = remote.peer.open(f"{start:x}+{size:x}")
            first = int(here[chosen].min())
            local = memory_at(first, int((here + sizes)[chosen].max()) - first)
            offsets = here[chosen] - first, remote.opened[start], there[chosen] - start
            prepared.append(prepare(local, *offsets, sizes[chosen]))
        return [each.post() for each in prepared]


def host_of(name: str) -> str:
    """Of `HOST`, `HOST:PORT`, or either with an IPv6 address."""
    if name.startswith("["):
        return name.partition("]")[0] + "]"
    return f"[{name}]" if name.count(":") > 1 else name.partition(":")[0]


def _columns(*lists: Integers) -> Array:
    """Addresses, and last their sizes."""
    try:
        columns = np.array(lists, np.int64)
    except (ValueError, OverflowError):
        raise UsageError("the lists differ in length, or hold something but addresses") from None
    if columns.size and not (
        columns[:-1].min() > 0 and columns[-1].min() >= 0 and columns.max() < 1 << 56
    ):
        raise UsageError("an address or a size is out of range")
    return columns


def _is_current(remote: _Remote) -> bool:
    windows = [region._remote_window for region in list(remote.opened.values())]
    return remote.peer.is_connected and all(each.gate.is_open() for each in windows if each)


def _places(remote: _Remote, starts: Array, sizes: Array) -> Array | None:
    """The line of the catalogue that holds each block."""
    places = np.searchsorted(remote.catalogue[:, 0], starts, "right") - 1
    return places if np.all(starts + sizes <= remote.catalogue[places].sum(axis=1)) else None


def _wait(transfers: list[Transfer]) -> None:
    """For all, even if one fails: the caller will reuse the memory."""
    for transfer in transfers:
        join(transfer)
    if errors := [error for transfer in transfers if (error := transfer.error())]:
        raise errors[0]
