"""Every error that the library raises on purpose."""

import copy
from collections.abc import Iterable
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


class HixlError(Exception):
    """The base of them all."""


class UsageError(HixlError, ValueError):
    """An argument or a setting cannot be used. Nothing was changed."""


class MismatchError(UsageError):
    """Ranks made calls that do not belong together. No output was written."""


class CompileError(UsageError):
    """A kernel does not compile, or does not take its arguments. Holds all the compiler said."""


class QueueFullError(HixlError):
    """A peer has not kept up, and a queue has reached its limit. It is safe to try again."""


class DeviceMemoryError(HixlError, MemoryError):
    """An allocation does not fit the device, or the host beneath it."""

    def __init__(self, message: str, requested_bytes: int = 0, free_bytes: int = 0) -> None:
        super().__init__(message)
        self.requested_bytes = requested_bytes
        self.free_bytes = free_bytes


class StaleHandleError(HixlError):
    """What a handle or a descriptor stood for was freed, or its owner is gone."""


class _RanksError(HixlError):
    """An error that some ranks are to blame for, numbered as in the group that raised it."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class PeerLostError(_RanksError):
    """The `ranks`, or an engine's peer, died or left, and the operation needs them."""


class WaitTimeoutError(_RanksError, TimeoutError):
    """A wait for the `ranks` passed its deadline."""


class AbortedError(_RanksError):
    """The `ranks` aborted or closed the communicator, or this process ended the operation."""


def copy_error(error: _Error) -> _Error:
    """Return a copy of a stored error, to raise it again.

    Raising the stored one would add each caller's frames to it, which keeps their arrays alive.
    """
    if not isinstance(error, HixlError):
        return error
    fresh = copy.copy(error)
    fresh.__cause__ = error.__cause__
    return fresh
