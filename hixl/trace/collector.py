"""The collector: it keeps processes' trace rings, so that dumps are written even after a crash."""

import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from hixl import rpc
from hixl.base.work import Promise, join
from hixl.errors import HixlError, UsageError
from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import Process
from hixl.trace.ring import RingReader
from hixl.transport import unix

_CONNECT_TIMEOUT_S = 10.0
_DUMP_DELAY_S = 0.3  # a failure reaches all ranks within this, so they share one round of dumps
_OWN_DUMP_DELAY_S = 0.02  # without a launcher, which would keep the ring of a killed process

_log = logging.getLogger("hixl")


class AddRing(rpc.WithFds, rpc.Request[None]):
    """Carries the descriptor of the sender's ring."""


class RequestDump(rpc.Message):
    """Asks for a dump of all rings soon, because the sender has met a failure."""


def send_ring(ring_fd: int, address: str) -> rpc.BlockingConnection | None:
    """Return the connection to the collector, or None if that cannot take the ring."""
    with suppress(HixlError, OSError):
        connection = rpc.BlockingConnection("\0" + address, "the collector", _CONNECT_TIMEOUT_S)
        connection.call(AddRing([os.dup(ring_fd)]), _CONNECT_TIMEOUT_S)
        return connection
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
    """Dumps every ring to `folder` once per period. With no `folder`, it only keeps the rings.

    A launcher's collector gets the rings of all its ranks and of their child processes. Any other
    gets only that of its own process.
    """

    def __init__(self, folder: str, period_s: float, *, for_launcher: bool) -> None:
        self.address = f"hixl-collector-{secrets.token_hex(12)}"
        self.lock = threading.Lock()  # hold it to use the `rings`
        self.rings: dict[RingReader, bool] = {}  # True for the first ring of each rank
        self._for_launcher = for_launcher
        self._folder = make_folder(folder) if folder else None
        self._ranks: set[int] = set()
        self._has_warned = False
        self._readers: dict[rpc.Connection, RingReader] = {}
        self._period_s = period_s
        self._dump_delay_s = _DUMP_DELAY_S if for_launcher else _OWN_DUMP_DELAY_S
        self._dump_at = time.monotonic() + period_s
        self._writer_tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        handlers: rpc.Handlers = {AddRing: self._add_ring, RequestDump: self._request_dump}
        self._endpoint = rpc.Endpoint("collector", handlers, self._on_disconnect)
        self._endpoint.listen_unix(unix.bind("\0" + self.address))
        self._writer = Promise().run_in_thread(self._write_dumps, "hixl-dumps")

    def close(self, exit_reasons: Mapping[int, str], expected: Iterable[Process] = ()) -> None:
        """Write the last dumps, with how each rank ended. One with no ring gets an empty dump."""
        self._endpoint.close()
        self._writer_tasks.put(None)
        join(self._writer)
        for process in expected:
            if self._folder is not None and process.rank not in self._ranks:
                empty = Dump(
                    process, taken_ns=time.time_ns(), exit_reason=exit_reasons.get(process.rank, "")
                )
                with self._warning_on_error():
                    empty.save(self._folder / file_name(process))
        for reader in list(self.rings):
            self._dump_and_drop(reader, exit_reasons.get(reader.process.rank, ""))

    def _add_ring(self, sender: rpc.Connection, request: AddRing) -> None:
        (fd,) = request.fds
        reader = self._readers[sender] = RingReader(fd)
        with self.lock:
            self.rings[reader] = reader.process.rank not in self._ranks
        self._ranks.add(reader.process.rank)

    def _request_dump(self, sender: rpc.Connection, message: RequestDump) -> None:
        self._writer_tasks.put(self._dump_sooner)

    def _on_disconnect(self, sender: rpc.Connection) -> None:
        """A rank's ring is kept to the end. Its children's are not, as there may be very many."""
        if (reader := self._readers.pop(sender, None)) and not self.rings[reader]:
            self._writer_tasks.put(partial(self._dump_and_drop, reader, "exited"))

    def _write_dumps(self) -> None:
        """The writer's thread: the disk may be slow, so the reactor never writes."""
        while True:
            with suppress(queue.Empty):
                wait_s = min(max(0, self._dump_at - time.monotonic()), threading.TIMEOUT_MAX)
                if (task := self._writer_tasks.get(timeout=wait_s)) is None:
                    return
                task()
            if time.monotonic() >= self._dump_at:
                for reader in list(self.rings):
                    self._dump(reader, "")
                self._dump_at = time.monotonic() + self._period_s

    def _dump_sooner(self) -> None:
        if (dump_at := time.monotonic() + self._dump_delay_s) < self._dump_at:
            self._dump_at = dump_at
            self._dump_delay_s *= 2  # a program may fail often on purpose

    def _dump_and_drop(self, reader: RingReader, exit_reason: str) -> None:
        self._dump(reader, exit_reason)
        with self.lock:
            del self.rings[reader]
            reader.close()

    def _dump(self, reader: RingReader, exit_reason: str) -> None:
        if self._folder is not None:
            with self._warning_on_error():
                dump = reader.snapshot()
                dump.exit_reason = exit_reason
                is_rank = self.rings[reader] if self._for_launcher else bool(dump.groups)
                dump.save(self._folder / file_name(dump.process, is_rank))

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        """A full disk or one bad ring must neither end the job nor cost the other dumps."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                _log.warning("hixl: %s", error)
            self._has_warned = True
