"""Driving sends and receives to their end.

A blocking call makes its own progress, on the caller's thread. While anything non-blocking is
pending, a background thread does the same.
"""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from collectives.group import Group
from collectives.p2p.channels import Channels
from collectives.p2p.matching import Pair, Transfer
from hixl._native import NAP_S
from hixl.arrays import Array, bytes_of, dtype_name
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.trace.records import Status
from hixl.work import Work

MAX_PENDING = 65_536
_NOTICEABLE_NS = 50_000


class Request(NamedTuple):
    is_send: bool
    peer: int
    tag: int
    array: Array  # contiguous


class Messages(Work):
    """The handle of sends and receives. Each fails when it has made no progress for too long."""

    __slots__ = ("_transfers",)

    def __init__(self, transfers: list[Transfer]) -> None:
        super().__init__()
        self._transfers = transfers

    def hold_deadline(self) -> None:
        for transfer in self._transfers:
            transfer.last_progress = math.inf

    def restart_deadline(self) -> None:
        for transfer in self._transfers:
            transfer.last_progress = time.monotonic()

    def _conclude(self, result: Any, error: BaseException | None) -> None:
        self._transfers = []  # which hold the arrays
        super()._conclude(result, error)


class Messenger:
    def __init__(self, group: Group, channels: Channels) -> None:
        self._group, self._channels = group, channels
        self._journal = group.journal
        self._lock = threading.RLock()  # for its knowing its owner
        self._pairs = [Pair(channels, group.rank, peer) for peer in range(group.size)]
        self._pending: dict[Transfer, _Batch] = {}
        self._doomed: list[_Batch] = []
        self._next_review = 0.0
        self._closed = False
        # Ctrl-C can leak the lock of an Event, also of the one that starting a thread waits on.
        self._nudges: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._helper = threading.Thread(target=self._help, name="hixl-p2p", daemon=True)
        self._helper.start()
        channels.read_sockets(self._deliver_from_socket)
        # The peer that a collective waits for may itself be waiting for room in a ring.
        group.on_idle = self._empty_rings

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def is_mine(self) -> bool:
        """If so, a signal handler is asking, and the protocol may be in the middle of any step."""
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def run(self, requests: Sequence[Request], finish: Callable[[], Any]) -> Any:
        """`finish` is called when all requests have succeeded, and gives the result."""
        work = self._post(requests, finish, is_background=False)
        self._drive(work.done, eagerly=True)
        return work.wait()

    def start(self, requests: Sequence[Request], finish: Callable[[], Any]) -> Work:
        work = self._post(requests, finish, is_background=True)
        work._begin_wait = self._journal.recorder.begin_wait
        if self._pending and self._nudges.empty():
            self._nudges.put(True)
        return work

    def await_sender(self, tag: int) -> int:
        """A peer that has sent a message with this tag, which no receive has matched yet."""
        self._refuse_reentry()
        group, deadline = self._group, time.monotonic() + self._group.timeout_s
        peers = [peer for peer in range(group.size) if peer != group.rank]
        found: list[int] = []

        def is_settled() -> bool:
            found[:] = [peer for peer in range(group.size) if self._pairs[peer].has_offered(tag)]
            is_hopeless = group.failure or self._closed or all(map(self._has_said_all, peers))
            return bool(found or is_hopeless or time.monotonic() > deadline)

        self._drive(is_settled, eagerly=False)
        with self._lock:
            self._progress()
        if is_settled() and found:
            return found[0]
        group.raise_if_failed()
        doing = f"recv from any rank (tag {tag})"
        if time.monotonic() <= deadline:
            raise group.loss(doing, peers)
        raise WaitTimeoutError(f"{doing} timed out after {group.timeout_s:g} s", peers)

    def close(self) -> None:
        """Whatever is pending fails with the group's error, which must be set by now."""
        with self._lock:
            self._closed = True
            self._review()
        self._nudges.put(False)
        self._channels.ring()
        self._helper.join()

    def _post(
        self, requests: Sequence[Request], finish: Callable[[], Any], is_background: bool
    ) -> Work:
        self._group.raise_if_failed()  # in a forked child, the lock may be held for ever
        self._refuse_reentry()
        if self._journal.drill is not None:
            self._journal.drill.arrive(may_be_late=any(each.is_send for each in requests))
        batch = _Batch([self._begin(request, is_background) for request in requests], finish)
        with self._lock:
            if error := self._objection(batch):
                for transfer in batch.transfers:
                    self._journal.end(transfer.entry, error)
                raise error
            try:
                self._pending.update(dict.fromkeys(batch.transfers, batch))
                for transfer in batch.transfers:
                    pair = self._pairs[transfer.peer]
                    (pair.send if transfer.is_send else pair.receive)(transfer)
                self._fail_doomed_batches()
            except BaseException as error:
                self._abandon(error)
                raise
        return batch.work

    def _refuse_reentry(self) -> None:
        if self.is_mine():
            raise UsageError("a signal handler began a send or receive in the middle of a call")

    def _begin(self, request: Request, is_background: bool) -> Transfer:
        journal, (is_send, peer, tag, array) = self._journal, request
        contents = f"{array.size} x {dtype_name(array.dtype)}"
        data = bytes_of(journal.inspect(array, "send") if is_send else array)
        entry = journal.begin_message(is_send, peer, tag, len(data), is_background)
        now_ns = journal.now_ns()
        return Transfer(is_send, peer, tag, contents, data, self._end, entry, now_ns, now_ns)

    def _objection(self, batch: "_Batch") -> HixlError | None:
        if error := self._group.error():
            return error
        if len(self._pending) + len(batch.transfers) > MAX_PENDING:
            return UsageError(f"more than {MAX_PENDING} sends and receives would be pending")
        for transfer in batch.transfers:
            if transfer.is_send and self._group.departure(transfer.peer):
                return self._group.loss(str(transfer), [transfer.peer])
        return None

    def _empty_rings(self) -> None:
        if not self.is_mine():
            with self._lock:
                self._progress()

    def _help(self) -> None:
        while self._nudges.get():
            self._drive(lambda: not self._pending, eagerly=False)

    def _drive(self, done: Callable[[], bool], eagerly: bool) -> None:
        try:
            while not done():
                with self._lock:
                    if done():  # it is if the channels have been closed
                        return
                    wait = self._channels.listen_for_bell()  # first, so that nothing goes unheard
                    self._progress()
                    if not done() and time.monotonic() >= self._next_review:
                        self._review()
                if not done():
                    eagerly = wait(eagerly) and eagerly
        except BaseException as error:
            with self._lock:
                self._abandon(error)
            raise

    def _progress(self) -> None:
        if not self._closed:
            self._channels.read_rings(self._deliver)
            for pair in self._pairs:
                if pair.outbox:
                    pair.flush()
            self._fail_doomed_batches()

    def _deliver(self, peer: int, header: memoryview, payload: memoryview) -> None:
        self._pairs[peer].deliver(header, payload)

    def _deliver_from_socket(self, peer: int, header: memoryview, payload: memoryview) -> None:
        with self._lock:
            if self._closed:
                return
            try:
                self._deliver(peer, header, payload)
                self._fail_doomed_batches()
            except Exception as error:
                self._abandon(error)

    def _abandon(self, cause: BaseException) -> None:
        """An exception may have cut the protocol anywhere, so none of it can be trusted."""
        self._group.fail(cause)
        self._closed = True
        self._review()

    def _review(self) -> None:
        """Fail whatever can no longer succeed."""
        group, now = self._group, time.monotonic()
        gone = {peer for peer in range(group.size) if group.departure(peer)}
        if gone:
            self._progress()  # what they sent before they went still counts
        is_hopeless, stale = group.failure or group.session.severed, now - group.timeout_s
        for transfer in list(self._pending):
            transfer.entry.still_waiting(group.members[transfer.peer])
            is_in_doubt = is_hopeless or transfer.peer in gone or transfer.last_progress < stale
            if is_in_doubt and (error := self._verdict(transfer, transfer.peer in gone, now)):
                self._pairs[transfer.peer].cancel(transfer)
                self._end(transfer, error)
        self._fail_doomed_batches()
        self._next_review = time.monotonic() + NAP_S  # from its end: a long one leaves time to work

    def _verdict(self, transfer: Transfer, peer_is_gone: bool, now: float) -> HixlError | None:
        group, peer = self._group, transfer.peer
        if transfer not in self._pending:
            return None
        if error := group.error():
            return error
        if peer_is_gone and (transfer.is_send or self._has_said_all(peer)):
            return group.loss(str(transfer), [peer])
        if group.session.severed:
            return PeerLostError(f"{transfer} failed: lost the job's coordinator")
        if now - transfer.last_progress > group.timeout_s:
            message = f"{transfer} in group {group.name!r} timed out after {group.timeout_s:g} s"
            return WaitTimeoutError(message, [peer])
        return None

    def _has_said_all(self, peer: int) -> bool:
        """It has gone, and all that it had sent has come."""
        group = self._group
        sent = group.left[peer].frames_sent[group.rank] if peer in group.left else 0
        return bool(group.departure(peer)) and self._pairs[peer].frames_received >= sent

    def _end(self, transfer: Transfer, error: HixlError | None) -> None:
        if (batch := self._pending.pop(transfer, None)) is None:
            return
        batch.num_pending -= 1
        self._record(transfer, error)
        if error is not None and batch.error is None:
            batch.error = error
            self._doomed.append(batch)
        elif batch.num_pending == 0 and batch.error is None:
            batch.work._succeed(batch.finish())

    def _record(self, transfer: Transfer, error: HixlError | None) -> None:
        entry, is_timed = transfer.entry, error is None and not transfer.is_send
        if is_timed and self._journal.drill is not None:
            time.sleep(self._journal.delay_s(transfer.peer, entry.nbytes, is_first=True))
        entry.sequence, now_ns = transfer.id, self._journal.now_ns()
        if (waited_ns := now_ns - transfer.posted_ns) >= _NOTICEABLE_NS:
            transit_ns = max(0, now_ns - transfer.matched_ns) if is_timed else 0
            nbytes = entry.nbytes if is_timed else 0
            peer = self._group.members[transfer.peer]
            entry.add_wait(peer, waited_ns * 1e-9, transit_ns * 1e-9, nbytes)
        self._journal.end(entry, error)

    def _fail_doomed_batches(self) -> None:
        """A batch fails only once none of its transfers can touch the caller's memory."""
        while self._doomed:
            batch = self._doomed.pop()
            for transfer in batch.transfers:
                if self._pending.pop(transfer, None):
                    self._pairs[transfer.peer].cancel(transfer)
                    transfer.entry.end(Status.FAILED)
            assert batch.error is not None
            batch.work._fail(batch.error)


class _Batch:
    def __init__(self, transfers: list[Transfer], finish: Callable[[], Any]) -> None:
        self.transfers, self.finish = transfers, finish
        self.num_pending = len(transfers)
        self.error: HixlError | None = None
        self.work = Messages(transfers)
        if not transfers:
            self.work._succeed(finish())
