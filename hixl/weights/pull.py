"""Fetches the chunks that this host lacks, from the publisher or from other readers."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np

from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.units import format_bytes
from hixl.base.work import Work
from hixl.errors import HixlError, PeerLostError, StaleHandleError, UsageError, WaitTimeoutError
from hixl.weights import chunks, holders
from hixl.weights.chunks import ChecksumError, Encoded
from hixl.weights.link import Link
from hixl.weights.manifest import CHUNK_BYTES
from hixl.weights.memory import Copy, check_room
from hixl.weights.messages import MAX_CHUNKS, MAX_LOCATED_CHUNKS, EndPull, GetChunks, Locate
from hixl.weights.server import Served
from hixl.weights.slices import consecutive

OnProgress: TypeAlias = Callable[[int, int], object]  # gets the bytes done and the total bytes

UNAVAILABLE = PeerLostError, StaleHandleError, WaitTimeoutError
_REPLY_S = 5.0  # the timeout for another reader, and the shortest for the publisher
_CLAIM_S = 2.0  # how long another process of this host may make no progress with its chunks
_MAX_IN_FLIGHT = 4


class _Request(NamedTuple):
    chunks: range
    owner: str  # the address of the publisher's host that has the chunks
    relay: str  # the address of the reader that was asked instead, or ""
    reply: Work


def pull(
    link: Link,
    served: Served,
    wanted: Iterable[range],
    on_progress: OnProgress | None,
    timeout_s: float,
) -> None:
    """Return when this host has the `wanted` chunks."""
    if missing := consecutive(np.unique(np.concatenate([served.copy.missing(x) for x in wanted]))):
        check_room(sum(map(len, missing)))
        report = on_progress or partial(_show_progress, link.name)
        _Pull(link, served, max(timeout_s, _REPLY_S)).run(missing, report)


class _Pull:
    def __init__(self, link: Link, served: Served, timeout_s: float) -> None:
        self._link, self._served, self._copy = link, served, served.copy
        self._stamp, self._timeout_s = served.copy.manifest.stamp, timeout_s
        self._base: Copy | None = None
        with suppress(TimeoutError):
            if (fd := holders.obtain(link.name, range(1, self._stamp))) is not None:
                self._base = Copy(fd)
        self._in_flight: deque[_Request] = deque()
        self._failed_relays: set[str] = set()
        self._connections: set[rpc.Connection] = set()

    def run(self, missing: Sequence[range], report: OnProgress) -> None:
        batches = list(self._batches(missing))
        done, total = 0, CHUNK_BYTES * sum(map(len, missing))
        reported = 0
        try:
            report(0, total)
            for owner, batch in batches:
                for run in consecutive(self._copy.claim(batch)):
                    self._fetch(owner, run)
                done += CHUNK_BYTES * len(batch)
                if done < total and done - reported >= CHUNK_BYTES * MAX_LOCATED_CHUNKS:
                    report(reported := done, total)
            self._receive(0)
            for owner, batch in batches:
                for run in self._wait_for_others(batch):
                    self._fetch(owner, run)
            self._receive(0)
            report(total, total)
        finally:
            for request in self._in_flight:
                request.reply.cancel()
            for connection in self._connections:
                connection.notify(EndPull(self._stamp))

    def _batches(self, missing: Sequence[range]) -> Iterator[tuple[str, range]]:
        """Take the publisher's hosts in turn, since each drops a version that is long unread."""
        manifest, by_host = self._copy.manifest, []
        for number, host in enumerate(manifest.hosts):
            own, owner = manifest.chunks_of(number), host.address if number else self._link.source
            runs = (range(max(x.start, own.start), min(x.stop, own.stop)) for x in missing)
            by_host.append([(owner, x) for run in runs for x in _cut(run, MAX_LOCATED_CHUNKS)])
        return (batch for each in zip_longest(*by_host) for batch in each if batch)

    def _wait_for_others(self, batch: range) -> list[range]:
        """Wait while other processes fetch their claims. Returns the chunks that they did not."""
        missing, deadline = self._copy.missing(batch), running_s() + _CLAIM_S
        while missing.size and running_s() < deadline:
            time.sleep(0.002)
            before, missing = missing, self._copy.missing(batch)
            if missing.size < before.size:
                deadline = running_s() + _CLAIM_S
        return consecutive(missing)

    def _fetch(self, owner: str, run: range) -> None:
        locate = Locate(self._stamp, self._base_of(run), run.start, run.stop, self._link.listen())
        relays = self._link.call(locate, self._timeout_s)
        self._connections.add(self._link.publisher())
        start = run.start
        for relay, same in groupby(relays):
            stop = start + len(list(same))
            for part in _cut(range(start, stop), MAX_CHUNKS):
                self._receive(_MAX_IN_FLIGHT - 1)
                usable = "" if relay in self._failed_relays else relay
                self._in_flight.append(self._ask(part, owner, usable))
                self._copy.reserve(part, run)  # which is slow, so the chunks travel meanwhile
            start = stop

    def _base_of(self, run: range) -> int:
        return self._base.manifest.stamp if self._base and self._base.has(run) else 0

    def _ask(self, run: range, owner: str, relay: str) -> _Request:
        self._connections.add(host := self._link.host(relay or owner))
        request = GetChunks(self._stamp, self._base_of(run), run.start, run.stop)
        reply = host.request(request, _REPLY_S if relay else self._timeout_s)
        return _Request(run, owner, relay, reply)

    def _receive(self, max_in_flight: int) -> None:
        while len(self._in_flight) > max_in_flight:
            run, owner, relay, reply = self._in_flight.popleft()
            base_stamp = self._base_of(run)
            try:
                self._store(run, reply.wait())
                continue
            except ChecksumError:
                base_stamp = 0
            except HixlError as error:
                if not relay and not isinstance(error, UsageError):  # see `Link.call`
                    raise
                self._failed_relays.add(relay)
            self._connections.add(self._link.host(owner))
            request = GetChunks(self._stamp, base_stamp, run.start, run.stop)
            self._store(run, self._link.call(request, self._timeout_s, owner))

    def _store(self, run: range, reply: list[Encoded]) -> None:
        if len(reply) != len(run):
            raise ChecksumError(f"{len(reply)} chunks of the weights arrived, not {len(run)}")
        base = self._base if (base_stamp := self._base_of(run)) else None
        for index, encoded in zip(run, reply, strict=True):
            self._copy.write(index, chunks.decode(encoded, base.chunk(index) if base else None))
            if not encoded.is_whole:  # copied, since a view would keep the whole reply
                kept = encoded._replace(data=np.array(encoded.data).data)
                self._served.changes[base_stamp, index] = kept
        self._copy.mark_present(run)


def _cut(run: range, length: int) -> list[range]:
    return [run[start : start + length] for start in range(0, len(run), length)]


def _show_progress(name: str, done: int, total: int) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        line = f"hixl: pulling {name!r}: {done / total:4.0%} of {format_bytes(total)}"
        print(f"\r{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
