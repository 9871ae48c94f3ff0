"""The library's error classes."""

import copy
from collections.abc import Iterable
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


class HixlError(Exception):
    """The base class of all of hixl's errors."""


class UsageError(HixlError, ValueError):
    """An argument or a setting is invalid, or the object is closed. Nothing was changed."""


class MismatchError(UsageError):
    """Ranks made different calls, such as with different shapes. No output was written."""


class CompileError(UsageError):
    """A kernel does not compile, or rejects its arguments. The message has the compiler output."""


class QueueFullError(HixlError):
    """A queue is at its limit, because a peer is too slow. It is safe to try again."""


class DeviceMemoryError(HixlError, MemoryError):
    """The device or its host has too little free memory for an allocation.

    Args:
        message: The text of the error.
        requested_bytes: The size of the allocation.
        free_bytes: The memory that was free, or 0 if that is unknown.

    Attributes:
        requested_bytes: The size of the allocation.
        free_bytes: The memory that was free, or 0 if that is unknown.
    """

    def __init__(self, message: str, requested_bytes: int = 0, free_bytes: int = 0) -> None:
        super().__init__(message)
        self.requested_bytes = requested_bytes
        self.free_bytes = free_bytes


class StaleHandleError(HixlError):
    """A handle or a descriptor refers to memory that was freed, or whose owner is gone."""


class _RanksError(HixlError):
    """An error that names the ranks that caused it."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class PeerLostError(_RanksError):
    """A rank or a peer that the operation needs has died, left or become unreachable.

    Attributes:
        ranks: The lost ranks, numbered within the communicator. Empty for an engine's peer.
    """


class WaitTimeoutError(_RanksError, TimeoutError):
    """A wait or an operation has timed out.

    Attributes:
        ranks: The ranks that it waited for, numbered within the communicator. May be empty.
    """


class AbortedError(_RanksError):
    """A rank aborted or closed the communicator, or this process cancelled the operation.

    Attributes:
        ranks: The ranks that aborted, numbered within the communicator. May be empty.
    """


def copy_error(error: _Error) -> _Error:
    """Return a copy of a stored error, to raise it again.

    Raising the stored one would add each caller's frames to it, which keeps their arrays alive.
    """
    if not isinstance(error, HixlError):
        return error
    fresh = copy.copy(error)
    fresh.__cause__, fresh.__context__ = error.__cause__, error.__context__
    return fresh
