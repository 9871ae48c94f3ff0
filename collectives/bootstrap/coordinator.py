"""The coordinator: one thread in a job that holds its meetings and reports its losses."""

import itertools
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import zmq

from collectives.bootstrap.messages import (
    CONTROL,
    MAX_MESSAGE_BYTES,
    Absent,
    Bye,
    Clock,
    Exited,
    Hello,
    InUseError,
    Lost,
    Meet,
    Met,
    Refused,
    Tell,
    Told,
    Victim,
    Welcome,
    Withdraw,
)
from hixl.base.codec import DecodeError
from hixl.base.settings import Settings
from hixl.errors import UsageError
from hixl.transport.addresses import Address
from hixl.transport.network import Network, next_event

LOST_WITH_LAUNCHER_STATUS = 1


@dataclass
class _Meeting:
    members: tuple[int, ...]
    values: dict[int, bytes] = field(default_factory=dict)
    withdrawn: set[int] = field(default_factory=set)


class Coordinator:
    def __init__(self, address: Address, settings: Settings) -> None:
        """Listen at `address`; with port 0, at a free port."""
        self._network = Network(address, settings)
        self._socket = self._network.socket(
            zmq.ROUTER, MAX_MESSAGE_BYTES, sndhwm=0, **self._network.heartbeats()
        )
        try:
            self.address = self._network.listen(self._socket, address)
        except zmq.ZMQError as error:
            self._socket.close()
            self._network.close()
            kind = InUseError if error.errno == zmq.EADDRINUSE else UsageError
            raise kind(f"cannot listen at {address}: {os.strerror(error.errno or 0)}") from None
        self._events = self._socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)

        self._routes: dict[int, bytes] = {}  # by party
        self._parties: dict[bytes, int] = {}  # by route
        self._by_descriptor: dict[int, bytes] = {}
        self._closed_descriptors: set[int] = set()
        self._hung_up: list[bytes] = []  # routes whose last words may be unread
        self._hosted: dict[int, tuple[int, ...]] = {}
        self._serials = itertools.count(1)
        self._attempt = 0
        self._meetings: dict[str, _Meeting] = {}
        self._lost: dict[int, Lost] = {}
        self._victims: dict[int, tuple[int, ...]] = {}  # and whom each blames
        self._crashed: set[int] = set()
        self._exited: set[int] = set()

        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._serve, name="hixl-coordinator", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        self._socket.disable_monitor()
        self._events.close(linger=0)
        self._socket.close(linger=1000)
        self._network.close()
        os.close(self._stop)

    def all_have_left(self) -> bool:
        """Whether all who have joined have gone."""
        return all(party in self._lost for party in list(self._routes))

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._events, self._stop):
            poller.register(source, zmq.POLLIN)
        while self._stop not in (ready := dict(poller.poll())):
            frames = self._socket.recv_multipart(copy=False) if self._socket in ready else []
            # Between reading a message and handling it: its descriptor may be a reused one.
            while self._events.poll(0):
                self._note(*next_event(self._events))
            if len(frames) == 2:
                with suppress(DecodeError):
                    self._dispatch(frames[0].bytes, frames[1])
            while self._hung_up and not self._socket.poll(0):  # last words come first
                self._hang_up(self._hung_up.pop(0))

    def _note(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._closed_descriptors.discard(descriptor)
        else:
            self._closed_descriptors.add(descriptor)
            self._hung_up.append(self._by_descriptor.pop(descriptor, b""))

    def _watch(self, route: bytes, descriptor: int) -> None:
        """A greeting may be read after its connection's end, or even its descriptor's reuse."""
        if descriptor in self._closed_descriptors:
            self._hung_up.append(route)
        else:
            self._hung_up.append(self._by_descriptor.get(descriptor, b""))
            self._by_descriptor[descriptor] = route

    def _dispatch(self, route: bytes, frame: zmq.Frame) -> None:
        if route in self._parties:
            self._handle(self._parties[route], CONTROL.decode(frame.buffer))
        elif len(frame) < 1 << 16 and isinstance(hello := CONTROL.decode(frame.buffer), Hello):
            if refusal := self._objection(hello):
                self._socket.send_multipart([route, CONTROL.encode(refusal)])
                return
            self._routes[hello.party], self._parties[route] = route, hello.party
            self._watch(route, int(frame.get(zmq.SRCFD)))
            self._hosted[hello.party] = hello.hosted
            for message in (Welcome(), *self._lost.values()):
                self._send([hello.party], message)

    def _objection(self, hello: Hello) -> Refused | None:
        if not self._network.verifies(hello.token, "control"):
            return Refused("its secret is not this job's")
        if hello.party >= 0 and not self._is_current(hello.attempt):
            return Refused("the job has been restarted since this rank began")
        if hello.party in self._routes or hello.party in self._lost:
            who = f"rank {hello.party}" if hello.party >= 0 else "that server's launcher"
            return Refused(f"{who} has already joined this job", is_taken=True)
        return None

    def _is_current(self, attempt: int) -> bool:
        """The first word of a new attempt clears away the ranks of the last."""
        if attempt > self._attempt:
            self._attempt = attempt
            for rank in [party for party in self._routes if party >= 0]:
                del self._parties[self._routes.pop(rank)]
            for state in (self._meetings, self._victims, self._crashed, self._exited):
                state.clear()
            self._lost = {party: lost for party, lost in self._lost.items() if party < 0}
            for launcher in list(self._lost):
                self._report_ranks_of(launcher)
        return attempt == self._attempt

    def _handle(self, party: int, message: Any) -> None:
        match message:
            case Meet(key, members, value):
                self._meetings.setdefault(key, _Meeting(members)).values[party] = value
                self._conclude(key)
            case Withdraw(key) if key in self._meetings:
                self._withdraw(party, key)
            case Tell(parties, notice):
                self._send(parties, Told(party, notice))
            case Victim(blamed):
                self._victims[party] = blamed
                for other in blamed:  # one whose own culprits live on has recovered since
                    if not self._lost.keys() & self._victims.get(other, ()):
                        self._victims.pop(other, None)
            case Exited() if message.rank >= 0 and self._is_current(message.attempt):
                self._report(message)
            case Clock(asked_ns):
                self._send([party], Clock(asked_ns, time.time_ns()))
            case Bye(exception):
                self._send([party], message)
                if exception:
                    self._crashed.add(party)
                self._lose(party, f"raised {exception}" if exception else "exited")

    def _hang_up(self, route: bytes) -> None:
        if (party := self._parties.get(route)) is None:
            return
        if party not in self._lost:
            self._lose(party, "died or lost its connection")
        self._report_ranks_of(party)

    def _report_ranks_of(self, launcher: int) -> None:
        for rank in self._hosted[launcher]:
            how = "was lost with its server's launcher"
            self._report(Exited(self._attempt, rank, LOST_WITH_LAUNCHER_STATUS, how, "", False))

    def _report(self, ended: Exited) -> None:
        if ended.rank not in self._exited:
            self._exited.add(ended.rank)
            if ended.is_secondary and ended.rank in self._crashed:
                how = f"{self._lost[ended.rank].how}, and then did not exit"
                ended = ended._replace(status=1, how=how, is_secondary=False)
            is_secondary = ended.is_secondary or ended.rank in self._victims
            self._send(
                [p for p in self._routes if p < 0], ended._replace(is_secondary=is_secondary)
            )
            if ended.rank not in self._crashed:
                self._lose(ended.rank, ended.how)

    def _lose(self, party: int, how: str) -> None:
        """A later call can improve on `how`: the launcher knows more than a closed socket says."""
        self._lost[party] = Lost(party, how, party in self._victims)
        self._send(self._routes, self._lost[party])
        for key in list(self._meetings):
            self._conclude(key)

    def _awaited(self, meeting: _Meeting) -> tuple[int, ...]:
        return tuple(p for p in meeting.members if p not in meeting.values and p not in self._lost)

    def _withdraw(self, party: int, key: str) -> None:
        meeting = self._meetings[key]
        if meeting.values.pop(party, None) is not None:
            meeting.withdrawn.add(party)
            awaited = self._awaited(meeting)
            never_came = tuple(p for p in awaited if p not in meeting.withdrawn)
            self._send([party], Absent(key, never_came or tuple(set(awaited) - {party})))
        if not meeting.values:
            del self._meetings[key]

    def _conclude(self, key: str) -> None:
        if not self._awaited(self._meetings[key]):
            values = self._meetings.pop(key).values
            present = tuple(sorted(values.keys() - self._lost.keys()))
            met = Met(key, next(self._serials), present, tuple(values[p] for p in present))
            self._send(present, met)

    def _send(self, parties: Iterable[int], message: Any) -> None:
        data = CONTROL.encode(message)
        for party in parties:
            if party in self._routes and party not in self._lost:
                self._socket.send_multipart([self._routes[party], data])
