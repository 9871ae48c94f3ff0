"""`PreparedTransfer`: checks the blocks of a transfer once, and starts it on the right path."""

import errno
import os
import time
from functools import partial
from typing import Any

import numpy as np

from hixl._native import Blocks, Copy, Entry, Window
from hixl.base.arrays import Array, as_array
from hixl.base.work import DEFAULT_CALLBACKS, WorkContext, join, set_context
from hixl.engine.direct import Copier, DirectTransfer
from hixl.engine.link import Exchange
from hixl.engine.messages import as_message
from hixl.engine.peer import RemoteRegion, opened_region_of
from hixl.engine.region import Region, registration_of
from hixl.engine.registration import Registration
from hixl.engine.transfer import FINISHED, Chained, Transfer, TransferPromise
from hixl.engine.windows import LOCAL_CLOSED, as_memory, window_on
from hixl.errors import HixlError, PeerLostError, UsageError
from hixl.trace.recorder import end_with
from hixl.trace.records import Status


class PreparedTransfer:
    """A read or a write that can be started any number of times, even while it is running.

    Get one from `Engine.prepare_read` or `Engine.prepare_write`.

    Attributes:
        nbytes: The total length of its blocks, in bytes.
    """

    def __init__(
        self,
        copier: Copier,
        writes: bool,
        local: Any,
        local_offsets: Any,
        remote: RemoteRegion,
        remote_offsets: Any,
        nbytes: Any,
    ) -> None:
        if not isinstance(remote, RemoteRegion):
            kind = type(remote).__name__
            hint = "; the local side always comes first" if isinstance(local, RemoteRegion) else ""
            raise UsageError(f"remote must be what Engine.open returned, not {kind}{hint}")
        self._copier, self._writes, self._remote = copier, writes, opened_region_of(remote)
        # Keep a region's registration, and not its window, so that closing it frees the memory.
        self._local: Registration | Window
        if isinstance(local, Region):
            self._local = registration_of(local)
            window = self._local.window
        else:
            self._local = window = window_on(as_memory(local))
        if writes and not remote.writable:
            raise UsageError(f"engine {remote.peer.name!r} registered the region read-only")
        if window is None:
            raise UsageError(LOCAL_CLOSED)
        if not writes and not window.writable:
            raise UsageError("the local array is read-only, so nothing can be read into it")
        here, there, lengths = _columns(local_offsets, remote_offsets, nbytes)
        try:
            self._blocks = Blocks(here, there, lengths, window.nbytes, remote.nbytes)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self.nbytes = self._blocks.nbytes

    def post(
        self, *, notify: bytes | str | None = None, timeout_s: float | None = None
    ) -> Transfer:
        """Start the transfer, with the current contents of its source.

        Args:
            notify: A message for the peer's inbox, of at most 256 KiB. It is sent after all the
                bytes have moved, and never if the transfer fails.
            timeout_s: The transfer fails after this many seconds. The default is the engine's
                timeout.

        Returns:
            The handle of the transfer. Errors that come from the peer are raised by its `wait`.

        Raises:
            UsageError: One of the regions is closed, or an argument is invalid.
            QueueFullError: Too many transfers are already waiting.
            AbortedError: This process has closed the connection.
        """
        remote, connection = self._remote, self._remote.connection
        connection.check_process()
        message = None if notify is None else as_message(notify)
        timeout_s = connection.engine.timeout(timeout_s)
        if remote.is_closed:
            raise remote.why_unusable()
        local = self._local.window if isinstance(self._local, Registration) else self._local
        if local is None:
            raise UsageError(LOCAL_CLOSED)
        entry = self._begin_entry()
        try:
            transfer = self._start(local, entry, timeout_s)
        except PeerLostError as error:  # the handle reports every error that comes from the peer
            transfer = TransferPromise()
            transfer.fail(error.with_traceback(None))
        except BaseException:
            entry.end(Status.FAILED)
            raise
        if not isinstance(transfer, Exchange):
            end_with(entry, transfer)
        if message is not None:
            transfer = Chained(transfer, partial(connection.notify, message, timeout_s))
        if not transfer.done():
            set_context(transfer, WorkContext(DEFAULT_CALLBACKS, remote.recorder.trace_wait))
        return transfer

    def _begin_entry(self) -> Entry:
        remote, injector = self._remote, self._remote.injector
        if injector is not None:
            injector.before_operation()
        is_blocking = injector or (remote.path != "zmq" and self._blocks.num_batches == 1)
        entry = remote.trace_entry(self._writes, self.nbytes, is_background=not is_blocking)
        entry.begin()
        if injector is not None:
            ranks = remote.recorder.process.rank, remote.connection.rank
            sender, receiver = ranks if self._writes else ranks[::-1]
            time.sleep(injector.link_delay_s(sender, receiver, self.nbytes, is_first=True))
        return entry

    def _start(self, local: Window, entry: Entry, timeout_s: float) -> Transfer:
        remote = self._remote
        if self.nbytes == 0:
            return FINISHED
        if remote.path == "zmq":
            link, region = remote.connection.link, (remote.gate, remote.token)
            return link.transfer(self._writes, self._blocks, local, region, entry, timeout_s)
        if (window := remote.window) is None:
            raise remote.why_unusable()
        copy = Copy(self._blocks, local, window, self._writes)
        transfer = DirectTransfer(copy, timeout_s, self._explain)
        if self._blocks.num_batches == 1:  # copying it here is faster than waking the copier
            join(transfer)
        else:
            self._copier.add(transfer)
        return transfer

    def _explain(self, outcome: int) -> HixlError:
        """Create the error of a direct copy. A positive outcome is an errno."""
        link = self._remote.connection.link
        if not self._local.gate.is_open() and link.failure is None:
            return UsageError(LOCAL_CLOSED)
        if outcome == errno.ESRCH:
            return PeerLostError(f"{link.peer} has died")
        if outcome > 0:
            return HixlError(f"cannot reach the memory of {link.peer}: {os.strerror(outcome)}")
        return self._remote.why_unusable()


def _columns(local_offsets: Any, remote_offsets: Any, nbytes: Any) -> list[Array]:
    """Convert to contiguous int64 arrays. Each has one value, or one value for each block."""
    columns = [
        _integers("local_offsets", local_offsets),
        _integers("remote_offsets", remote_offsets),
        _integers("nbytes", nbytes),
    ]
    if len({column.shape for column in columns if column.ndim}) > 1:
        try:
            columns = list(np.broadcast_arrays(*columns))
        except ValueError:
            shapes = ", ".join(str(column.shape) for column in columns)
            raise UsageError(f"the offsets and nbytes have shapes {shapes}, which differ") from None
    return [np.ascontiguousarray(column, np.int64) for column in columns]


def _integers(name: str, value: Any) -> Array:
    try:
        is_plain = isinstance(value, int | float | list | tuple | range | np.generic)
        array = np.asarray(value) if is_plain else as_array(value)
    except ValueError as error:
        raise UsageError(f"{name} must be an integer or an array of them: {error}") from None
    if array.dtype.kind not in "iu" and array.size:
        raise UsageError(f"{name} must be integers of at most 64 bits, not {array.dtype}")
    return array
