"""Transfers to the peers of a `TransferEngine`, which names remote memory by raw addresses.

Each engine has a *catalogue*: a named region that lists the address and size of its other regions.
A peer reads and caches the catalogue, to translate addresses into regions and offsets.
"""

from contextlib import suppress
from itertools import pairwise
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
    catalogue: Array  # two rows: the regions' addresses in ascending order, and their sizes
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
                catalogue = np.empty((2, region.nbytes // 16), "<i8")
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
            or (indices := _find_regions(remote, there, sizes)) is None
            or not _is_current(remote, indices)
        ):
            indices = _find_regions(remote := self.look_up(engine, name), there, sizes)
        if indices is None:
            raise UsageError(f"a block lies outside the memory that {name} has registered")
        prepare, prepared = engine.prepare_write if writes else engine.prepare_read, []
        order = np.argsort(indices, kind="stable")
        firsts = np.flatnonzero(np.diff(indices[order], prepend=-1)).tolist()
        for chosen in (order[a:b] for a, b in pairwise([*firsts, len(order)])):
            start, size = remote.catalogue[:, indices[chosen[0]]].tolist()
            if start not in remote.opened:
                remote.opened[start] = remote.peer.open(f"{start:x}+{size:x}")
            here, there, sizes = blocks[:, chosen]
            first = int(here.min())
            local = memory_at(first, int((here + sizes).max()) - first)
            prepared.append(
                prepare(local, here - first, remote.opened[start], there - start, sizes)
            )
        return [each.post() for each in prepared]


def _is_current(remote: _Remote, indices: Array) -> bool:
    """Whether the regions at these places of the catalogue still exist, as far as is known."""
    regions = map(remote.opened.get, set(remote.catalogue[0, indices].tolist()))
    return remote.peer.is_connected and not any(map(is_known_stale, filter(None, regions)))


def _find_regions(remote: _Remote, starts: Array, sizes: Array) -> Array | None:
    """Return the catalogue's column for each block, or None if a block is in no region."""
    indices = np.searchsorted(remote.catalogue[0], starts, "right") - 1
    return indices if np.all(starts + sizes <= remote.catalogue[:, indices].sum(axis=0)) else None


def _wait(transfers: list[Transfer]) -> None:
    """Wait for all transfers even if one fails, because the caller will reuse the memory."""
    for transfer in transfers:
        join(transfer)
    if errors := [error for transfer in transfers if (error := transfer.error())]:
        raise errors[0]
