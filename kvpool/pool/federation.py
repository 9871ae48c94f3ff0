"""The last tier: the pools of other hosts, found through a directory and read through an engine.

To fetch values, a pool asks the other pool to pin them, reads them into drafts (see `hold.py`),
and asks the other pool to unpin them. Pins end with their connection, so the drafts are committed
only if that last request gets a reply. A value is not fetched if it matches a removal that the
other pool has not applied yet.
"""

import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hixl import Engine, RemoteRegion, rpc
from hixl.base.arrays import Array
from hixl.base.clock import running_s
from hixl.base.settings import Settings
from hixl.base.work import Work, join
from hixl.errors import HixlError, WaitTimeoutError
from hixl.transport.addresses import Address, listen_address
from kvpool.keys import VERSION_BYTES, split
from kvpool.pool import messages
from kvpool.pool.announcer import Announcer
from kvpool.pool.directory import (
    TIMEOUT_S,
    TTL_S,
    Directory,
    LocalDirectory,
    RemoteDirectory,
    address_of,
)
from kvpool.pool.hold import Hold
from kvpool.pool.messages import NO_ROOM, PinnedForPeer, unpack
from kvpool.pool.peer_service import PeerService
from kvpool.pool.redis_directory import RedisDirectory
from kvpool.pool.removal_sync import RemovalSync
from kvpool.pool.tiers import Tiers

READ_TIMEOUT_S = 30.0
_BACKOFF_S = 5.0  # a pool that has failed to answer is not asked again for this long
_PROBE_EVERY_S = 0.1

_Reply = TypeVar("_Reply")

_log = logging.getLogger("hixl")


