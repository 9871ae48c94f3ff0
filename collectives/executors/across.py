"""Rounds between servers, over ZeroMQ.

Each rank serves its outgoing data from one ROUTER socket, and *receivers* dial it, with a DEALER
for each peer they need. So a rank reads from exactly the peer it is waiting for, and a peer that
runs ahead is held back by its own queue. The DEALER's routing id is a token of the job's secret:
nothing is ever sent to anyone else. A round puts at most one message on each link.
"""

import select
import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import zmq
import zmq.backend

from collectives.executors.elements import Elements, RunRounds
from collectives.group import Group
from collectives.plans.model import Move, Place, Ranks, Round, Space
from hixl._native import NAP_S, Kernel, copy
from hixl.addresses import Address
from hixl.network import (
    NEVER_RECONNECT_MS,
    Network,
    Socket,
    keep_freed_messages,
    let_messages_leave,
)
from hixl.units import KiB, MiB
from hixl.wire import Protocol

MAX_FRAME_BYTES = 16 * MiB
_MAX_QUEUED_MESSAGES = 4  # on each side of a link
_SHARE_FROM_BYTES = 16 * KiB

# pyzmq starts a socket's timeout anew at every signal, so a longer one may never end.
_BLOCK_MS = 1

_STAMP_BYTES = 8
_MORE = int(zmq.SNDMORE)
_send = zmq.backend.Socket.send  # past a wrapper that costs as much as the call

T = TypeVar("T")


class Header(NamedTuple):
    """Leads each message, with the time of sending behind it. A frame for each move follows."""

    digest: int


_PROTOCOL = Protocol(Header)


@lru_cache(1024)
def _header(digest: int) -> bytes:
    return _PROTOCOL.encode(Header(digest))


_Span = tuple[int, slice]  # a space, and bytes in it


class _Window(NamedTuple):
    """One rank's part of one window of a round."""

    outgoing: list[_Span]
    sends: list[tuple[int, list[int]]]  # a peer, and which of those it gets
    senders: list[int]
    steps: list[tuple[_Span, Kernel | None, Ranks, _Span]]  # target, kernel, sources, own source


