"""Forwards the output of the ranks in whole lines, and prints the launcher's own messages."""

import errno
import os
import queue
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from hixl.base.units import KiB, MiB

MAX_LINE_BYTES = 1 * MiB
_MAX_QUEUED_BYTES = 8 * MiB
_LAST_OUTPUT_BYTES = 16 * KiB
_RECENT_LINES = 2000
_MESSAGE_LINES = 30  # the most lines of an exception's message that a failure report shows
_CRASH_MARKS = (b"Traceback (most recent call last)", b"Fatal Python error")
_CHAIN_MARKS = (b"During handling of the above exception", b"The above exception was the direct")


_sink: Callable[[str, bytes], None] | None = None
_prints_messages = True
lost_streams: set[str] = set()  # those to which a job's output could not be written


def redirect(sink: Callable[[str, bytes], None], prints_messages: bool) -> None:
    """Send all later output of this process to `sink`, as a Ray actor does.

    Only one launcher of a job should have `prints_messages`, or each message would be repeated.
    """
    global _sink, _prints_messages
    _sink, _prints_messages = sink, prints_messages


def print_message(message: str) -> None:
    """Print a message of the launcher itself on stderr."""
    with suppress(OSError):
        write("stderr", _format_message(message))


def announce(line: str) -> None:
    """Print a line of a server on stdout. The server keeps running if that fails."""
    try:
        write("stdout", f"{line}\n".encode(errors="replace"))
    except OSError as error:
        print_message(f"{describe_write_error('stdout', error)}; the server keeps running")


def describe_write_error(stream: str, error: OSError) -> str:
    cause = "it is closed" if error.errno == errno.EBADF else error.strerror
    return f"cannot write {stream}: {cause}"


def _format_message(message: str) -> bytes:
    return f"hixl: {message}\n".encode(errors="replace") if _prints_messages else b""


def open_log(log_dir: str | os.PathLike[str], rank: int, attempt: int) -> BinaryIO:
    Path(log_dir).mkdir(parents=True, exist_ok=True)
    return open(Path(log_dir, f"rank{rank}.log"), "ab" if attempt else "wb", buffering=0)


class Console:
    """Writes output on a separate thread, so that a stalled reader cannot block the launcher."""

    def __init__(self, on_broken_pipe: Callable[[], None]) -> None:
        self._on_broken_pipe = on_broken_pipe
        self._failed: set[str] = set()
        self._queue: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        self._bytes_queued = self._bytes_written = 0
        self._thread = threading.Thread(target=self._serve, name="hixl-console", daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._bytes_queued - self._bytes_written > _MAX_QUEUED_BYTES

    def write(self, stream: str, data: bytes) -> None:
        self._bytes_queued += len(data)
        self._queue.put((stream, data))

    def print_message(self, message: str) -> None:
        self.write("stderr", _format_message(message))

    def close(self, timeout_s: float) -> bool:
        """Wait for the queued output, and return whether all of it has been written."""
        self._queue.put(None)
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        for stream, data in iter(self._queue.get, None):
            try:
                if stream not in self._failed:
                    write(stream, data)
            except OSError as error:
                self._failed.add(stream)
                if isinstance(error, BrokenPipeError) and stream == "stdout":
                    self._on_broken_pipe()
                else:
                    lost_streams.add(stream)
                    print_message(f"{describe_write_error(stream, error)}; the job keeps running")
            self._bytes_written += len(data)


class Relay:
    """Copies one rank's stdout or stderr to the console and to the rank's log file."""

    def __init__(
        self, fd: int, console: Console, stream: str, prefix: str, log: BinaryIO | None
    ) -> None:
        os.set_blocking(fd, False)
        self.fd, self._stream, self._prefix, self._log = fd, stream, prefix.encode(), log
        self._console = console
        self._partial = b""
        self._recent: deque[bytes] = deque(maxlen=_RECENT_LINES)

    def pump(self) -> bool | None:
        """Returns whether there was anything to read, or None at the end of the pipe."""
        try:
            data = os.read(self.fd, MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            return None
        text = self._partial + data
        # A carriage return also ends a line, for progress bars. But one at the very end of the
        # text may be the first half of CRLF.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        self._partial = text[end:]
        self._emit(text[:end])
        if len(self._partial) > MAX_LINE_BYTES:
            self._finish_line()
        return True

    def drain(self) -> None:
        """Read the rest, up to a limit: a rank's child may keep the pipe and never stop writing."""
        for _ in range(32):
            if not self.pump():
                break
        self._finish_line()

    def last_output(self) -> str:
        """The last traceback with its chained exceptions, or else the last 10 lines."""
        lines = list(self._recent)
        starts = [n for n, line in enumerate(lines) if any(m in line for m in _CRASH_MARKS)]
        start = starts.pop() if starts else max(0, len(lines) - 10)
        unindented = (n for n in range(start + 1, len(lines)) if not lines[n].startswith(b" "))
        stop = next(unindented, len(lines)) + _MESSAGE_LINES
        while starts and lines[max(0, start - 2)].startswith(_CHAIN_MARKS):
            start = starts.pop()
        return (
            b"".join(lines[start:stop])[-_LAST_OUTPUT_BYTES:].decode(errors="replace").strip("\n")
        )

    def _finish_line(self) -> None:
        if self._partial:
            self._emit(self._partial + b"\n")
            self._partial = b""

    def _emit(self, text: bytes) -> None:
        lines = text.splitlines(keepends=True)
        self._recent.extend(line[-2 * KiB :] for line in lines[-_RECENT_LINES:])
        self._console.write(self._stream, b"".join(self._prefix + line for line in lines))
        if self._log is not None:
            try:
                self._log.write(text)
            except OSError as error:
                self._console.print_message(
                    f"cannot write {self._log.name}: {error.strerror}; the job keeps running"
                )
                self._log = None


def write(name: str, data: bytes) -> None:
    if _sink is not None:
        return _sink(name, data)
    stream = getattr(sys, name)
    if stream is None:
        return None
    if stream is not getattr(sys, f"__{name}__"):  # replaced by a notebook or a test
        stream.write(data.decode(errors="replace"))
        data = b""
    stream.flush()
    while data:  # bypass the stream object: a blocked write would hold its lock
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:
            select.select([], [stream], [])
    return None
