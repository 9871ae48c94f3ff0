"""This process's trace ring: creating it, adding names to it, and sending it to a collector."""

import atexit
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hixl import _native, rpc
from hixl.base.arrays import Array
from hixl.base.fork import after_fork
from hixl.base.segment import Segment
from hixl.base.settings import Settings
from hixl.base.work import Work, peek_error, when_done
from hixl.trace import ring
from hixl.trace.collector import Collector, RequestDump, send_ring
from hixl.trace.records import Group, Kind, Process, Status

MAX_NAME_LENGTH = 500
MAX_NAMES = 16_384
_TOO_MANY = "(too many names)"


class Recorder:
    """Thread-safe. When the ring's space for notes is full, new names and groups are left out."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        capacity = 1 << (max(settings.trace_records, 64) - 1).bit_length()
        layout = ring.layout(capacity)
        self._segment = Segment.create(layout.itemsize, ring.LABEL)
        self._memory = memory = self._segment.view(layout.itemsize).view(layout)
        self._head = head = memory["head"]
        self.ring = _native.Ring.over(
            *(head[name][0] for name in ("counts", "totals")),
            *(memory[name][0].view(np.uint8) for name in ("operations", "waits", "waited_s")),
        )
        self.ring.is_on = settings.trace_records > 0
        self.device_bytes: Array = head["device_bytes"][0]

        self._lock = threading.RLock()
        self._names: dict[str, int] = {}
        self._name_numbers, self._group_numbers = itertools.count(), itertools.count()
        self._is_noting = False
        self._expert_rows: dict[tuple[int, tuple[int, ...]], Array] = {}
        self._num_expert_rows = 0
        self.process = _describe(settings)
        self.note(self.process)
        self.note(ring.Folder(os.fsencode(settings.trace and os.path.abspath(settings.trace))))
        for name in ("", _TOO_MANY):
            self.name(name)
        head["pid"], head["capacity"] = os.getpid(), capacity
        head["version"] = ring.LAYOUT_VERSION  # last: readers wait for it
        self._collector = self._find_collector()

    def reader(self) -> ring.RingReader:
        return ring.RingReader(os.dup(self._segment.fd))

    def name(self, text: str) -> int:
        if (known := self._names.get(text)) is not None:
            return known
        text = text[:MAX_NAME_LENGTH]
        with self._lock:
            number = MAX_NAMES if text in self._names else next(self._name_numbers)
            printable = text.encode(errors="replace").decode()
            if number < MAX_NAMES and self.note(ring.Name(number, printable)):
                self._names[text] = number
            return self._names.get(text, 1)

    def begin(self, kind: Kind, name: str) -> _native.Entry:
        entry = self.ring.entry(kind, self.name(name))
        entry.begin()
        return entry

    def trace_wait(self) -> Callable[[], None]:
        """Record that the program waits for a `Work`, until the returned function is called."""
        return partial(self.begin(Kind.WAIT, "wait").end, Status.SUCCEEDED)

    def add_group(self, group: Group) -> int:
        number = next(self._group_numbers)
        return number if self.note(ring.About(number, *group)) else -1

    def revise_group(self, number: int, group: Group) -> None:
        if number >= 0:
            self.note(ring.About(number, *group))
        self.ring.watch_run_queue(group.is_crowded)

    def expert_rows(self, group: int, experts: tuple[int, ...]) -> Array:
        """Return the experts' row counters. Layers with the same local experts share them."""
        with self._lock:
            if (group, experts) not in self._expert_rows:
                start = self._num_expert_rows
                rows = self._memory["expert_rows"][0, start : start + len(experts)]
                if len(rows) < len(experts) or not self.note(ring.Experts(group, experts, start)):
                    return np.zeros(len(experts), np.int64)
                self._expert_rows[group, experts] = rows
                self._num_expert_rows += len(experts)
            return self._expert_rows[group, experts]

    def note(self, note: Any) -> bool:
        """Append a note to the ring. Returns False if there is no space for it."""
        body = ring.NOTES.encode(note)
        data = np.frombuffer(len(body).to_bytes(4) + body, np.uint8)
        with self._lock:
            if self._is_noting:  # this is a signal handler
                return False
            try:
                self._is_noting = True
                start = int(self._head["notes_bytes"][0])
                if len(room := self._memory["notes"][0, start : start + len(data)]) < len(data):
                    return False
                room[:] = data
                _native.fence()
                self._head["notes_bytes"] = start + len(data)
                return True
            finally:
                self._is_noting = False

    def set_clock_offset(self, offset_ns: int) -> None:
        self.ring.clock_offset_ns = self._head["clock_offset_ns"] = offset_ns

    def ask_for_dump(self) -> None:
        if self._collector is not None:
            self._collector.notify(RequestDump())

    def _find_collector(self) -> rpc.BlockingConnection | None:
        """Connect to the launcher's collector. Without one, start one here if dumps are wanted."""
        settings, pid = self.settings, os.getpid()
        if settings.collector and (connection := send_ring(self._segment.fd, settings.collector)):
            return connection
        if not settings.trace:
            return None
        collector = Collector(settings.trace, settings.trace_period_s, for_launcher=False)

        @atexit.register
        def dump_at_exit() -> None:
            if os.getpid() == pid:
                collector.close({self.process.rank: "exited"})

        return send_ring(self._segment.fd, collector.address)


def end_with(entry: _native.Entry, work: Work) -> None:
    if work.done():
        entry.end(Status.after(peek_error(work)))
    else:
        when_done(work, lambda: entry.end(Status.after(peek_error(work))))


def _describe(settings: Settings) -> Process:
    is_rank = bool(settings.job) or settings.world_size > 1
    return Process(
        rank=settings.rank if is_rank else -1,
        world_size=settings.world_size if is_rank else 0,
        job=settings.job,
        attempt=settings.attempt,
        server_id=settings.server_id,
        device_id=settings.device_id,
        host=socket.gethostname(),
        pid=os.getpid(),
        command=os.path.basename(next(iter(sys.argv), "")).encode(errors="replace").decode(),
        started_ns=time.time_ns(),
    )


_recorder: Recorder | None = None
_lock = threading.RLock()


def current_recorder(settings: Settings | None = None) -> Recorder:
    """Return this process's recorder. The first call creates it, with `settings` if given."""
    global _recorder
    if _recorder is None:
        with _lock:
            _recorder = _recorder or Recorder(settings or Settings.from_environment())
    return _recorder


@after_fork
def _reset_after_fork() -> None:
    global _recorder, _lock
    if _recorder is not None:
        _recorder.ring.is_on = False
    _recorder, _lock = None, threading.RLock()
