"""The messages between a job's coordinator and its ranks and launchers.

A *party* is a rank, numbered as in the world, or a launcher, with a negative number. A *gather*
gives every member's value to all members. It ends when each has sent its value or has been lost.
"""

from typing import NamedTuple

from hixl import rpc
from hixl.base.codec import Codec

# To the coordinator.


class Join(rpc.Request[None]):
    party: int
    attempt: int  # how often the job has been restarted
    local_ranks: tuple[int, ...]  # of a launcher


class Gathered(rpc.Message, tag=True):
    serial: int  # unique in the job
    parties: tuple[int, ...]  # the members that are not lost
    values: tuple[bytes, ...]


class Missing(rpc.Message, tag=True):
    parties: tuple[int, ...]  # the members that the gather was still waiting for


class Gather(rpc.Request[Gathered | Missing]):
    key: str
    members: tuple[int, ...]
    value: bytes


class Withdraw(rpc.Message):
    """Leave a gather. The `Gather` gets the reply `Missing`, unless `Gathered` was already sent."""

    key: str


class Forward(rpc.Message):
    """Send a notice to other parties, who receive it as `Forwarded`."""

    parties: tuple[int, ...]
    notice: bytes


class FailureCauses(rpc.Message):
    """The sender has seen other ranks fail. If it fails now, they are the cause."""

    blamed: tuple[int, ...]


class Leave(rpc.Request[None]):
    exception: str  # the class name of the exception that is ending the process, if any


class Pause(rpc.Request[None]):
    """A launcher is about to stop for Ctrl-Z, or has continued. The others get `Paused`."""

    is_paused: bool


class GetTime(rpc.Request[int]):
    """The reply is the coordinator's Unix time in nanoseconds."""


# From the coordinator.


class Forwarded(rpc.Message):
    sender: int
    notice: bytes


class Lost(rpc.Message):
    party: int
    reason: str  # completes the sentence "rank 3 ..."
    is_secondary: bool  # it failed because another rank had


class Paused(rpc.Message):
    is_paused: bool  # whether another launcher is stopped, so that this one must stop its ranks


class Exited(rpc.Message):
    """A rank's launcher sends this, and the coordinator passes it to all launchers in one order."""

    attempt: int
    rank: int
    status: int
    reason: str
    last_output: str
    is_secondary: bool


# Notices, which the members of a group send each other with `Forward`.


class Failed(NamedTuple):
    group: int
    kind: str  # the error's class name
    message: str
    ranks: tuple[int, ...]


class Left(NamedTuple):
    group: int
    steps_done: int
    messages_sent: tuple[int, ...]  # point to point, by peer


class Probe(NamedTuple):
    """Asks for the receiver's `Position`."""

    group: int


class Position(NamedTuple):
    group: int
    steps_begun: int
    steps_done: int
    operation: str


NOTICES = Codec(Failed, Left, Probe, Position)
