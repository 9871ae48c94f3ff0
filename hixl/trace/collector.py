"""Holding other processes' rings, so that their dumps are written whatever becomes of them.

A process connects, and sends its ring's descriptor. Anything it sends later asks for a dump.
"""

import logging
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hixl.errors import UsageError
from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import Process
from hixl.trace.ring import RingReader
from hixl.transport import unix

_HAND_OVER_TIMEOUT_S = 10.0
_SETTLE_S = 0.3  # a failure reaches all ranks within this, and they then share one round of dumps

_log = logging.getLogger("hixl")


def hand_over(ring_fd: int, address: str) -> socket.socket | None:
    """Gives the line to the collector, or None if it is gone or out of reach."""
    with suppress(OSError), ExitStack() as on_failure:
        line = on_failure.enter_context(unix.dial("\0" + address, _HAND_OVER_TIMEOUT_S))
        socket.send_fds(line, [b"!"], [ring_fd])
        line.setblocking(False)
        on_failure.pop_all()
        return line
    return None


def make_folder(folder: str | os.PathLike[str]) -> Path:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write dumps to {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write dumps to {folder}: Permission denied")
    return Path(folder).absolute()


class Collector:
    def __init__(self, folder: str, period_s: float, *, is_launchers: bool) -> None:
        """With no `folder`, it only holds the rings. A launcher's hears from all processes."""
        self._is_launchers, self._settle_s = is_launchers, _SETTLE_S
        self.address = f"hixl-collector-{secrets.token_hex(12)}"
        self.lock = threading.Lock()  # others hold it while they read the `rings`
        self.rings: dict[RingReader, bool] = {}  # with whether each is its rank's first
        self._ranks: set[int] = set()
        self._folder = make_folder(folder) if folder else None
        self._period_s, self._due = period_s, time.monotonic() + period_s
        self._has_warned = False
        self._listener = unix.listen("\0" + self.address)
        self._stop = os.eventfd(0)
        self._selector = selectors.PollSelector()
        for source in (self._listener, self._stop):
            self._selector.register(source, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="hixl-collector", daemon=True)
        self._thread.start()

    def close(self, fates: Mapping[int, str], expected: Iterable[Process] = ()) -> None:
        """Write the last dumps. A rank that never made a ring gets an empty one."""
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        os.close(self._stop)
        for process in expected:
            if self._folder is not None and process.rank not in self._ranks:
                empty = Dump(process, taken_ns=time.time_ns(), fate=fates.get(process.rank, ""))
                with self._only_warning():
                    empty.save(self._folder / file_name(process))
        for reader in list(self.rings):
            self._dump(reader, fates.get(reader.process.rank, ""))
            self._drop(reader)

    def _serve(self) -> None:
        while True:
            ready = self._selector.select(min(self._due - time.monotonic(), 3600))
            if [key.fileobj for key, _ in ready] == [self._stop]:  # all that was sent is in
                return
            for key, _ in ready:
                if key.fileobj is self._listener:
                    self._admit()
                elif isinstance(key.fileobj, socket.socket):
                    self._hear(key.fileobj, key.data)
            if time.monotonic() >= self._due:
                for reader in self.rings:
                    self._dump(reader)
                self._due = time.monotonic() + self._period_s

    def _admit(self) -> None:
        try:
            if line := unix.accept(self._listener):
                self._selector.register(line, selectors.EVENT_READ)
        except OSError:  # out of descriptors: give up on newcomers, who dump for themselves
            self._selector.unregister(self._listener)
            self._listener.close()

    def _hear(self, line: socket.socket, reader: RingReader | None) -> None:
        message = b""
        with self._only_warning():
            message, fds = unix.receive(line, 16, int(reader is None))
            if message and reader is None:
                if not fds:
                    raise UsageError("a trace is lost, since there are too many open files")
                self._selector.modify(line, selectors.EVENT_READ, self._hold(RingReader(fds[0])))
            elif message and (due := time.monotonic() + self._settle_s) < self._due:
                self._due, self._settle_s = due, 2 * self._settle_s  # a program may fail on purpose
        if not message:
            self._selector.unregister(line)
            line.close()
            if reader and not self.rings[reader]:  # a rank may have any number of helpers
                self._dump(reader, "exited")
                self._drop(reader)

    def _hold(self, reader: RingReader) -> RingReader:
        with self.lock:
            self.rings[reader] = reader.process.rank not in self._ranks
        self._ranks.add(reader.process.rank)
        return reader

    def _drop(self, reader: RingReader) -> None:
        with self.lock:
            del self.rings[reader]
            reader.close()

    def _dump(self, reader: RingReader, fate: str = "") -> None:
        if self._folder is not None:
            with self._only_warning():
                dump = reader.snapshot()
                dump.fate = fate
                is_rank = self.rings[reader] if self._is_launchers else bool(dump.groups)
                dump.save(self._folder / file_name(dump.process, is_rank))

    @contextmanager
    def _only_warning(self) -> Iterator[None]:
        """Neither a full disk nor one bad ring must end the job, or cost the other dumps."""
        try:
            yield
        except ConnectionError:
            pass
        except Exception as error:
            if not self._has_warned:
                _log.warning("hixl: %s", error)
            self._has_warned = True
