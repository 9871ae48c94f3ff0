"""The last tier: the pools of other hosts, found through a directory and read through an engine.

To fetch values, a pool asks the other pool to pin them, reads them into drafts (see `store.py`),
and asks the other pool to unpin them. Pins end with their connection, so the drafts are committed
only if that last request gets a reply. A value is not fetched if it matches a removal that the
other pool has not applied yet.
"""

import itertools
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from hixl import Engine, RemoteRegion, rpc
from hixl.base.arrays import Array
from hixl.base.settings import Settings
from hixl.errors import HixlError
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
from kvpool.pool.holds import Holds, split_keys
from kvpool.pool.messages import ABSENT, PinnedForPeer, pack, unpack
from kvpool.pool.redis_directory import RedisDirectory
from kvpool.pool.removal_sync import RemovalSync
from kvpool.pool.store import Hold
from kvpool.pool.tiers import Tiers

_READ_TIMEOUT_S = 30.0
_BACKOFF_S = 5.0  # a pool that has failed to answer is not asked again for this long

_log = logging.getLogger("hixl")


class Federation:
    def __init__(self, tiers: Tiers, listen: str, directory: str | None) -> None:
        is_redis = directory is not None and "://" in directory
        self._local = LocalDirectory()
        redis = RedisDirectory(str(directory)) if is_redis else None
        self._directory: Directory = redis or self._local
        remote = None if directory is None or is_redis else Address.resolve(directory)
        address = listen_address(listen, Settings.from_environment())

        self._tiers, self._holds = tiers, Holds(tiers.store)
        self._hold_numbers = itertools.count()
        self._opened: dict[str, tuple[bytes, RemoteRegion]] = {}  # by pool id
        self._skipped_until: dict[str, float] = {}  # by pool id
        self._pool_ids: dict[rpc.Connection, str] = {}  # of the local directory's users
        self.removals = RemovalSync(tiers, self._connect)
        handlers: rpc.Handlers = {
            messages.Update: self._update,
            messages.Locate: self._locate,
            messages.CheckIn: lambda _, request: self._local.check_in(request),
            messages.PinForPeer: self._pin,
            messages.Unpin: self._unpin,
            messages.GetRemovals: self.removals.on_get_removals,
            messages.CatchUp: self.removals.on_catch_up,
        }
        with ExitStack() as stack:
            if redis is not None:
                stack.callback(redis.close)
            self._engine = stack.enter_context(Engine(listen=str(Address(address.ip, 0))))
            self._region = self._engine.register(tiers.memory, writable=False)
            self._endpoint = stack.enter_context(
                rpc.Endpoint("pool", handlers, self._on_disconnect)
            )
            self._endpoint.listen_tcp(address)
            self.address = str(self._endpoint.address)
            if remote is not None and remote != self._endpoint.address:
                self._directory = RemoteDirectory(remote, self._connect)
            pool_id = f"{self.address}/{secrets.token_hex(8)}"
            self.removals.start(self._directory, pool_id)
            stack.callback(self.removals.close)
            self._announcer = Announcer(self._directory, pool_id, tiers.keys, tiers.has)
            stack.callback(self._announcer.close)
            self.close = stack.pop_all().close
        tiers.on_changed = self._announcer.mark_changed

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        """Return, for each other pool, which of the keys the directory lists for it."""
        try:
            found = self._directory.locate(keys) if self._announcer.is_connected else {}
        except HixlError:
            return {}
        now = time.monotonic()
        skipped = {m: until for m, until in self._skipped_until.copy().items() if until > now}
        self._skipped_until = skipped
        return {
            pool_id: has_key
            for pool_id, has_key in found.items()
            if pool_id not in skipped and not pool_id.startswith(f"{self.address}/")
        }

    def fill(self, hold: Hold) -> None:
        """Fetch the hold's missing values into drafts, first from the pool that has the most."""
        missing = np.array(hold.missing())
        located = self.locate([hold.keys[at] for at in missing])
        for pool_id, has_key in sorted(located.items(), key=lambda pair: -pair[1].sum()):
            if wanted := [at for at in missing[has_key].tolist() if hold.entries[at] is None]:
                try:
                    self._fetch(pool_id, hold, wanted)
                except (HixlError, ValueError) as error:
                    self._tiers.store.discard(hold, [at for at in wanted if at in hold.drafts])
                    self._skipped_until[pool_id] = time.monotonic() + _BACKOFF_S
                    _log.info("hixl: the pool at %s cannot be reached: %s", pool_id, error)

    def _connect(self, pool_id: str) -> rpc.Connection:
        connection = self._endpoint.connect(address_of(pool_id), "the pool")
        connection.limit_silence(TTL_S)
        return connection

    def _fetch(self, pool_id: str, hold: Hold, wanted: list[int]) -> None:
        peer, number = self._connect(pool_id), next(self._hold_numbers)
        keys = b"".join(hold.keys[at] for at in wanted)
        try:
            pinned = peer.call(messages.PinForPeer(number, keys), TIMEOUT_S)
            self._read(pool_id, pinned, hold, wanted)
        finally:
            unpinned = peer.request(messages.Unpin(number), None)  # no timeout, so never cancelled
        unpinned.wait(TIMEOUT_S)

    def _read(self, pool_id: str, pinned: PinnedForPeer, hold: Hold, wanted: list[int]) -> None:
        offsets = dict(zip(wanted, unpack(pinned.offsets).tolist(), strict=True))
        sizes, versions = unpack(pinned.sizes).tolist(), split(pinned.versions, VERSION_BYTES)
        values = zip(wanted, sizes, versions, strict=True)
        missed = self.removals.missed_by(pinned.counts)
        self._tiers.reserve(
            hold,
            [
                (at, nbytes, version)
                for at, nbytes, version in values
                if offsets[at] != ABSENT and not missed.matches(hold.keys[at], version)
            ],
        )
        if drafts := {at: hold.drafts[at] for at in wanted if at in hold.drafts}:
            self._engine.read(
                self._region,
                [draft.offset for draft in drafts.values()],
                self._open(pool_id, pinned.region),
                [offsets[at] for at in drafts],
                [draft.nbytes for draft in drafts.values()],
                timeout_s=_READ_TIMEOUT_S,
            ).wait()

    def _open(self, pool_id: str, descriptor: bytes) -> RemoteRegion:
        known = self._opened.get(pool_id)
        if known is None or known[0] != descriptor or not known[1].peer.is_connected:
            known = descriptor, self._engine.open(descriptor, timeout_s=TIMEOUT_S)
            self._opened = {m: k for m, k in self._opened.copy().items() if k[1].peer.is_connected}
            self._opened[pool_id] = known
        return known[1]

    # The handlers of other pools' requests.

    def _update(self, peer: rpc.Connection, update: messages.Update) -> bool:
        peer.limit_silence(TTL_S)
        self._pool_ids[peer] = update.pool_id
        return self._local.update(update)

    def _locate(self, peer: rpc.Connection, request: messages.Locate) -> dict[str, bytes]:
        found = self._local.locate(split_keys(request.keys))
        return {pool_id: np.packbits(has_key).tobytes() for pool_id, has_key in found.items()}

    def _pin(
        self, peer: rpc.Connection, request: messages.PinForPeer
    ) -> PinnedForPeer | rpc.Blocking:
        peer.limit_silence(TTL_S)
        counts = self.removals.counts
        keys, has_lease = split_keys(request.keys), self.removals.has_lease
        hold = self._tiers.pin(keys, peer.name) if has_lease else Hold.of_misses(peer.name, keys)
        self._holds.add(peer, request.hold, hold)

        def describe() -> PinnedForPeer:
            if has_lease:
                self._tiers.load_from_disk(hold)
            return PinnedForPeer(
                self._region.descriptor,
                pack([entry.offset if entry else ABSENT for entry in hold.entries]),
                pack([entry.nbytes if entry else 0 for entry in hold.entries]),
                b"".join(
                    entry.version if entry else bytes(VERSION_BYTES) for entry in hold.entries
                ),
                counts,
            )

        return rpc.Blocking(describe) if self._tiers.disk and hold.missing() else describe()

    def _unpin(self, peer: rpc.Connection, request: messages.Unpin) -> None:
        self._holds.release(peer, request.hold)

    def _on_disconnect(self, peer: rpc.Connection) -> None:
        self._holds.release_all(peer)
        if pool_id := self._pool_ids.pop(peer, None):
            self._local.remove(pool_id)
