"""Telling a shortage of file descriptors, threads, memory or disk space from other errors.

A shortage says nothing about the input or the peer. So code that skips a bad file or a lost process
must not skip one because of a shortage.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NO_THREADS = "too many threads or processes; see ulimit -u, ulimit -v and the container's limit"
_NO_MEMORY = "out of memory; see ulimit -v and the container's limit"
_BY_ERRNO = {
    errno.EMFILE: "too many open files; see ulimit -n",
    errno.ENFILE: "too many open files on this host; see sysctl fs.file-max",
    errno.EAGAIN: _NO_THREADS,
    errno.ENOMEM: _NO_MEMORY,
    errno.ENOSPC: "no space left on the disk",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "a file is too large; see ulimit -f",
}
# Python, the dynamic loader, C++ and other processes give only a text.
_BY_TEXT = {
    "can't start new thread": _NO_THREADS,
    "has too many open files": _BY_ERRNO[errno.EMFILE],
    "failed to map segment from shared object": _NO_MEMORY,
    **{os.strerror(number): cause for number, cause in _BY_ERRNO.items()},
    **{cause: cause for cause in _BY_ERRNO.values()},
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the errors that led to it, also those that `from None` hides."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def find_shortage(error: BaseException) -> str | None:
    """If a shortage has caused `error`, return a phrase that names it and its limit."""
    for each in _chain(error):
        if isinstance(each, MemoryError):
            return _NO_MEMORY
        text = "" if isinstance(each, ValueError) else str(each)  # which may quote the input
        if cause := next((cause for known, cause in _BY_TEXT.items() if known in text), None):
            return cause
        if isinstance(each, TimeoutError):  # EAGAIN also ends a socket's wait
            break
    return None


@contextmanager
def unless_short(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but a shortage is raised."""
    try:
        yield
    except kinds as error:
        if find_shortage(error):
            raise
