"""A transfer's blocks, checked once, and the start of their journey by whichever path."""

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
from hixl.engine.peer import RemoteRegion, as_message
from hixl.engine.region import LOCAL_CLOSED, Region, as_memory, window_on
from hixl.engine.transfer import FINISHED, Chained, Transfer, TransferPromise
from hixl.errors import HixlError, PeerLostError, UsageError
from hixl.trace.recorder import end_with
from hixl.trace.records import Status


class PreparedTransfer:
    """A read or a write that can be posted any number of times, also while it is under way."""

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
        self._copier, self._writes, self._remote = copier, writes, remote
        self._local = local if isinstance(local, Region) else window_on(as_memory(local))
        if writes and not remote.writable:
            raise UsageError(f"engine {remote.peer.name!r} registered the region read-only")
        if not writes and not self._local_window().writable:
            raise UsageError("the local array is read-only, so nothing can be read into it")
        here, there, lengths = _columns(local_offsets, remote_offsets, nbytes)
        try:
            self._blocks = Blocks(here, there, lengths, self._local.nbytes, remote.nbytes)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self.nbytes = self._blocks.nbytes

    def post(
        self, *, notify: bytes | str | None = None, timeout_s: float | None = None
    ) -> Transfer:
        """Start it. The peer gets `notify` only after all the bytes have arrived."""
        peer = self._remote.peer
        peer._check_process()
        message = None if notify is None else as_message(notify)
        timeout_s = peer._home.timeout(timeout_s)
        if self._remote._closed:
            raise self._remote._why_unusable()
        local, entry = self._local_window(), self._begin_entry()
        try:
            transfer = self._start(local, entry, timeout_s)
        except PeerLostError as error:  # like any news of the peer, this belongs to the handle
            transfer = TransferPromise()
            transfer.fail(error.with_traceback(None))
        except BaseException:
            entry.end(Status.FAILED)
            raise
        if not isinstance(transfer, Exchange):
            end_with(entry, transfer)
        if message is not None:
            transfer = Chained(transfer, partial(peer.notify, message, timeout_s=timeout_s))
        if not transfer.done():
            set_context(transfer, WorkContext(DEFAULT_CALLBACKS, self._remote._recorder.trace_wait))
        return transfer

    def _begin_entry(self) -> Entry:
        remote, injector = self._remote, self._remote._injector
        if injector is not None:
            injector.before_operation()
        is_at_once = remote.path != "zmq" and self._blocks.num_batches == 1
        entry = remote._entry(self._writes, self.nbytes, is_background=not (is_at_once or injector))
        entry.begin()
        if injector is not None:
            ends = remote._recorder.process.rank, remote.peer._rank
            sender, receiver = ends if self._writes else ends[::-1]
            time.sleep(injector.link_delay_s(sender, receiver, self.nbytes, is_first=True))
        return entry

    def _start(self, local: Window, entry: Entry, timeout_s: float) -> Transfer:
        if self.nbytes == 0:
            return FINISHED
        if self._remote.path == "zmq":
            link, region = self._remote.peer._link, (self._remote._gate, self._remote._token)
            return link.transfer(self._writes, self._blocks, local, region, entry, timeout_s)
        if (remote := self._remote._remote_window) is None:
            raise self._remote._why_unusable()
        copy = Copy(self._blocks, local, remote, self._writes)
        transfer = DirectTransfer(copy, timeout_s, self._explain)
        if self._blocks.num_batches == 1:  # sooner done than handed over
            join(transfer)
        else:
            self._copier.add(transfer)
        return transfer

    def _local_window(self) -> Window:
        window = self._local._local_window if isinstance(self._local, Region) else self._local
        if window is None:
            raise UsageError(LOCAL_CLOSED)
        return window

    def _explain(self, outcome: int) -> HixlError:
        link = self._remote.peer._link
        is_closed = isinstance(self._local, Region) and not self._local._gate.is_open()
        if is_closed and link.failure is None:
            return UsageError(LOCAL_CLOSED)
        if outcome == errno.ESRCH:
            return PeerLostError(f"{link.peer} has died")
        if outcome > 0:
            return HixlError(f"cannot reach the memory of {link.peer}: {os.strerror(outcome)}")
        return self._remote._why_unusable()


def _columns(local_offsets: Any, remote_offsets: Any, nbytes: Any) -> list[Array]:
    """As contiguous int64, each of one value or of as many as the others."""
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
