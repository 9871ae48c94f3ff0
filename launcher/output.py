"""Passing on what ranks print, in whole lines."""

import os
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from hixl.units import KiB, MiB

MAX_LINE_BYTES = 1 * MiB
_LAST_WORDS_BYTES = 16 * KiB
_CRASH_MARKS = (b"Traceback (most recent call last)", b"Fatal Python error")
_CHAIN_MARKS = (b"During handling of the above exception", b"The above exception was the direct")


def say(message: str) -> None:
    """The launcher's own voice."""
    _write("stderr", f"hixl: {message}\n".encode(errors="replace"))


def open_log(log_dir: str | os.PathLike[str], rank: int, attempt: int) -> BinaryIO:
    Path(log_dir).mkdir(parents=True, exist_ok=True)
    return open(Path(log_dir, f"rank{rank}.log"), "ab" if attempt else "wb", buffering=0)


class Relay:
    """One pipe of one rank."""

    def __init__(self, fd: int, stream: str, prefix: str, log: BinaryIO | None) -> None:
        os.set_blocking(fd, False)
        self.fd, self._stream, self._prefix, self._log = fd, stream, prefix.encode(), log
        self._partial = b""
        self._recent: deque[bytes] = deque(maxlen=300)

    def pump(self) -> bool | None:
        """Returns whether there was anything to read, or None at the end of the pipe."""
        try:
            data = os.read(self.fd, MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            return None
        text = self._partial + data
        # A carriage return ends a line too, for progress bars, unless a newline may yet follow.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        self._partial = text[end:]
        self._emit(text[:end])
        if len(self._partial) > MAX_LINE_BYTES:
            self._finish_line()
        return True

    def drain(self) -> None:
        """Bounded, since a rank's child may hold the pipe and write for ever."""
        for _ in range(32):
            if not self.pump():
                break
        self._finish_line()

    def last_words(self) -> str:
        """The last traceback, with those it is chained to; failing that, the last few lines."""
        lines = list(self._recent)
        starts = [n for n, line in enumerate(lines) if any(m in line for m in _CRASH_MARKS)]
        start = starts.pop() if starts else max(0, len(lines) - 10)
        while starts and lines[max(0, start - 2)].startswith(_CHAIN_MARKS):
            start = starts.pop()
        return b"".join(lines[start:])[-_LAST_WORDS_BYTES:].decode(errors="replace").strip("\n")

    def _finish_line(self) -> None:
        if self._partial:
            self._emit(self._partial + b"\n")
            self._partial = b""

    def _emit(self, text: bytes) -> None:
        lines = text.splitlines(keepends=True)
        self._recent.extend(line[-_LAST_WORDS_BYTES:] for line in lines[-300:])
        _write(self._stream, b"".join(self._prefix + line for line in lines))
        if self._log is not None:
            try:
                self._log.write(text)
            except OSError as error:
                say(f"cannot write {self._log.name}: {error.strerror}; the job goes on without it")
                self._log = None


def _write(name: str, data: bytes) -> None:
    stream = getattr(sys, name)
    with suppress(OSError):  # nobody is reading any more; that is no reason to lose the job
        if hasattr(stream, "buffer"):
            stream.flush()
            stream.buffer.write(data)
        else:  # a notebook
            stream.write(data.decode(errors="replace"))
        stream.flush()
