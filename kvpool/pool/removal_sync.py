"""Makes a removal hold on every host, also on one that is stopped, cut off or restarting.

A pool serves values only while it has a *lease*. To renew the lease, it checks in at the directory,
which keeps the highest counts (see `removal_log.py`) that it has been told. The pool then fetches
the removals that it lacks from other pools. The lease lasts `LEASE_S` from before the check-in.

To remove values, a pool logs the removal, checks in, and asks all pools that the directory lists to
catch up. If one does not confirm, it waits for `LEASE_S`. By then, that pool has either renewed its
lease and so applied the removal, or has stopped serving.

A directory that has just started knows neither the counts nor the pools. Until it is `LEASE_S` old,
no removal returns, and no pool regains a lease that it has lost. So while no directory runs, no
removal returns either, and a pool may keep its lease.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from hixl import rpc
from hixl.base.work import Promise, Work, join
from hixl.errors import HixlError, PeerLostError
from kvpool.pool import messages
from kvpool.pool.directory import (
    LEASE_S,
    TIMEOUT_S,
    Directory,
    DirectoryDownError,
    address_of,
    lease_clock_s,
)
from kvpool.pool.hold import Removal
from kvpool.pool.messages import Counts, Listing, LoggedRemoval
from kvpool.pool.removal_file import RemovalFile
from kvpool.pool.removal_log import RemovalLog, ahead, combined
from kvpool.pool.tiers import Removed, Tiers

_RENEW_EVERY_S = LEASE_S / 4
_CLOCK_MARGIN_S = 0.01  # the clocks of two hosts run at slightly different rates
_MAX_CHECK_INS = 5  # for one removal. It needs more than three only if the directory restarts

_log = logging.getLogger("hixl")


class RemovalSync:
    """Thread-safe. `connect` returns the connection to the pool at an address."""

    def __init__(self, tiers: Tiers, connect: Callable[[str], rpc.Connection]) -> None:
        self.is_failing = False  # whether the last try to renew the lease has failed
        self.peers: list[str] = []  # the other pools' addresses, as of the last check-in
        self._tiers, self._connect = tiers, connect
        self._removals = RemovalLog()
        self._file = None if tiers.disk is None else RemovalFile(tiers.disk.folder)
        if self._file is not None:
            self._file.read_into(self._removals)
        self._unfinished: list[Removal] = []  # of other pools; their values are hidden already
        self._lease_end = -math.inf
        self._has_warned = self._is_disk_closed = False
        self._lock = threading.Lock()  # for the log, and never held for long
        self._renewing, self._deleting = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hixl-pool-lease", daemon=True)

    def start(self, directory: Directory, pool_id: str) -> None:
        self._directory, self._pool_id, self._address = directory, pool_id, address_of(pool_id)
        self._thread.start()

    @property
    def counts(self) -> Counts:
        return self._removals.counts

    @property
    def has_lease(self) -> bool:
        return lease_clock_s() < self._lease_end

    def wait_for_lease(self) -> bool:
        """Renew the lease if it has ended, unless the last try has failed."""
        with self._renewing:
            if not self.has_lease and not self.is_failing:
                self._try_to_renew()
        return self.has_lease

    def refresh_peers(self) -> None:
        with suppress(HixlError):
            self._check_in()

    def missed_by(self, counts: Counts) -> Removal:
        with self._lock:
            return self._removals.missed_by(counts)

    def remove(self, keys: bytes, version: bytes) -> Removed:
        """Remove values from all pools. Returns what this pool had."""
        with self._lock:
            number = self.counts.get(self._pool_id, 0) + 1
            removal = self._begin([LoggedRemoval(self._pool_id, number, keys, version)])
        try:
            self._wait_for_other_pools()
        except HixlError as error:
            raise PeerLostError(f"other pools may still serve the values: {error}") from None
        finally:
            found = self._tiers.finish_removal(removal)
            self._save_log()
        return found

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with self._deleting:  # a handler's thread may outlive the pool
            self._is_disk_closed = True

    # The handlers of other pools' requests.

    def on_get_removals(
        self, peer: rpc.Connection, request: messages.GetRemovals
    ) -> list[LoggedRemoval]:
        with self._lock:
            return self._removals.since(request.counts)

    def on_catch_up(self, peer: rpc.Connection, request: messages.CatchUp) -> Work:
        """Not `rpc.Blocking`, which would delay the peer's requests to this pool's directory."""

        def catch_up() -> bool:
            self._fetch_from(peer)
            self._finish()
            return not ahead(request.counts, self.counts)

        return Promise().run_in_thread(catch_up, "hixl-handler")

    # Removing.

    def _wait_for_other_pools(self) -> None:
        own, told_at = {self._pool_id: self.counts[self._pool_id]}, -math.inf
        for _ in range(_MAX_CHECK_INS):
            asked_at, listing = lease_clock_s(), self._check_in()
            if listing.age_s < asked_at - told_at:  # this directory had not been told
                told_at = lease_clock_s()
            elif asked_at >= told_at + LEASE_S + _CLOCK_MARGIN_S:
                return
            if not self._all_catch_up(listing, own, told_at + LEASE_S):
                _sleep_until(told_at + LEASE_S)
            elif listing.age_s < LEASE_S:
                _sleep_until(lease_clock_s() + LEASE_S - listing.age_s)
            else:
                return
        raise HixlError("the directory keeps restarting")

    def _all_catch_up(self, listing: Listing, counts: Counts, deadline: float) -> bool:
        replies = []
        with suppress(HixlError):
            for address in self._others(listing):
                replies.append(self._connect(address).request(messages.CatchUp(counts), LEASE_S))
            return all(join(each, deadline - lease_clock_s()) and each.wait() for each in replies)
        return False

    def _begin(self, removals: list[LoggedRemoval]) -> Removal:
        """The values are hidden first, since `counts` tells other pools that they are gone."""
        self._tiers.store.begin_removal(removal := combined(removals))
        self._removals.extend(removals)
        return removal

    def _finish(self) -> None:
        """Delete the values that other pools have removed."""
        with self._deleting:
            while self._unfinished and not self._is_disk_closed:
                self._tiers.finish_removal(self._unfinished.pop(0))
        self._save_log()

    def _save_log(self) -> None:
        """This waits for a moment with no running removal, so that all their files are gone."""
        disk, file, store = self._tiers.disk, self._file, self._tiers.store
        if disk is None or file is None or file.counts == self.counts or store.removals:
            return
        with self._deleting, suppress(OSError, HixlError):  # the next renewal tries again
            with self._lock:
                if self._is_disk_closed or store.removals:
                    return
                log, counts = self._removals, self.counts
                unsaved = log.all() if file.needs_rewrite else log.since(file.counts)
            disk.sync_deletions()
            file.write(counts, unsaved)

    # Renewing the lease.

    def _run(self) -> None:
        while not self._closed.is_set():
            with self._renewing:
                self._try_to_renew()
            self._closed.wait(0 if self._unfinished else _RENEW_EVERY_S)
            try:
                self._finish()
            except HixlError as error:
                _log.warning("hixl: %s", error)

    def _try_to_renew(self) -> None:
        try:
            self._renew()
            self.is_failing = self._has_warned = False
        except (HixlError, OSError) as error:
            self.is_failing = True
            if not self.has_lease and not self._has_warned:
                self._has_warned = True
                _log.warning("hixl: every key misses while removals cannot be checked: %s", error)

    def _renew(self) -> None:
        asked_at = lease_clock_s()
        is_up_to_date = asked_at < self._lease_end or not self._tiers.num_entries
        try:
            listing = self._check_in()
        except DirectoryDownError:
            if not is_up_to_date:
                raise
        else:
            give_up_at = asked_at + 2 * LEASE_S
            while not is_up_to_date and listing.age_s < LEASE_S:
                if asked_at > give_up_at:
                    raise HixlError("the directory keeps restarting")
                _sleep_until(lease_clock_s() + min(_RENEW_EVERY_S, LEASE_S - listing.age_s))
                asked_at, listing = lease_clock_s(), self._check_in()
            self._catch_up(listing)
        self._lease_end = asked_at + LEASE_S

    def _catch_up(self, listing: Listing) -> None:
        """Fetch the removals that the directory counts. If no pool has them, remove everything."""
        origins = set(map(address_of, ahead(listing.counts, self.counts)))
        failure = None if listing.age_s >= LEASE_S else HixlError("the directory has just started")
        for address in sorted(self._others(listing), key=lambda each: each not in origins):
            if ahead(listing.counts, self.counts):
                try:
                    self._fetch_from(self._connect(address))
                except HixlError as error:
                    failure = error
        if not ahead(listing.counts, self.counts):
            return
        if self._tiers.num_entries:
            if failure is not None:
                raise failure
            _log.warning("hixl: the pool drops its values: it has missed removals that no pool has")
        with self._lock:
            self._tiers.store.begin_removal(everything := Removal(is_everything=True))
            self._removals.skip_to(listing.counts)
            self._unfinished.append(everything)

    def _fetch_from(self, peer: rpc.Connection) -> None:
        fetched = peer.call(messages.GetRemovals(self.counts), TIMEOUT_S)
        with self._lock:
            if new := self._removals.select_new(fetched):
                self._unfinished.append(self._begin(new))

    def _check_in(self) -> Listing:
        listing = self._directory.check_in(messages.CheckIn(self._address, self.counts))
        self.peers = self._others(listing)
        return listing

    def _others(self, listing: Listing) -> list[str]:
        return [address for address in listing.addresses if address != self._address]


def _sleep_until(moment_s: float) -> None:
    time.sleep(min(max(0, moment_s - lease_clock_s()), LEASE_S) + _CLOCK_MARGIN_S)
