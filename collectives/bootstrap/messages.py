"""Control messages. All pass through the job's coordinator.

A *party* is a rank, by its number in the world, or a launcher, by a negative number. A *meeting*
gathers one value from each of its members, and ends when each has either come or been lost.
"""

from typing import NamedTuple

from hixl.base.codec import Codec
from hixl.base.units import MiB
from hixl.errors import UsageError

MAX_MESSAGE_BYTES = 32 * MiB


class InUseError(UsageError):
    """Another process has this address or this party's place. It may be about to end."""


# To the coordinator.


class Hello(NamedTuple):
    token: bytes
    party: int
    attempt: int
    hosted: tuple[int, ...]  # a launcher's ranks


class Meet(NamedTuple):
    key: str
    members: tuple[int, ...]
    value: bytes


class Withdraw(NamedTuple):
    """Leave a meeting. It is answered with `Absent`, unless `Met` is already on its way."""

    key: str


class Tell(NamedTuple):
    """Pass on a notice."""

    parties: tuple[int, ...]
    notice: bytes


class Victim(NamedTuple):
    """Another rank's failure has reached me: if I fail now, I am not the cause."""

    blamed: tuple[int, ...]


class Bye(NamedTuple):
    """Answered with itself, once everything sent before it has been handled."""

    exception: str  # the name of the one that is ending the process, if any


class Clock(NamedTuple):
    """Answered with itself, and the coordinator's Unix time."""

    asked_ns: int
    answered_ns: int


# From the coordinator.


class Welcome(NamedTuple):
    pass


class Refused(NamedTuple):
    reason: str
    is_taken: bool = False


class Met(NamedTuple):
    key: str
    serial: int  # unique in the job
    parties: tuple[int, ...]
    values: tuple[bytes, ...]


class Absent(NamedTuple):
    key: str
    parties: tuple[int, ...]


class Told(NamedTuple):
    sender: int
    notice: bytes


class Lost(NamedTuple):
    party: int
    how: str  # completes "rank 3 ..."
    is_secondary: bool


class Exited(NamedTuple):
    """From a rank's launcher, and on to every launcher in one order."""

    attempt: int
    rank: int
    status: int
    how: str
    last_output: str
    is_secondary: bool  # its failure followed from another's


CONTROL = Codec(
    *(Hello, Meet, Withdraw, Tell, Victim, Bye),
    *(Welcome, Refused, Met, Absent, Told, Lost, Exited, Clock),
)

# Notices, between the members of a group.


class Failed(NamedTuple):
    group: int
    kind: str
    message: str
    ranks: tuple[int, ...]


class Left(NamedTuple):
    group: int
    steps_done: int
    messages_sent: tuple[int, ...]  # point to point, by peer


class Probe(NamedTuple):
    group: int


class Position(NamedTuple):
    """The answer to a probe."""

    group: int
    steps_begun: int
    steps_done: int
    operation: str


NOTICES = Codec(Failed, Left, Probe, Position)
