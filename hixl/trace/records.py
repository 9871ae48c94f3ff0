"""The records of a trace. Dump files store these values and layouts, so never change one."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from hixl.errors import MismatchError, PeerLostError, WaitTimeoutError

MAX_RANKS = 1 << 20


class Kind(IntEnum):
    COLLECTIVE = 0  # or a phase of MoE
    SEND = 1
    RECV = 2
    READ = 3
    WRITE = 4
    WAIT = 5  # the program waits for a `Work`
    HANDOVER = 6
    STEP = 7
    SPAN = 8


PATHS = ("", "shm", "zmq", "shm+zmq", "mapped", "process_vm")


class Status(IntEnum):
    OPEN = 0
    SUCCEEDED = 1
    FAILED = 2
    MISMATCH = 3
    TIMED_OUT = 4
    PEER_LOST = 5

    @classmethod
    def after(cls, error: BaseException | None) -> "Status":
        match error:
            case None:
                return cls.SUCCEEDED
            case MismatchError():
                return cls.MISMATCH
            case WaitTimeoutError():
                return cls.TIMED_OUT
            case PeerLostError():
                return cls.PEER_LOST
        return cls.FAILED


class State(IntEnum):
    """What a thread was doing when it was sampled."""

    RUNNING = 0  # or ready to run
    WAITING = 1
    IN_IO = 2
    COLLECTING = 3  # the garbage collector was running


# These mirror the structures in `native/trace`, and docs/traces.md explains each field.
OPERATION = np.dtype(
    [
        *((name, "<i8") for name in ("arrival", "end", "sequence", "nbytes", "amount")),
        *((name, "<i4") for name in ("step", "group", "peer")),
        *((name, "<u2") for name in ("name", "detail")),
        *((name, "u1") for name in ("kind", "path", "status", "queued", "is_background")),
        ("unused", "V3"),
    ]
)
WAIT = np.dtype(
    [
        ("operation", "<i8"),
        ("peer", "<i4"),
        *((name, "<f4") for name in ("waited_s", "transit_s", "nbytes")),
    ]
)
SAMPLE = np.dtype(
    [
        ("time", "<i8"),
        ("thread", "<i4"),
        *((name, "<f4") for name in ("seconds", "cpu_s", "queued_s", "throttled_s", "gc_s")),
        *((name, "<u4") for name in ("minor_faults", "major_faults")),
        *((name, "u1") for name in ("state", "is_main")),
        ("stack", "<u2", 43),
    ]
)
FRAME = np.dtype([(name, "<i4") for name in ("function", "file", "line")])


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Process(NamedTuple):
    rank: int = -1  # -1 outside a job
    world_size: int = 0
    job: str = ""
    attempt: int = 0
    server_id: str = ""
    device_id: int = 0
    host: str = ""
    pid: int = 0
    command: str = ""
    started_ns: int = 0


class Group(NamedTuple):
    """A communicator, in world ranks. The first three fields are equal on all its members."""

    name: str
    members: tuple[int, ...]
    serial: int = 0  # unique in the job, once it has formed
    neighbours: tuple[int, ...] = ()  # the local peers, with which this rank should share memory
    sharers: tuple[int, ...] = ()  # the ranks with which it actually shares memory
    is_crowded: bool = False  # its ranks on this host outnumber their cores


class ExpertLoad(NamedTuple):
    group: int
    experts: tuple[int, ...]  # the experts on this rank
    rows: tuple[int, ...]  # the total number of rows that each has received


class NonFinite(NamedTuple):
    """The first input of a process that held NaN or infinity."""

    operation: str
    group: int
    sequence: int
    step: int
    time_ns: int
    count: int  # type: ignore[assignment]
    size: int


class Raised(NamedTuple):
    """The exception with which a process left a group."""

    text: str
    time_ns: int
    stack: tuple[Frame, ...]  # the innermost frame first
