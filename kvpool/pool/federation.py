"""The last tier: the pools of other hosts, found through a directory and read through an engine.

To fetch values, a pool asks the other pool to pin them, reads them into drafts (see `store.py`),
and asks the other pool to unpin them. Pins end with their connection, so the drafts are committed
only if that last request gets a reply.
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
    RedisDirectory,
    RemoteDirectory,
)
from kvpool.pool.holds import Holds, split_keys
from kvpool.pool.messages import ABSENT, PinnedForPeer, pack, unpack
from kvpool.pool.store import Hold
from kvpool.pool.tiers import Tiers

_READ_TIMEOUT_S = 30.0
_BACKOFF_S = 5.0  # a pool that has failed to answer is not asked again for this long

_log = logging.getLogger("hixl")


class Federation:
    def __init__(self, tiers: Tiers, listen: str, directory: str | None) -> None:
        is_redis = directory is not None and "://" in directory
        self._local = LocalDirectory()
        self._directory: Directory = RedisDirectory(str(directory)) if is_redis else self._local
        remote = None if directory is None or is_redis else str(Address.resolve(directory))
        address = listen_address(listen, Settings.from_environment())

        self._tiers, self._holds = tiers, Holds(tiers.store)
        self._hold_numbers = itertools.count()
        self._opened: dict[str, tuple[bytes, RemoteRegion]] = {}  # by pool id
        self._skipped_until: dict[str, float] = {}  # by pool id
        self._pool_ids: dict[rpc.Connection, str] = {}  # of the local directory's users
        handlers: rpc.Handlers = {
            messages.Update: self._update,
            messages.Locate: self._locate,
            messages.PinForPeer: self._pin,
            messages.Unpin: self._unpin,
            messages.RemoveForPeer: self._remove,
        }
        with ExitStack() as stack:
            self._engine = stack.enter_context(Engine(listen=str(Address(address.ip, 0))))
            self._region = self._engine.register(tiers.memory, writable=False)
            self._endpoint = stack.enter_context(
                rpc.Endpoint("pool", handlers, self._on_disconnect)
            )
            self._endpoint.listen_tcp(address)
            self.address = str(self._endpoint.address)
            if remote not in (None, self.address):
                self._directory = RemoteDirectory(lambda: self._connect(str(remote)))
            pool_id = f"{self.address}/{secrets.token_hex(8)}"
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

    def remove_from_others(self, keys: Sequence[bytes], version: bytes) -> None:
        """Remove the keys, or the version, from every other pool that can be reached."""
        for pool_id in self.locate([]):
            try:
                self._connect(pool_id).call(
                    messages.RemoveForPeer(b"".join(keys), version), TIMEOUT_S
                )
            except HixlError:
                self._skipped_until[pool_id] = time.monotonic() + _BACKOFF_S

    def _connect(self, pool_id: str) -> rpc.Connection:
        connection = self._endpoint.connect(pool_id.partition("/")[0], "the pool")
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
        self._tiers.store.reserve(hold, [each for each in values if offsets[each[0]] != ABSENT])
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
        hold = self._tiers.pin(split_keys(request.keys), peer.name)
        self._holds.add(peer, request.hold, hold)

        def describe() -> PinnedForPeer:
            self._tiers.load_from_disk(hold)
            return PinnedForPeer(
                self._region.descriptor,
                pack([entry.offset if entry else ABSENT for entry in hold.entries]),
                pack([entry.nbytes if entry else 0 for entry in hold.entries]),
                b"".join(
                    entry.version if entry else bytes(VERSION_BYTES) for entry in hold.entries
                ),
            )

        return rpc.Blocking(describe) if self._tiers.disk and hold.missing() else describe()

    def _unpin(self, peer: rpc.Connection, request: messages.Unpin) -> None:
        self._holds.release(peer, request.hold)

    def _remove(self, peer: rpc.Connection, request: messages.RemoveForPeer) -> rpc.Blocking:
        def remove() -> None:
            self._tiers.remove(split_keys(request.keys), request.version)

        return rpc.Blocking(remove)

    def _on_disconnect(self, peer: rpc.Connection) -> None:
        self._holds.release_all(peer)
        if pool_id := self._pool_ids.pop(peer, None):
            self._local.remove(pool_id)
