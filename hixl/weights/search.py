"""Waits for a version that is newer than a known one, on this host or at a publisher elsewhere."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from hixl.base.clock import running_s, sleep
from hixl.errors import StaleHandleError, WaitTimeoutError
from hixl.weights import holders
from hixl.weights.held import Hold, Options
from hixl.weights.link import link_to
from hixl.weights.listing import published
from hixl.weights.manifest import Manifest
from hixl.weights.memory import Copy, Draft
from hixl.weights.messages import EndPull, GetLatest
from hixl.weights.pull import UNAVAILABLE

_log = logging.getLogger("hixl")

_POLL_S = 0.02
_RETRY_S = 0.1  # after another host has failed
_LOG_AFTER_S = 3.0
_MIN_REMOTE_TIMEOUT_S = 1.0  # for another host's replies, even if the caller's time is up
_MAX_STAMP = 2**63


class Known(NamedTuple):
    """The version that a reader has."""

    manifest: Manifest
    needed: Collection[range]  # a lazy reader will need the same chunks of the next version


def find(options: Options, known: Known | None, timeout_s: float) -> Hold:
    search, since, has_logged = _Search(options, known), running_s(), False
    while True:
        began, least_pause_s = time.thread_time(), _POLL_S
        try:
            if hold := search.attempt(max(since + timeout_s - running_s(), _MIN_REMOTE_TIMEOUT_S)):
                return hold
        except UNAVAILABLE as error:
            search.obstacle, least_pause_s = str(error), _RETRY_S
        waited_s, name = running_s() - since, options.name
        if waited_s >= timeout_s:
            what = f"newer version of the weights {name!r}" if known else f"weights {name!r}"
            raise WaitTimeoutError(f"no {what} within {timeout_s:g} s: {search.explain()}")
        if waited_s > _LOG_AFTER_S and not (known or has_logged):
            _log.warning("hixl: waiting for the weights %r: %s", name, search.explain())
            has_logged = True
        # A search takes longer on a host with many sockets. Use about 1% of a core.
        pause_s = 0 if options.source else min(100 * (time.thread_time() - began), 1.0)
        sleep(min(max(pause_s, least_pause_s), timeout_s - waited_s))


class _Search:
    def __init__(self, options: Options, known: Known | None) -> None:
        self._options, self._known, self._name = options, known, options.name
        self._known_stamp = known.manifest.stamp if known else 0
        self._link = link_to(options.name, options.source) if options.source else None
        self.obstacle = ""  # why the latest attempt failed, unless there just was no version

    def attempt(self, timeout_s: float) -> Hold | None:
        self.obstacle = ""
        if self._link is None:
            try:
                fd = holders.obtain(self._name, range(self._known_stamp + 1, _MAX_STAMP))
            except TimeoutError:
                self.obstacle = "the processes that hold the newest version do not reply"
                return None
            return None if fd is None else self._hold(Copy(fd), timeout_s)
        try:
            heading = self._link.call(GetLatest(self._name, self._known_stamp), timeout_s)
        except StaleHandleError as error:
            raise StaleHandleError(f"{self._link.source} {error}") from None
        if not heading:
            self.obstacle = f"{self._link.source} has published nothing newer"
            return None
        manifest = Manifest.from_heading(heading)
        hold = self._copy_here(manifest, heading, timeout_s)
        if hold and (hold.needed or not self._options.is_lazy):
            self._link.publisher().notify(EndPull(manifest.stamp))
        return hold

    def explain(self) -> str:
        if self.obstacle:
            return self.obstacle
        if holders.key_of(self._name) in holders.keys_with_publisher():
            return "their publisher is running, but has published nothing new"
        others = sorted({listing.name for listing in published()} - {self._name})
        hint = f", which has {others}" if others else ""
        return f"they have no publisher on this host{hint}"

    def _copy_here(self, manifest: Manifest, heading: bytes, timeout_s: float) -> Hold | None:
        """One process of the host creates its copy of a version, and the others share it."""
        stamp, fd = manifest.stamp, None
        with ExitStack() as stack:
            # Claim first, so that no process finishes its copy between the search and ours.
            if claim := holders.claim(self._name, f"pulling-{stamp}"):
                stack.callback(claim.close)
            with suppress(TimeoutError):
                fd = holders.obtain(self._name, range(stamp, stamp + 1))
            if fd is not None:
                return self._hold(Copy(fd), timeout_s)
            if claim is None:
                self.obstacle = "another process of this host is still pulling them"
                return None
            return self._hold(Draft(heading, manifest.num_chunks, range(0)).share(), timeout_s)

    def _hold(self, copy: Copy, timeout_s: float) -> Hold:
        hold, known = Hold(copy, self._options), self._known
        if not self._options.is_lazy:
            hold.fetch_all(timeout_s)  # first, since readers without a source may not pull
        hold.offer()
        if self._options.is_lazy and known and known.manifest.layout == copy.manifest.layout:
            hold.fetch(known.needed, timeout_s)  # now, while the known version is a base
        return hold
