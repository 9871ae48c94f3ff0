"""Waits for a version that is newer than a known one, on this host or at a publisher elsewhere."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from hixl.base.clock import running_s, sleep
from hixl.errors import HixlError, StaleHandleError, WaitTimeoutError
from hixl.weights import holders
from hixl.weights.held import Hold, Options
from hixl.weights.link import link_to
from hixl.weights.listing import published
from hixl.weights.manifest import Manifest
from hixl.weights.memory import Copy, Draft, Drafts
from hixl.weights.messages import EndPull, GetLatest, InUse, WaitForNewer
from hixl.weights.pull import UNAVAILABLE

_log = logging.getLogger("hixl")

_POLL_S = 0.02
_RETRY_S = 0.1  # after another host has failed
_PUBLISHER_WAIT_S = 1.0  # the publisher ends this wait early when it has a new version
_CLAIM_ATTEMPTS = 50
_LOG_AFTER_S = 3.0
_MIN_REMOTE_TIMEOUT_S = 1.0  # for another host's replies, even if the caller's time is up
_MAX_STAMP = 2**63


class Known(NamedTuple):
    """The version that a reader has."""

    manifest: Manifest
    needed: Collection[range]  # a lazy reader will need the same chunks of the next version


def find(
    options: Options, known: Known | None, timeout_s: float, version: int | None = None
) -> Hold:
    """Wait for a version that is newer than `known`, or for the one with the number `version`."""
    search, since, has_logged = _Search(options, known, version), running_s(), False
    while True:
        began, least_pause_s = time.thread_time(), _POLL_S
        try:
            if hold := search.attempt(max(since + timeout_s - running_s(), _MIN_REMOTE_TIMEOUT_S)):
                return hold
        except _ReplacedError as error:
            raise StaleHandleError(str(error)) from None
        except UNAVAILABLE as error:
            search.obstacle, least_pause_s = str(error), _RETRY_S
        waited_s, name = running_s() - since, options.name
        if waited_s >= timeout_s:
            what = "newer version of the " if known else ""
            what = what if version is None else f"version {version} of the "
            raise WaitTimeoutError(
                f"no {what}weights {name!r} within {timeout_s:g} s: {search.explain()}"
            )
        if waited_s > _LOG_AFTER_S and not (known or has_logged) and version is None:
            _log.warning("hixl: waiting for the weights %r: %s", name, search.explain())
            has_logged = True
        # A search takes longer on a host with many sockets. Use about 1% of a core.
        pause_s = 0 if options.source else min(100 * (time.thread_time() - began), 1.0)
        if not search.wait_for_publisher(min(_PUBLISHER_WAIT_S, timeout_s - waited_s)):
            sleep(min(max(pause_s, least_pause_s), timeout_s - waited_s))


class _ReplacedError(Exception):
    """The wanted version will never come, so the search ends."""


class _Search:
    def __init__(self, options: Options, known: Known | None, version: int | None) -> None:
        self._options, self._known, self._version = options, known, version
        self._name, self._link = options.name, link_to(options.name, options.source)
        self._in_use = InUse(*known.manifest[1:3]) if known else InUse(0, 0)
        self._seen_stamp: int | None = None  # set if the latest attempt has just found nothing new
        self.obstacle = ""  # why the latest attempt failed, unless there just was no version

    def attempt(self, timeout_s: float) -> Hold | None:
        self.obstacle, self._seen_stamp = "", None
        if self._options.source:
            return self._ask_source(timeout_s)
        if (newest := self._obtain(range(self._in_use.stamp + 1, _MAX_STAMP))) is None:
            self._seen_stamp = self._in_use.stamp
            return None
        if self._version in (None, newest.manifest.version):
            return self._hold(newest, timeout_s)
        return self._hold_older(newest.manifest, timeout_s)

    def wait_for_publisher(self, timeout_s: float) -> bool:
        """Wait until the next attempt may succeed. Returns False if no publisher can tell that."""
        if self._seen_stamp is None:
            return False
        try:
            self._link.call(WaitForNewer(self._seen_stamp), timeout_s)
        except HixlError as error:
            return isinstance(error, WaitTimeoutError)
        return True

    def explain(self) -> str:
        if self.obstacle:
            return self.obstacle
        if holders.key_of(self._name) in holders.keys_with_publisher():
            return "their publisher is running, but has published nothing new"
        others = sorted({listing.name for listing in published()} - {self._name})
        hint = f", which has {others}" if others else ""
        return f"they have no publisher on this host{hint}"

    def _obtain(self, stamps: range) -> Copy | None:
        try:
            fd = holders.obtain(self._name, stamps)
        except TimeoutError:
            raise WaitTimeoutError("the processes that hold the version do not reply") from None
        return None if fd is None else Copy(fd)

    def _ask_source(self, timeout_s: float) -> Hold | None:
        try:
            heading = self._link.call(GetLatest(self._name, self._in_use, self._version), timeout_s)
        except StaleHandleError as error:
            raise StaleHandleError(f"{self._link.source} {error}") from None
        if not heading:
            self.obstacle = f"{self._link.source} has published nothing newer"
            self._seen_stamp = self._in_use.stamp
            return None
        manifest = Manifest.from_heading(heading)
        if self._version not in (None, manifest.version):
            self._link.publisher().notify(EndPull(manifest.stamp))
            return self._hold_older(manifest, timeout_s)
        with ExitStack() as while_pulling:
            copy = _host_copy(manifest, heading, self._options.drafts or Drafts(), while_pulling)
            hold = self._hold(copy, timeout_s)
        if hold.needed or not self._options.is_lazy:
            self._link.publisher().notify(EndPull(manifest.stamp))
        return hold

    def _hold_older(self, latest: Manifest, timeout_s: float) -> Hold | None:
        """The latest version is not the wanted one, which may be on this host or still to come."""
        assert self._version is not None
        self.obstacle = f"the latest version is {latest.version}"
        if latest.version < self._version:
            self._seen_stamp = latest.stamp
            return None
        stamp = latest.stamp
        while copy := self._obtain(range(stamp)):
            if copy.manifest.version == self._version:
                return self._hold(copy, timeout_s)
            stamp = copy.manifest.stamp
        what = f"version {self._version} of the weights {self._name!r}"
        raise _ReplacedError(f"{what} is no longer available: {self.obstacle}")

    def _hold(self, copy: Copy, timeout_s: float) -> Hold:
        hold, known = Hold(copy, self._options), self._known
        if not self._options.is_lazy:
            hold.fetch_all(timeout_s)  # first, since readers without a source may not pull
        hold.offer()
        if self._options.is_lazy and known and known.manifest.layout == copy.manifest.layout:
            hold.fetch(known.needed, timeout_s)  # now, while the known version is a base
        return hold


def _host_copy(
    manifest: Manifest, heading: bytes, drafts: Drafts, while_pulling: ExitStack
) -> Copy:
    """One process of the host creates its copy of a version, and all that want it fill it."""
    name, stamp, role = manifest.name, manifest.stamp, f"pulling-{manifest.stamp}"
    # Taken even if another process makes the copy, or each process could keep a spare.
    spare, claim = drafts.take_spare(heading, manifest.num_chunks), None
    with suppress(TimeoutError):  # a process that has the copy is stalled, so make another
        for _ in range(_CLAIM_ATTEMPTS):
            # Claim first, so that no process finishes its copy between the search and ours.
            if claim := holders.claim(name, role):
                while_pulling.callback(claim.close)
            fd = holders.obtain(name, range(stamp, stamp + 1))
            if fd is None and claim is None:
                fd = holders.ask_at(holders.address_of(name, role))
            if fd is not None:
                return Copy(fd)
            if claim:
                break
            sleep(_POLL_S)  # the process with the claim does not listen yet, or has just finished
    draft = spare or Draft(heading, manifest.num_chunks, range(0))
    copy = draft.share()
    drafts.add(draft)
    if claim:
        while_pulling.callback(holders.Offer(copy, claim).close)
    return copy
