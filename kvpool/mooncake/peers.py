"""Transfers to the peers of a `TransferEngine`, which names remote memory by raw addresses.

Each engine has a *catalogue*: a named region that lists the address and size of its other regions.
A peer reads and caches the catalogue, to translate addresses into regions and offsets.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hixl import Engine, Peer, RemoteRegion, Transfer
from hixl.base.arrays import Array, memory_at
from hixl.base.work import join
from hixl.engine.peer import is_known_stale
from hixl.errors import PeerLostError, StaleHandleError, UsageError
from kvpool.mooncake.codes import FAILED, OK, on_error_return

CATALOGUE = "catalogue"
_MAX_TRIES = 100


class _Remote(NamedTuple):
    peer: Peer
    catalogue: Array  # a row of address and size for each region, sorted
    opened: dict[int, RemoteRegion]  # by address


class Batch(NamedTuple):
    engine: Engine
    writes: bool
    name: str
    blocks: Array  # three rows: local addresses, remote addresses and sizes
    transfers: list[Transfer]


class Peers:
    def __init__(self) -> None:
        self._remotes: dict[str, _Remote] = {}

    def look_up(self, engine: Engine, name: str) -> _Remote:
        """Read a peer's catalogue. Try again if the peer replaces it during the read."""
        peer = engine.connect(name)
        for _ in range(_MAX_TRIES):
            with suppress(StaleHandleError), peer.open(CATALOGUE) as region:
                catalogue = np.empty((region.nbytes // 16, 2), "<i8")
                engine.read(catalogue, 0, region, 0, catalogue.nbytes).wait()
                remote = self._remotes[name] = _Remote(peer, catalogue, {})
                return remote
        raise PeerLostError(f"{name} is not a TransferEngine")

    def begin(self, engine: Engine, writes: bool, name: str, blocks: Array) -> Batch:
        try:
            transfers = self._post(engine, writes, name, blocks)
        except StaleHandleError:
            self._remotes.pop(name, None)
            transfers = self._post(engine, writes, name, blocks)
        return Batch(engine, writes, name, blocks, transfers)

    @on_error_return(FAILED)
    def finish(self, batch: Batch) -> int:
        try:
            _wait(batch.transfers)
        except StaleHandleError:  # the peer may have registered the same addresses again
            self._remotes.pop(batch.name, None)
            _wait(self._post(*batch[:4]))
        return OK

    def _post(self, engine: Engine, writes: bool, name: str, blocks: Array) -> list[Transfer]:
        """Start the transfers, but only if every remote block is in a registered region."""
        here, there, sizes = blocks
        remote = self._remotes.get(name)
        if (
            remote is None
            or not _is_current(remote)
            or (rows := _find_rows(remote, there, sizes)) is None
        ):
            rows = _find_rows(remote := self.look_up(engine, name), there, sizes)
        if rows is None:
            raise UsageError(f"a block lies outside the memory that {name} has registered")
        prepare, prepared = engine.prepare_write if writes else engine.prepare_read, []
        for row in np.unique(rows):
            (start, size), chosen = remote.catalogue[row].tolist(), rows == row
            if start not in remote.opened:
                remote.opened[start] = remote.peer.open(f"{start:x}+{size:x}")
            first = int(here[chosen].min())
            local = memory_at(first, int((here + sizes)[chosen].max()) - first)
            offsets = here[chosen] - first, remote.opened[start], there[chosen] - start
            prepared.append(prepare(local, *offsets, sizes[chosen]))
        return [each.post() for each in prepared]


def _is_current(remote: _Remote) -> bool:
    return remote.peer.is_connected and not any(map(is_known_stale, list(remote.opened.values())))


def _find_rows(remote: _Remote, starts: Array, sizes: Array) -> Array | None:
    """Return the catalogue's row for each block, or None if a block is in no region."""
    rows = np.searchsorted(remote.catalogue[:, 0], starts, "right") - 1
    return rows if np.all(starts + sizes <= remote.catalogue[rows].sum(axis=1)) else None


def _wait(transfers: list[Transfer]) -> None:
    """Wait for all transfers even if one fails, because the caller will reuse the memory."""
    for transfer in transfers:
        join(transfer)
    if errors := [error for transfer in transfers if (error := transfer.error())]:
        raise errors[0]
