"""The protocol between two ranks: pairing sends with receives, and moving their bytes.

Every send begins with an `Envelope`. A small one is *eager*: its bytes come along, paid for from
a credit that the receiver refunds as it takes them, so what waits unmatched is bounded. Any
other waits until a receive has matched it and asks for the bytes, a few MiB at a time.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from collectives.p2p.channels import Channels
from hixl._native import Entry, copy
from hixl.errors import AbortedError, HixlError, MismatchError
from hixl.units import KiB, MiB
from hixl.wire import Protocol, WireError

EAGER_BYTES = 16 * KiB
_CREDIT_BYTES = 2 * MiB
_ENVELOPE_COST = 128  # so that empty messages use up credit too
_IN_FLIGHT_BYTES = 4 * MiB

_K = TypeVar("_K")
_V = TypeVar("_V")


class Envelope(NamedTuple):
    id: int
    tag: int
    contents: str
    eager: bool
    sent_ns: int


class Pull(NamedTuple):
    id: int
    up_to: int


class Data(NamedTuple):
    id: int


class Refund(NamedTuple):
    nbytes: int


class Retract(NamedTuple):
    """From a sender that has given up."""

    id: int
    tag: int


class Refuse(NamedTuple):
    """From a receiver that has given up, or has found a `mismatch`."""

    id: int
    mismatch: str


_PROTOCOL = Protocol(Envelope, Pull, Data, Refund, Retract, Refuse)


@dataclass(eq=False, slots=True)
class Transfer:
    """One send or receive."""

    is_send: bool
    peer: int
    tag: int
    contents: str  # the count and the dtype, which both sides must agree on
    data: memoryview
    on_end: Callable[["Transfer", HixlError | None], None]
    entry: Entry
    posted_ns: int  # by the job's clock
    matched_ns: int  # when both sides had posted, once that is known
    id: int = -1
    moved: int = 0
    granted: int = 0
    frames: list[int] = field(default_factory=list)  # the numbers of those that carry its bytes
    last_progress: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        verb = "send to" if self.is_send else "recv from"
        return f"{verb} rank {self.peer} (tag {self.tag})"


class _Frame(NamedTuple):
    header: bytes
    payload: bytes | memoryview
    transfer: Transfer | None
    is_last: bool


class _ByTag(Generic[_K, _V]):
    """A queue for each tag."""

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[_K, _V]] = {}

    def __contains__(self, tag: int) -> bool:
        return tag in self._queues

    def add(self, tag: int, key: _K, value: _V) -> None:
        self._queues.setdefault(tag, OrderedDict())[key] = value

    def first(self, tag: int) -> tuple[_K, _V]:
        return next(iter(self._queues[tag].items()))

    def discard(self, tag: int, key: _K) -> None:
        if queue := self._queues.get(tag):
            queue.pop(key, None)
            if not queue:
                del self._queues[tag]


class Pair:
    """This rank's dealings with one peer. Not thread-safe.

    Tens of thousands of transfers may be given up at once, so no queue is searched for one.
    """

    def __init__(self, channels: Channels, rank: int, peer: int) -> None:
        self.frames_received = 0
        self._channels, self._rank, self._peer = channels, rank, peer
        self._ids, self._frame_numbers = itertools.count(), itertools.count()
        self._credit, self._owed = _CREDIT_BYTES, 0
        self.outbox: OrderedDict[int, _Frame] = OrderedDict()  # for which the channel had no room
        self._sending: dict[int, Transfer] = {}
        self._receiving: dict[int, Transfer] = {}
        self._unmatched_receives: _ByTag[Transfer, None] = _ByTag()
        self._unmatched_sends: _ByTag[int, tuple[Envelope, bytes]] = _ByTag()

    def send(self, transfer: Transfer) -> None:
        transfer.id, nbytes = next(self._ids), len(transfer.data)
        eager = nbytes <= EAGER_BYTES and nbytes + _ENVELOPE_COST <= self._credit
        envelope = Envelope(transfer.id, transfer.tag, transfer.contents, eager, transfer.posted_ns)
        if eager:
            self._credit -= nbytes + _ENVELOPE_COST
            self._put(envelope, transfer.data, transfer, is_last=True)
        else:
            self._sending[transfer.id] = transfer
            self._put(envelope)

    def receive(self, transfer: Transfer) -> None:
        self._unmatched_receives.add(transfer.tag, transfer, None)
        self._match(transfer.tag)

    def has_offered(self, tag: int) -> bool:
        return tag in self._unmatched_sends

    def cancel(self, transfer: Transfer) -> None:
        """Afterwards nothing reads or writes the transfer's memory."""
        if transfer.is_send:
            unsent = [self.outbox.pop(each) for each in transfer.frames if each in self.outbox]
            if self._sending.pop(transfer.id, None):
                self._put(Retract(transfer.id, transfer.tag))
            elif unsent:
                self._credit += len(transfer.data) + _ENVELOPE_COST
        elif self._receiving.pop(transfer.id, None):
            self._put(Refuse(transfer.id, ""))
        else:
            self._unmatched_receives.discard(transfer.tag, transfer)

    def flush(self) -> None:
        while self.outbox:
            number, (header, payload, transfer, is_last) = next(iter(self.outbox.items()))
            if not self._channels.put(self._peer, header, payload):
                return
            del self.outbox[number]
            if transfer is not None and is_last:
                self._sending.pop(transfer.id, None)
                transfer.on_end(transfer, None)

    def deliver(self, header: memoryview, payload: memoryview) -> None:
        self.frames_received += 1
        match message := _PROTOCOL.decode(header):
            case Envelope():
                self._unmatched_sends.add(message.tag, message.id, (message, bytes(payload)))
                self._match(message.tag)
            case Data() if transfer := self._receiving.get(message.id):
                if len(payload) > len(transfer.data) - transfer.moved:
                    raise self._misfit(transfer)
                copy(transfer.data[transfer.moved : transfer.moved + len(payload)], payload)
                transfer.moved += len(payload)
                if transfer.moved == len(transfer.data):
                    transfer.on_end(self._receiving.pop(message.id), None)
                elif transfer.granted - transfer.moved <= _IN_FLIGHT_BYTES // 2:
                    self._pull(transfer)
            case Pull() if transfer := self._sending.get(message.id):
                self._push(transfer, message.up_to)
            case Refund():
                self._credit += message.nbytes
            case Retract() if transfer := self._receiving.pop(message.id, None):
                transfer.on_end(transfer, self._given_up(transfer))
            case Retract():
                self._unmatched_sends.discard(message.tag, message.id)
            case Refuse() if transfer := self._sending.get(message.id):
                self.cancel(transfer)
                mismatch = MismatchError(message.mismatch) if message.mismatch else None
                transfer.on_end(transfer, mismatch or self._given_up(transfer))

    def _match(self, tag: int) -> None:
        """Sends and receives of one tag pair up in the order they were made."""
        while tag in self._unmatched_sends and tag in self._unmatched_receives:
            transfer, _ = self._unmatched_receives.first(tag)
            _, (envelope, payload) = self._unmatched_sends.first(tag)
            self._unmatched_receives.discard(tag, transfer)
            if envelope.contents != transfer.contents:
                mismatch = (
                    f"with tag {tag}, rank {self._peer} sends {envelope.contents} "
                    f"but rank {self._rank} expects {transfer.contents}"
                )
                if not envelope.eager:  # an eager sender has moved on, so its message must stay
                    self._unmatched_sends.discard(tag, envelope.id)
                    self._put(Refuse(envelope.id, mismatch))
                transfer.on_end(transfer, MismatchError(mismatch))
                continue
            self._unmatched_sends.discard(tag, envelope.id)
            transfer.id = envelope.id
            transfer.matched_ns = max(transfer.posted_ns, envelope.sent_ns)
            if envelope.eager:
                if len(payload) != len(transfer.data):
                    raise self._misfit(transfer)
                transfer.data[:] = payload
                self._refund(len(payload) + _ENVELOPE_COST)
                transfer.on_end(transfer, None)
            else:
                self._receiving[envelope.id] = transfer
                self._pull(transfer)

    def _pull(self, transfer: Transfer) -> None:
        transfer.last_progress = time.monotonic()
        if transfer.granted < max(1, len(transfer.data)):
            transfer.granted = transfer.moved + _IN_FLIGHT_BYTES
            self._put(Pull(transfer.id, transfer.granted))

    def _push(self, transfer: Transfer, up_to: int) -> None:
        transfer.last_progress = time.monotonic()
        nbytes, most = len(transfer.data), self._channels.max_payload_bytes(self._peer)
        # An empty message still takes one frame.
        for start in range(transfer.moved, min(up_to, max(1, nbytes)), most):
            stop = transfer.moved = min(start + most, up_to, nbytes)
            self._put(Data(transfer.id), transfer.data[start:stop], transfer, stop == nbytes)

    def _refund(self, nbytes: int) -> None:
        self._owed += nbytes
        if self._owed >= _CREDIT_BYTES // 8:
            owed, self._owed = self._owed, 0
            self._put(Refund(owed))

    def _misfit(self, transfer: Transfer) -> WireError:
        return WireError(f"{transfer} failed: the bytes that came are not {transfer.contents}")

    def _given_up(self, transfer: Transfer) -> AbortedError:
        return AbortedError(f"{transfer} failed: rank {self._peer} gave it up", [self._peer])

    def _put(
        self,
        message: Any,
        payload: bytes | memoryview = b"",
        transfer: Transfer | None = None,
        is_last: bool = False,
    ) -> None:
        number = next(self._frame_numbers)
        if transfer is not None:
            transfer.frames.append(number)
        self.outbox[number] = _Frame(_PROTOCOL.encode(message), payload, transfer, is_last)
        self.flush()
