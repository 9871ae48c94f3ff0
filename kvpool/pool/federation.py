"""The last tier: other hosts' pools, found through a directory and read through the engine.

A pool lends values by pinning them for `_LOAN_S`. The borrower reads them into drafts of its own,
and commits those only if the lender then confirms that the loan had not run out.
"""

import logging
import secrets
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from hixl import Engine, Peer, RemoteRegion
from hixl.base.arrays import Array
from hixl.errors import HixlError, UsageError
from hixl.transport.addresses import Address
from kvpool.keys import VERSION_BYTES, split
from kvpool.mail import Mailroom, is_lost
from kvpool.pool.announcer import Announcer
from kvpool.pool.directory import TIMEOUT_S, Directory, Embedded, InAnotherPool, InRedis
from kvpool.pool.messages import (
    ABSENT,
    POOLS,
    Forget,
    Lend,
    Lent,
    Locate,
    Return,
    Update,
    Verdict,
    pack,
    unpack,
)
from kvpool.pool.store import Hold
from kvpool.pool.tiers import Tiers

_LOAN_S = 30.0
_SHUN_S = 5.0  # a pool that has failed to answer is not asked again for so long

_log = logging.getLogger("hixl")


class Federation:
    def __init__(self, tiers: Tiers, listen: str, directory: str | None) -> None:
        is_redis = directory is not None and "://" in directory
        self._embedded = Embedded()
        self._directory: Directory = InRedis(str(directory)) if is_redis else self._embedded
        address = None if directory is None or is_redis else str(Address.resolve(directory))

        self._tiers, self._engine = tiers, Engine(listen=listen)
        self.address = self._engine.address
        self._member = f"{self.address}/{secrets.token_hex(8)}"
        self._region = self._engine.register(tiers.memory, writable=False)
        self._loans: dict[int, tuple[Hold, float, Peer]] = {}
        self._opened: dict[str, tuple[bytes, RemoteRegion]] = {}
        self._shunned: dict[str, float] = {}
        self._mail = Mailroom(self._engine, POOLS, self._answer, self._recall_late_loans)
        if address not in (None, self.address):
            self._directory = InAnotherPool(self._mail, str(address))
        self._mail.start()
        self._announcer = Announcer(self._directory, self._member, tiers.keys, tiers.has)
        tiers.on_changed = self._announcer.note

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        """By other pool, which of the keys it is thought to hold."""
        try:
            found = self._directory.locate(keys) if self._announcer.is_connected else {}
        except HixlError:
            return {}
        now = time.monotonic()
        self._shunned = {
            member: until for member, until in self._shunned.copy().items() if until > now
        }
        return {
            member: holds
            for member, holds in found.items()
            if member not in self._shunned and not member.startswith(f"{self.address}/")
        }

    def fill(self, hold: Hold) -> None:
        missing = np.array(hold.missing())
        holdings = self.locate([hold.keys[at] for at in missing])
        for member, holds in sorted(holdings.items(), key=lambda pair: -pair[1].sum()):
            if wanted := [at for at in missing[holds].tolist() if hold.places[at] is None]:
                try:
                    self._borrow(member, hold, wanted)
                except (HixlError, ValueError) as error:
                    self._tiers.store.discard(hold, [at for at in wanted if at in hold.drafts])
                    self._shunned[member] = time.monotonic() + _SHUN_S
                    _log.info("hixl: the pool at %s is out of reach: %s", member, error)

    def forget(self, keys: Sequence[bytes], version: bytes) -> None:
        """Pass a removal on to the pools that can be reached."""
        for member in self.locate([]):
            try:
                self._ask(member, Forget(b"".join(keys), version), TIMEOUT_S)
            except HixlError:
                self._shunned[member] = time.monotonic() + _SHUN_S

    def close(self) -> None:
        self._announcer.close()
        self._mail.close()

    def _ask(self, member: str, question: Any, timeout_s: float) -> Any:
        return self._mail.ask(self._mail.line(member.partition("/")[0]), question, timeout_s)

    def _borrow(self, member: str, hold: Hold, wanted: list[int]) -> None:
        lent: Lent = self._ask(member, Lend(b"".join(hold.keys[at] for at in wanted)), TIMEOUT_S)
        offsets = dict(zip(wanted, unpack(lent.offsets).tolist(), strict=True))
        sizes, versions = unpack(lent.sizes).tolist(), split(lent.versions, VERSION_BYTES)
        offered = zip(wanted, sizes, versions, strict=True)
        self._tiers.store.reserve(hold, [each for each in offered if offsets[each[0]] != ABSENT])
        if drafts := {at: hold.drafts[at] for at in wanted if at in hold.drafts}:
            self._engine.read(
                self._region,
                [draft.offset for draft in drafts.values()],
                self._open(member, lent.region),
                [offsets[at] for at in drafts],
                [draft.nbytes for draft in drafts.values()],
                timeout_s=_LOAN_S,
            ).wait()
        if self._ask(member, Return(lent.loan), TIMEOUT_S) != Verdict(True):
            raise UsageError("its loan ran out during the read")

    def _open(self, member: str, descriptor: bytes) -> RemoteRegion:
        known = self._opened.get(member)
        if known is None or known[0] != descriptor or is_lost(known[1].peer):
            known = descriptor, self._engine.open(descriptor, timeout_s=TIMEOUT_S)
            self._opened = {m: k for m, k in self._opened.copy().items() if not is_lost(k[1].peer)}
            self._opened[member] = known
        return known[1]

    def _answer(self, question: Any, sender: bytes) -> Any:
        match question:
            case Update() | Locate():
                return self._embedded.answer(question)
            case Lend(keys):
                return self._lend(split(keys), self._mail.line(sender))
            case Return(number):
                return Verdict(self._recall(number))
            case Forget(keys, version):
                self._tiers.remove(split(keys), version)
                return Verdict(True)
        return None

    def _lend(self, keys: list[bytes], borrower: Peer) -> Lent:
        hold = self._tiers.pin(keys, f"the pool at {borrower.address}")
        number = secrets.randbits(63)
        self._loans[number] = hold, time.monotonic() + _LOAN_S, borrower
        offsets = pack([entry.offset if entry else ABSENT for entry in hold.places])
        sizes = pack([entry.nbytes if entry else 0 for entry in hold.places])
        versions = b"".join(
            entry.version if entry else bytes(VERSION_BYTES) for entry in hold.places
        )
        return Lent(number, self._region.descriptor, offsets, sizes, versions)

    def _recall(self, number: int) -> bool:
        if loan := self._loans.pop(number, None):
            self._tiers.store.release(loan[0])
        return loan is not None

    def _recall_late_loans(self) -> None:
        for number, (_, deadline, borrower) in list(self._loans.items()):
            if time.monotonic() > deadline or is_lost(borrower):
                self._recall(number)
