"""The layout of a process's trace in shared memory, and a reader that works from any process.

The trace is one memfd. It holds a head of counters, totals by peer and by expert, an append-only
list of metadata (*notes*), the frames of sampled stacks, and three ring buffers. A page uses no
memory until it is written.
"""

import math
import os
import time
from typing import Any, NamedTuple

import numpy as np

from hixl import _native
from hixl.base.arrays import Array
from hixl.base.codec import Codec
from hixl.base.units import MiB
from hixl.trace.dumps import Dump
from hixl.trace.records import (
    FRAME,
    OPERATION,
    SAMPLE,
    WAIT,
    ExpertLoad,
    Group,
    Kind,
    NonFinite,
    Process,
    Raised,
)
from hixl.trace.stacks import without_own_frames

LABEL = "trace"
LAYOUT_VERSION = 3
MAX_TOTALLED_PEERS = 4096

HEAD = np.dtype(
    [
        *((name, "<i8") for name in ("version", "pid", "capacity", "notes_bytes")),
        ("counts", "<i8", 5),  # of all operations, waits, samples, frames and symbols' characters
        ("device_bytes", "<i8", 2),  # in use, and the capacity
        ("totals", "<i8", (len(Kind), 3)),  # operations that have ended, their bytes, their ticks
        ("clock_offset_ns", "<i8"),
    ]
)


class Folder(NamedTuple):
    """The second note, after the `Process`: where its dumps go."""

    path: bytes


class Name(NamedTuple):
    number: int
    text: str


class About(NamedTuple):
    """What is known so far about a `Group`. A later note with the same number replaces it."""

    number: int
    name: str
    members: tuple[int, ...]
    serial: int
    neighbours: tuple[int, ...]
    sharers: tuple[int, ...]
    is_crowded: bool


class Experts(NamedTuple):
    group: int
    experts: tuple[int, ...]
    start: int  # the index of their totals in `expert_rows`


NOTES = Codec(Process, Folder, Name, About, Experts, NonFinite, Raised)


def layout(capacity: int) -> np.dtype[Any]:
    return np.dtype(
        [
            ("head", HEAD),
            ("padding", "u1", -HEAD.itemsize % 64),
            ("waited_s", "<f8", MAX_TOTALLED_PEERS),
            ("expert_rows", "<i8", 1 << 17),
            ("notes", "u1", 16 * MiB),  # each note follows its 4-byte length
            ("operations", OPERATION, capacity),
            ("waits", WAIT, 4 * capacity),
            ("samples", SAMPLE, capacity // 4),
            ("symbols", "<u4", MiB),  # in UTF-32, each followed by a zero
            ("frames", FRAME, (1 << 16) - 1),
        ]
    )


class RingReader:
    """Reads a trace without help from its writer, which may be running, stopped or dead."""

    def __init__(self, fd: int) -> None:
        """Takes ownership of `fd`."""
        self._file = open(fd, "rb", buffering=0)  # noqa: SIM115
        try:
            if (head := self.head())["version"] != LAYOUT_VERSION:
                raise ValueError("the ring has another layout version, or is still being created")
            self._layout = layout(int(head["capacity"]))
            process, folder = self._notes(2)
            self.process: Process = process
            self.folder = os.fsdecode(folder.path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def head(self) -> Any:
        return np.frombuffer(self._pread(HEAD.itemsize, 0), HEAD)[0]

    def waited_s(self) -> Array:
        return self._read("waited_s", 0, min(self.process.world_size, MAX_TOTALLED_PEERS))

    def snapshot(self, most: int | None = None) -> Dump:
        """Copy the latest `most` operations, or by default all that the ring holds."""
        # Read waits, then operations, then notes, so that every reference can be resolved.
        waits, _ = self._latest("waits", 1, most)
        operations, first = self._latest("operations", 0, most)
        waits = waits[waits["operation"] >= first]
        waits["operation"] -= first
        samples, _ = self._latest("samples", 2, most)

        tick_ns = _native.seconds_per_tick() * 1e9
        now, now_ns = _now()
        for times in (operations["arrival"], operations["end"], samples["time"]):
            times[:] = np.where(times == 0, 0, now_ns - ((now - times) * tick_ns).astype(np.int64))

        dump = Dump(self.process, operations, waits, taken_ns=now_ns, num_dropped=first)
        dump.clock_offset_ns = int(self.head()["clock_offset_ns"])
        frames = self._read("frames", 0, int(self.head()["counts"][3]))
        text = self._read("symbols", 0, int(self.head()["counts"][4])).tobytes()
        symbols = text.decode("utf-32-le", "replace").split("\0")[:-1]
        dump.samples, dump.frames, dump.symbols = without_own_frames(samples, frames, symbols)
        self._add_notes(dump)
        return dump

    def _add_notes(self, dump: Dump) -> None:
        names, groups, loads = {}, {}, []
        for note in self._notes():
            match note:
                case Name(number, text):
                    names[number] = text
                case About(number):
                    groups[number] = Group._make(note[1:])
                case Experts(group, experts, start):
                    rows = self._read("expert_rows", start, len(experts))
                    loads.append(ExpertLoad(group, experts, tuple(rows.tolist())))
                case NonFinite():
                    dump.non_finite = note
                case Raised():
                    dump.exception = note
        # A number can lack its note, if a signal handler interrupted the writer.
        dump.names = tuple(names.get(n, "") for n in range(max(names) + 1))
        dump.groups = tuple(
            groups.get(n, Group("", ())) for n in range(max(groups, default=-1) + 1)
        )
        dump.expert_loads = tuple(loads)

    def _notes(self, most: float = math.inf) -> list[Any]:
        data, at = self._read("notes", 0, int(self.head()["notes_bytes"])).data, 0
        notes: list[Any] = []
        while at < len(data) and len(notes) < most:
            start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4])
            notes.append(NOTES.decode(data[start:at]))
        return notes

    def _latest(self, ring: str, counter: int, most: int | None) -> tuple[Array, int]:
        """Returns the records, oldest first, and the number of earlier records."""
        (capacity,), stop = self._layout[ring].shape, int(self.head()["counts"][counter])
        start = max(0, stop - min(capacity, most or capacity))
        before_wrap = min(stop - start, capacity - start % capacity)
        parts = (start % capacity, before_wrap), (0, stop - start - before_wrap)

        def read() -> Array:
            return np.concatenate([self._read(ring, *part) for part in parts])

        # An operation's status is stored last, so it must be read first.
        statuses = read()["status"] if ring == "operations" else None
        records = read()
        if statuses is not None:
            records["status"] = statuses
        # Meanwhile the writer may have overwritten the oldest records, and may be writing one more.
        first = min(stop, max(start, int(self.head()["counts"][counter]) + 1 - capacity))
        return records[first - start :], first

    def _read(self, name: str, start: int, count: int) -> Array:
        assert self._layout.fields is not None
        dtype, offset = self._layout[name].base, self._layout.fields[name][1]
        data = self._pread(count * dtype.itemsize, offset + start * dtype.itemsize)
        return np.frombuffer(data, dtype)

    def _pread(self, nbytes: int, offset: int) -> bytes:
        data = os.pread(self._file.fileno(), nbytes, offset)
        _native.fence()  # a system call is not a memory fence
        return data


def _now() -> tuple[int, int]:
    """The time in ticks and in Unix ns. Takes the fastest of a few tries, as any may be delayed."""
    tries = [(_native.ticks(), time.time_ns(), _native.ticks()) for _ in range(4)]
    before, now_ns, after = min(tries, key=lambda each: each[2] - each[0])
    return (before + after) // 2, now_ns
