"""Copies replicated values again when a pool that had them is lost.

Every pool that has a copy does so by itself, and needs no directory to notice the loss. Two of them
may choose different pools, which only leaves one copy more.
"""

import time
from collections import defaultdict

from hixl.base.clock import running_s
from hixl.base.work import Promise, Work
from kvpool.pool import messages
from kvpool.pool.directory import TTL_S, address_of
from kvpool.pool.federation import Federation
from kvpool.pool.messages import KEYS_PER_COPY
from kvpool.pool.pins import PinKind
from kvpool.pool.replication import Placement, Replication
from kvpool.pool.tiers import Tiers

PERIOD_S = 2.0
LOST_AFTER_S: float = TTL_S  # of silence
_RETRY_S = 60.0  # while values lack copies, and no pool has been added
_PAUSE_S = 1e-4  # between two batches of keys, so that the pool's clients get the GIL


class Repair:
    def __init__(self, tiers: Tiers, federation: Federation, replication: Replication) -> None:
        self._tiers, self._federation, self._replication = tiers, federation, replication
        self._heard_at: dict[str, float] = {}  # by pool id
        self._peers: set[str] = set()  # that could be used at the last check
        self._scanned_at = running_s()
        self._running: Work | None = None

    def start(self) -> None:
        """Check the other pools once in each period, until the federation closes."""
        self._federation.every(PERIOD_S, self._start_check)

    def _start_check(self) -> None:
        if self._replication.placements and (self._running is None or self._running.done()):
            self._running = Promise().run_in_thread(self._check, "hixl-repair")

    def _check(self) -> None:
        replication, federation, lost = self._replication, self._federation, self._find_lost()
        peers = {each for each in federation.removals.peers if not federation.is_skipped(each)}
        is_retry_due = bool(peers - self._peers) or running_s() > self._scanned_at + _RETRY_S
        has_many_gone = len(replication.placements) > 2 * self._tiers.num_entries
        if lost or has_many_gone or (replication.has_incomplete and is_retry_due):
            replication.holders -= lost
            replication.has_incomplete = False
            self._scan(lost)
            self._scanned_at = running_s()
        self._peers = peers

    def _find_lost(self) -> set[str]:
        """Return the holders that have been silent for too long, or have restarted."""
        holders = self._replication.holders.copy()
        ids = self._federation.ask_each(set(map(address_of, holders)), messages.GetPoolId())
        now, running = running_s(), set(ids.values())
        self._heard_at = {
            each: now if each in running else self._heard_at.get(each, now) for each in holders
        }
        return {
            each
            for each in holders - running
            if address_of(each) in ids or now - self._heard_at[each] > LOST_AFTER_S
        }

    def _scan(self, lost: set[str]) -> None:
        """Forget the values that have gone, and copy those that have too few replicas."""
        tiers, placements = self._tiers, self._replication.placements
        all_keys = list(placements)
        for start in range(0, len(all_keys), KEYS_PER_COPY):
            if tiers.is_draining:
                return
            keys = all_keys[start : start + KEYS_PER_COPY]
            groups = defaultdict[tuple[Placement, bool], list[bytes]](list)
            for key, is_here in zip(keys, tiers.has(keys), strict=True):
                if not is_here:
                    del placements[key]
                elif not (it := placements[key]).is_complete or not lost.isdisjoint(it.others):
                    groups[it, tiers.store.has_pin(PinKind.HARD, key)].append(key)
            for (placement, is_pinned), its_keys in groups.items():
                left = placement._replace(others=placement.others - lost)
                self._replication.copy(its_keys, left, is_pinned)
            time.sleep(_PAUSE_S)
