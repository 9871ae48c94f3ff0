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
from collections.abc import Iterable, Mapping
from pathlib import Path

from hixl.errors import HixlError, UsageError
from hixl.memory.protocol import is_same_user
from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import Process
from hixl.trace.ring import RingReader

_HAND_OVER_TIMEOUT_S = 10.0
_SETTLE_S = 0.3  # a failure reaches all ranks within this, and they then share one round of dumps

_log = logging.getLogger("hixl")


def hand_over(ring_fd: int, address: str) -> socket.socket | None:
    """Gives the line to the collector, or None if it is gone or out of reach."""
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        line.settimeout(_HAND_OVER_TIMEOUT_S)
        line.connect("\0" + address)
        if is_same_user(line):
            socket.send_fds(line, [b"!"], [ring_fd])
            line.setblocking(False)
            return line
    except OSError:
        pass
    line.close()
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
    def __init__(self, folder: str, period_s: float) -> None:
        """With no `folder`, it only holds the rings."""
        self.address = f"hixl-collector-{secrets.token_hex(12)}"
        self.lock = threading.Lock()  # others hold it while they read the `rings`
        self.rings: dict[RingReader, str] = {}  # with the names of their files
        self._folder = make_folder(folder) if folder else None
        self._period_s, self._due = period_s, time.monotonic() + period_s
        self._has_warned = False
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self.address)
        self._listener.listen(socket.SOMAXCONN)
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
            if (name := file_name(process)) not in self.rings.values():
                fate = fates.get(process.rank, "")
                self._save(Dump(process, taken_ns=time.time_ns(), fate=fate), name)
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
            line, _ = self._listener.accept()
        except OSError:  # out of descriptors: give up on newcomers, who dump for themselves
            self._selector.unregister(self._listener)
            return self._listener.close()
        if not is_same_user(line):
            return line.close()
        self._selector.register(line, selectors.EVENT_READ)
        return None

    def _hear(self, line: socket.socket, reader: RingReader | None) -> None:
        try:
            message, fds, _, _ = socket.recv_fds(line, 16, int(reader is None))
            if fds:
                self._selector.modify(line, selectors.EVENT_READ, self._hold(RingReader(fds[0])))
            elif message:
                self._due = min(self._due, time.monotonic() + _SETTLE_S)
        except (OSError, ValueError, HixlError):
            message = b""
        if not message:
            self._selector.unregister(line)
            line.close()
            # A rank's own ring waits for its fate. Its helpers' may be any number.
            if reader and ".pid" in self.rings[reader] and not reader.snapshot(1).groups:
                self._dump(reader, "exited")
                self._drop(reader)

    def _hold(self, reader: RingReader) -> RingReader:
        is_first = file_name(reader.process) not in self.rings.values()
        with self.lock:
            self.rings[reader] = file_name(reader.process, is_first)
        return reader

    def _drop(self, reader: RingReader) -> None:
        with self.lock:
            del self.rings[reader]
            reader.close()

    def _dump(self, reader: RingReader, fate: str = "") -> None:
        if self._folder is not None:
            dump = reader.snapshot()
            dump.fate = fate
            self._save(dump, self.rings[reader])

    def _save(self, dump: Dump, name: str) -> None:
        """A full disk must not end the job."""
        try:
            if self._folder is not None:
                dump.save(self._folder / name)
        except UsageError as error:
            if not self._has_warned:
                _log.warning("hixl: %s", error)
            self._has_warned = True
