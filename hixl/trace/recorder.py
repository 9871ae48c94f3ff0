"""This process's trace ring: creating it, adding names to it, and sending it to a collector."""

import atexit
import gc
import itertools
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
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
from hixl.trace.cgroups import limiting_cpu_stat
from hixl.trace.collector import Collector, RequestDump, send_ring
from hixl.trace.records import Frame, Group, Kind, Process, Raised, Status
from hixl.trace.stacks import stack_of

MAX_NAME_LENGTH = 500
MAX_NAMES = 16_384
_MAX_EXCEPTIONS = 16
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
        self._exceptions: set[tuple[int, str]] = set()
        self._sampler: _native.Sampler | None = None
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
            if number < MAX_NAMES and self.note(ring.Name(number, _short(text))):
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
        if (number := next(self._group_numbers)) == 0 and self.ring.is_on:
            self._start_sampler()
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

    def sample_now(self) -> None:
        """Record the main thread's stack, so that a failure has a call site."""
        if self._sampler is not None:
            self._sampler.sample_now()

    def note_exception(self) -> None:
        """Record the exception that is being handled, or that is ending the process."""
        error = sys.exception() or getattr(sys, "last_value", None)
        if not isinstance(error, Exception) or len(self._exceptions) >= _MAX_EXCEPTIONS:
            return
        text = _short("".join(traceback.format_exception_only(error)).strip())
        if (id(error), text) not in self._exceptions:
            self._exceptions.add((id(error), text))
            stack = (
                Frame(_short(name), _short(file), line) for name, file, line in stack_of(error)
            )
            self.note(Raised(text, time.time_ns(), tuple(stack)))

    def set_clock_offset(self, offset_ns: int) -> None:
        self.ring.clock_offset_ns = self._head["clock_offset_ns"] = offset_ns

    def ask_for_dump(self) -> None:
        if self._collector is not None:
            self._collector.notify(RequestDump())

    def _start_sampler(self) -> None:
        samples, frames, symbols = (
            self._memory[name][0].view(np.uint8) for name in ("samples", "frames", "symbols")
        )
        with suppress(OSError):  # no more threads are allowed
            counts = self._head["counts"][0, 2:]
            self._sampler = _native.Sampler.start(
                self.ring, counts, samples, frames, symbols, limiting_cpu_stat()
            )
            gc.callbacks.append(self._sampler.on_collection)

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


def _short(text: str) -> str:
    """Cut the text, and replace the characters that UTF-8 cannot encode."""
    return text[:MAX_NAME_LENGTH].encode(errors="replace").decode()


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
        command=_short(os.path.basename(next(iter(sys.argv), ""))),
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
