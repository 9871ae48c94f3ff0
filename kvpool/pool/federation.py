"""The last tier: the pools of other hosts, found through a directory and read through an engine.

To fetch values, a pool asks their holder to pin them, reads them into drafts of its own, and unpins
them. It commits the drafts only if that last request is answered: pins end with their connection.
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
from kvpool.pool.directory import TIMEOUT_S, TTL_S, Directory, Embedded, InAnotherPool, InRedis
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
        self._embedded = Embedded()
        self._directory: Directory = InRedis(str(directory)) if is_redis else self._embedded
        remote = None if directory is None or is_redis else str(Address.resolve(directory))
        address = listen_address(listen, Settings.from_environment())

        self._tiers, self._holds = tiers, Holds(tiers.store)
        self._hold_numbers = itertools.count()
        self._opened: dict[str, tuple[bytes, RemoteRegion]] = {}  # by member
        self._skipped_until: dict[str, float] = {}  # by member
        self._members: dict[rpc.Connection, str] = {}  # that use the embedded directory
        handlers: rpc.Handlers = {
            messages.Update: self._update,
            messages.Locate: self._locate,
            messages.PinForPeer: self._pin,
            messages.Unpin: self._unpin,
            messages.Forget: self._forget,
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
                self._directory = InAnotherPool(lambda: self._connect(str(remote)))
            member = f"{self.address}/{secrets.token_hex(8)}"
            self._announcer = Announcer(self._directory, member, tiers.keys, tiers.has)
            stack.callback(self._announcer.close)
            self.close = stack.pop_all().close
        tiers.on_changed = self._announcer.note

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
            member: holds
            for member, holds in found.items()
            if member not in skipped and not member.startswith(f"{self.address}/")
        }

    def fill(self, hold: Hold) -> None:
        """Fetch the hold's missing values into drafts, from the pools that have the most first."""
        missing = np.array(hold.missing())
        holdings = self.locate([hold.keys[at] for at in missing])
        for member, holds in sorted(holdings.items(), key=lambda pair: -pair[1].sum()):
            if wanted := [at for at in missing[holds].tolist() if hold.places[at] is None]:
                try:
                    self._fetch(member, hold, wanted)
                except (HixlError, ValueError) as error:
                    self._tiers.store.discard(hold, [at for at in wanted if at in hold.drafts])
                    self._skipped_until[member] = time.monotonic() + _BACKOFF_S
                    _log.info("hixl: the pool at %s cannot be reached: %s", member, error)

    def forget(self, keys: Sequence[bytes], version: bytes) -> None:
        """Pass a removal on to the pools that can be reached."""
        for member in self.locate([]):
            try:
                self._connect(member).call(messages.Forget(b"".join(keys), version), TIMEOUT_S)
            except HixlError:
                self._skipped_until[member] = time.monotonic() + _BACKOFF_S

    def _connect(self, member: str) -> rpc.Connection:
        connection = self._endpoint.connect(member.partition("/")[0], "the pool")
        connection.limit_silence(TTL_S)
        return connection

    def _fetch(self, member: str, hold: Hold, wanted: list[int]) -> None:
        peer, number = self._connect(member), next(self._hold_numbers)
        keys = b"".join(hold.keys[at] for at in wanted)
        try:
            pinned = peer.call(messages.PinForPeer(number, keys), TIMEOUT_S)
            self._read(member, pinned, hold, wanted)
        finally:
            unpinned = peer.request(messages.Unpin(number), None)  # so it is never cancelled
        unpinned.wait(TIMEOUT_S)

    def _read(self, member: str, pinned: PinnedForPeer, hold: Hold, wanted: list[int]) -> None:
        offsets = dict(zip(wanted, unpack(pinned.offsets).tolist(), strict=True))
        sizes, versions = unpack(pinned.sizes).tolist(), split(pinned.versions, VERSION_BYTES)
        offered = zip(wanted, sizes, versions, strict=True)
        self._tiers.store.reserve(hold, [each for each in offered if offsets[each[0]] != ABSENT])
        if drafts := {at: hold.drafts[at] for at in wanted if at in hold.drafts}:
            self._engine.read(
                self._region,
                [draft.offset for draft in drafts.values()],
                self._open(member, pinned.region),
                [offsets[at] for at in drafts],
                [draft.nbytes for draft in drafts.values()],
                timeout_s=_READ_TIMEOUT_S,
            ).wait()

    def _open(self, member: str, descriptor: bytes) -> RemoteRegion:
        known = self._opened.get(member)
        if known is None or known[0] != descriptor or not known[1].peer.is_connected:
            known = descriptor, self._engine.open(descriptor, timeout_s=TIMEOUT_S)
            self._opened = {m: k for m, k in self._opened.copy().items() if k[1].peer.is_connected}
            self._opened[member] = known
        return known[1]

    # The handlers of other pools' requests.

    def _update(self, peer: rpc.Connection, update: messages.Update) -> bool:
        peer.limit_silence(TTL_S)
        self._members[peer] = update.member
        return self._embedded.update(update)

    def _locate(self, peer: rpc.Connection, request: messages.Locate) -> dict[str, bytes]:
        found = self._embedded.locate(split_keys(request.keys))
        return {member: np.packbits(holds).tobytes() for member, holds in found.items()}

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
                pack([entry.offset if entry else ABSENT for entry in hold.places]),
                pack([entry.nbytes if entry else 0 for entry in hold.places]),
                b"".join(entry.version if entry else bytes(VERSION_BYTES) for entry in hold.places),
            )

        return rpc.Blocking(describe) if self._tiers.disk and hold.missing() else describe()

    def _unpin(self, peer: rpc.Connection, request: messages.Unpin) -> None:
        self._holds.release(peer, request.hold)

    def _forget(self, peer: rpc.Connection, request: messages.Forget) -> rpc.Blocking:
        def remove() -> None:
            self._tiers.remove(split_keys(request.keys), request.version)

        return rpc.Blocking(remove)

    def _on_disconnect(self, peer: rpc.Connection) -> None:
        self._holds.release_all(peer)
        if member := self._members.pop(peer, None):
            self._embedded.remove(member)