class Federation:
    """It listens only after `start`. `engine` also serves the clients on the network."""

    def __init__(self, tiers: Tiers, listen: str, directory: str | None) -> None:
        is_redis = directory is not None and "://" in directory
        self._local = LocalDirectory()
        redis = RedisDirectory(str(directory)) if is_redis else None
        self._directory: Directory = redis or self._local
        self._remote = None if directory is None or is_redis else Address.resolve(directory)
        self._listen = listen_address(listen, Settings.from_environment())

        self._tiers, self._hold_numbers = tiers, itertools.count()
        self._opened: dict[bytes, RemoteRegion] = {}  # by descriptor
        self._skipped_until: dict[str, float] = {}  # by pool id, or by address if that is not known
        self.removals = RemovalSync(tiers, self.connect)
        with ExitStack() as stack:
            if redis is not None:
                stack.callback(redis.close)
            self.engine = stack.enter_context(Engine(listen=str(Address(self._listen.ip, 0))))
            # Pins and leases have connections of their own. They may wait for the other pool's
            # disk, and would delay the check-ins and removals that follow them on a connection.
            self._for_values = stack.enter_context(rpc.Endpoint("pool", {}))
            self._peer_service = PeerService(tiers, self.engine, self._local, self.removals)
            self._resources = stack.pop_all()
        self.close = self._resources.close

    def start(
        self, more_handlers: rpc.Handlers, on_disconnect: Callable[[rpc.Connection], None]
    ) -> None:
        def forget(connection: rpc.Connection) -> None:
            self._peer_service.on_disconnect(connection)
            on_disconnect(connection)

        handlers = {**self._peer_service.handlers, **more_handlers}
        handlers[messages.GetPoolId] = lambda *_: self.pool_id
        self._endpoint = self._resources.enter_context(rpc.Endpoint("pool", handlers, forget))
        self.every = self._endpoint.every
        rpc.current_reactor().submit(self._start_serving).wait()  # no request is handled meanwhile

    def announce(self) -> None:
        """Return when other pools can find all that this one has, unless the directory is lost."""
        self._announcer.flush()

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        """Return which of the keys each other pool has, beginning with the one that has most."""
        found = None
        if self._announcer.is_connected:
            with suppress(HixlError):
                found = self._directory.locate(keys)
        pools = self._ask_all_peers(keys) if found is None else found
        return {
            pool_id: has_key
            for pool_id, has_key in sorted(pools.items(), key=lambda pair: -pair[1].sum())
            if address_of(pool_id) != self.address and not self.is_skipped(pool_id)
        }

    def fill(self, hold: Hold) -> None:
        """Fetch the hold's missing values into drafts."""
        missing = np.array(hold.missing())
        for pool_id, has_key in self.locate([hold.keys[at] for at in missing]).items():
            if wanted := [at for at in missing[has_key].tolist() if hold.entries[at] is None]:
                self.fetch(pool_id, hold, wanted)

    def fetch(self, pool_id: str, hold: Hold, wanted: list[int]) -> None:
        """Fetch the values at these positions from one pool, as far as that is possible."""
        try:
            self._fetch(pool_id, hold, wanted)
        except (HixlError, ValueError) as error:
            self._tiers.store.discard(hold, [at for at in wanted if at in hold.drafts])
            self.skip(pool_id, error)

    def lease(self, hold: Hold, keys: Sequence[bytes], ttl_s: float) -> set[bytes]:
        """Have other pools keep values for as long as `hold` lasts. Returns those that they do."""
        leased: set[bytes] = set()
        for pool_id, has_key in self.locate(keys).items():
            if wanted := [it for it in itertools.compress(keys, has_key) if it not in leased]:
                try:
                    peer, number = _connect(self._for_values, pool_id), next(self._hold_numbers)
                    hold.on_release.append(partial(peer.notify, messages.Unpin(number)))
                    request = messages.LeaseForPeer(number, b"".join(wanted), hold.tenant, ttl_s)
                    are_leased = self.wait(pool_id, peer.request(request, None))
                    leased.update(itertools.compress(wanted, are_leased))
                except HixlError as error:
                    self.skip(pool_id, error)
        return leased

    def connect(self, pool_id: str) -> rpc.Connection:
        return _connect(self._endpoint, pool_id)

    def wait(self, pool_id: str, reply: Work, timeout_s: float = READ_TIMEOUT_S) -> Any:
        """Wait for a reply that may be slow, but only while its pool answers other requests."""
        deadline = running_s() + timeout_s
        while not join(reply, _PROBE_EVERY_S):
            if running_s() > deadline:
                raise WaitTimeoutError(f"the pool did not reply within {timeout_s:g} s")
            self.connect(pool_id).call(messages.GetPoolId(), TIMEOUT_S)
        return reply.wait()

    def ask_each(self, addresses: Iterable[str], request: rpc.Request[_Reply]) -> dict[str, _Reply]:
        """Ask several pools at once. Returns the replies of those that have answered in time."""
        sent, replies = {}, {}
        for address in addresses:
            with suppress(HixlError):
                sent[address] = self.connect(address).request(request, TIMEOUT_S)
        for address, reply in sent.items():
            try:
                replies[address] = reply.wait()
            except HixlError as error:
                self.skip(address, error)
        return replies

    def skip(self, pool_id: str, error: Exception) -> None:
        now = time.monotonic()
        skipped = {each: until for each, until in self._skipped_until.copy().items() if until > now}
        self._skipped_until = {**skipped, pool_id: now + _BACKOFF_S}
        _log.info("hixl: the pool at %s cannot be reached: %s", pool_id, error)

    def is_skipped(self, pool_id: str) -> bool:
        return self._skipped_until.get(pool_id, 0) > time.monotonic()

    def _start_serving(self) -> None:
        self._endpoint.listen_tcp(self._listen)
        self.address, tiers = str(self._endpoint.address), self._tiers
        if self._remote is not None and self._remote != self._endpoint.address:
            self._directory = RemoteDirectory(self._remote, self.connect)
        self.pool_id = f"{self.address}/{secrets.token_hex(8)}"
        self.removals.start(self._directory, self.pool_id)
        self._resources.callback(self.removals.close)
        self._announcer = Announcer(self._directory, self.pool_id, tiers.keys, tiers.has)
        self._resources.callback(self._announcer.close)
        tiers.on_changed.append(self._announcer.mark_changed)

    def _ask_all_peers(self, keys: Sequence[bytes]) -> dict[str, Array]:
        peers = itertools.filterfalse(self.is_skipped, self.removals.peers)
        replies = self.ask_each(peers, messages.HasForPeer(b"".join(keys)))
        return {address: np.array(has_key, bool) for address, has_key in replies.items()}

    def _fetch(self, pool_id: str, hold: Hold, wanted: list[int]) -> None:
        peer, number = _connect(self._for_values, pool_id), next(self._hold_numbers)
        keys = b"".join(hold.keys[at] for at in wanted)
        try:
            pinned = peer.request(messages.PinForPeer(number, keys, hold.tenant), None)
            self._read(self.wait(pool_id, pinned), hold, wanted)
        finally:
            unpinned = peer.request(messages.Unpin(number), None)
        self.wait(pool_id, unpinned)

    def _read(self, pinned: PinnedForPeer, hold: Hold, wanted: list[int]) -> None:
        offsets = dict(zip(wanted, unpack(pinned.offsets).tolist(), strict=True))
        sizes, versions = unpack(pinned.sizes).tolist(), split(pinned.versions, VERSION_BYTES)
        values = zip(wanted, sizes, versions, strict=True)
        missed = self.removals.missed_by(pinned.counts)
        self._tiers.reserve(
            hold,
            [
                (at, nbytes, version)
                for at, nbytes, version in values
                if offsets[at] >= 0 and not missed.matches(hold.keys[at], version)
            ],
        )
        hold.lacks_room |= NO_ROOM in offsets.values()
        if drafts := {at: hold.drafts[at] for at in wanted if at in hold.drafts}:
            self.engine.read(
                self._tiers.memory.whole(hold.tenant),
                [draft.offset for draft in drafts.values()],
                self._open(pinned.region),
                [offsets[at] for at in drafts],
                [draft.nbytes for draft in drafts.values()],
                timeout_s=READ_TIMEOUT_S,
            ).wait()

    def _open(self, descriptor: bytes) -> RemoteRegion:
        known = self._opened.get(descriptor)
        if known is None or not known.peer.is_connected:
            known = self.engine.open(descriptor, timeout_s=TIMEOUT_S)
            kept = {each: it for each, it in self._opened.copy().items() if it.peer.is_connected}
            self._opened = {**kept, descriptor: known}
        return known


def _connect(endpoint: rpc.Endpoint, pool_id: str) -> rpc.Connection:
    connection = endpoint.connect(address_of(pool_id), "the pool")
    connection.limit_silence(TTL_S)
    return connection