class AcrossServers:
    def __init__(self, group: Group, network: Network) -> None:
        self._group, self._network = group, network
        self._journal, self._tally = group.journal, group.steps.tally
        self._now_ns = group.journal.now_ns
        keep_freed_messages()
        self._outlet = network.socket(
            zmq.ROUTER,
            max_frame_bytes=1024,
            router_mandatory=1,
            sndhwm=_MAX_QUEUED_MESSAGES,
            rcvhwm=1,
            sndtimeo=_BLOCK_MS,
        )
        try:
            self.address = network.listen(self._outlet)
        except BaseException:
            self._outlet.close()
            raise
        self.peers: Sequence[Address] = ()  # every rank's address, once all have one
        self._inlets: dict[int, Socket] = {}
        self._routes: dict[int, bytes] = {}

    def compile(self, each: Round, elements: Elements, window: int) -> RunRounds:
        me = self._group.rank
        moves = [move for move in each.moves if me in move.sources or me in move.targets]
        # Most calls have one window, which is then cut only once.
        return partial(self._run, lru_cache(1)(partial(self._cut, moves, elements, window)))

    def swap(self, outgoing: Iterable[tuple[int, Any]], senders: Sequence[int]) -> dict[int, Any]:
        """A round that no plan describes, once all ranks have agreed to it: one frame a link."""
        self._dial_all(senders)
        for peer, frame in outgoing:
            self._send(peer, b"", [frame])
        let_messages_leave()
        return {peer: self._receive(peer)[0] for peer in senders}

    def close(self, linger_s: float) -> None:
        for inlet in self._inlets.values():
            inlet.close()
        self._outlet.close(int(linger_s * 1000))

    def _cut(
        self, moves: list[Move], elements: Elements, window: int, start: int, stop: int
    ) -> _Window:
        def span(place: Place, length: int) -> _Span:
            itemsize, at = elements.itemsize_at(place), elements.byte_offset(place, window)
            at += 0 if place.space is Space.SCRATCH else start * itemsize
            return place.space, slice(at, at + (min(length, stop) - start) * itemsize)

        me, steps = self._group.rank, []
        outgoing: list[_Span] = []
        sends: dict[int, list[int]] = {}
        senders: set[int] = set()
        for sources, source, targets, target, length, stage in moves:
            if 0 < start >= length:
                continue  # finished; but the opening's empty moves must be made
            own = span(source, length)
            if me in sources and targets != (me,):
                for peer in targets:
                    sends.setdefault(peer, []).append(len(outgoing))
                outgoing.append(own)
            if me in targets:
                senders.update(sources)
                kernel = None if stage is None else elements.kernels[stage]
                steps.append((span(target, length), kernel, sources, own))
        # Each rank begins with its right-hand neighbour, so that they do not all pick the same.
        peers = sorted(sends.keys() - {me}, key=lambda peer: (peer - me) % self._group.size)
        by_peer = [(peer, sends[peer]) for peer in peers]
        return _Window(outgoing, by_peer, list(senders - {me}), steps)

    def _run(
        self,
        cut: Callable[[int, int], _Window],
        digest: int,
        start: int,
        stop: int,
        scratch: memoryview,
        input: memoryview,
        output: memoryview,
    ) -> bool:
        outgoing, sends, senders, steps = cut(start, stop)
        buffers, header = (input, output, scratch), _header(digest)
        self._dial_all(senders)
        parts: list[Any] = [buffers[space][part] for space, part in outgoing]
        if len(sends) > len(parts) and len(parts[0]) >= _SHARE_FROM_BYTES:
            parts = [zmq.Frame(part, copy=True) for part in parts]  # one copy for all peers
        for peer, indices in sends:
            self._send(peer, header, [parts[index] for index in indices])
        if sends:
            let_messages_leave()

        messages, agreed = {}, True
        for peer in senders:
            frames = messages[peer] = self._receive(peer)
            agreed &= frames.pop() == header
        if not agreed:
            return False

        me = self._group.rank
        for (space, part), kernel, sources, (own_space, own_part) in steps:
            operands = [
                buffers[own_space][own_part] if r == me else messages[r].pop() for r in sources
            ]
            if kernel is None:
                copy(buffers[space][part], operands[0])
            else:
                kernel(buffers[space][part], operands, self._group.size)
        return True

    def _token(self, sender: int, receiver: int) -> bytes:
        return self._network.token("collective", self._group.id, sender, receiver)

    def _dial_all(self, senders: Sequence[int]) -> None:
        """Before sending, since a peer's send waits for my call as mine does for its."""
        for peer in senders:
            if peer not in self._inlets:
                self._dial(peer)

    def _dial(self, peer: int) -> None:
        inlet = self._inlets[peer] = self._network.socket(
            zmq.DEALER,
            MAX_FRAME_BYTES,
            routing_id=self._token(peer, self._group.rank),
            probe_router=1,  # an empty message, which wakes a sender that is waiting for us
            rcvhwm=_MAX_QUEUED_MESSAGES,
            rcvtimeo=_BLOCK_MS,
            reconnect_ivl=NEVER_RECONNECT_MS,
        )
        self._network.dial(inlet, self.peers[peer])

    def _send(self, peer: int, header: bytes, frames: list[Any]) -> None:
        """The frames are copied, so the caller may overwrite them at once."""
        if peer not in self._routes:
            self._routes[peer] = self._token(self._group.rank, peer)
        # Only this first frame can find the peer absent or its queue full.
        self._patiently(peer, _send, self._outlet, self._routes[peer], _MORE)
        _send(self._outlet, header + self._now_ns().to_bytes(_STAMP_BYTES), _MORE)
        for frame in frames[:-1]:
            _send(self._outlet, frame, _MORE)
        _send(self._outlet, frames[-1])

    def _receive(self, peer: int) -> list[Any]:
        """The frames of the peer's next message, last first."""
        inlet, asked_ns = self._inlets[peer], self._now_ns()
        header = self._patiently(peer, zmq.Socket.recv, inlet)
        frames: list[Any] = [header[:-_STAMP_BYTES], frame := inlet.recv(0, False)]
        while frame.more:
            frames.append(frame := inlet.recv(0, False))
        nbytes = sum(map(len, frames))
        if self._journal.drill is not None:
            self._group.pause(peer, self._journal.step_delay_s(peer, nbytes))
        sent_ns, now_ns = int.from_bytes(header[-_STAMP_BYTES:]), self._now_ns()
        transit_ns = max(0, now_ns - max(asked_ns, sent_ns))
        self._tally.add(peer, max(0, now_ns - asked_ns) * 1e-9, transit_ns * 1e-9, nbytes)
        return frames[::-1]

    def _patiently(self, peer: int, attempt: Callable[..., T], link: Socket, *arguments: Any) -> T:
        since = checked = time.monotonic()
        while True:
            try:
                return attempt(link, *arguments)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                    raise
            news = select.poll()  # Python's own wait keeps its deadline through signals
            news.register(link.fileno(), select.POLLIN)
            news.poll(NAP_S * 1000)
            link.get(zmq.EVENTS)  # takes the news in
            if (now := time.monotonic()) >= checked + NAP_S:
                self._group.check(peer, (checked := now) - since)
