"""The operations of a communicator, each written once for its blocking and non-blocking forms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from collectives.arguments import (
    as_counts,
    as_integer,
    as_rank,
    as_rows,
    as_target,
    matching_target,
    output,
    piece_shape,
)
from collectives.calls import Calls
from collectives.p2p.messenger import Request
from collectives.uneven import Uneven, pack, room_in
from hixl.arrays import Array, as_array, never_compiled
from hixl.errors import UsageError
from hixl.reductions import Op

Result = TypeVar("Result")


class Send(NamedTuple):
    """An entry of a batch."""

    array: Any
    peer: int
    tag: int = 0


class Recv(NamedTuple):
    """An entry of a batch."""

    array: Any
    peer: int
    tag: int = 0


class Operations(ABC, Generic[Result]):
    """All ranks must call the same collectives in the same order.

    An array is NumPy's, a CPU tensor, a device buffer, or anything with DLPack or the buffer
    protocol. `out` may have any shape that holds the result exactly, and is what is returned.
    A new result is a tensor if the input was one, and otherwise NumPy's. `op` is one of sum,
    prod, min, max, avg, band, bor and bxor, or a kernel that takes `(total, next, count)`.
    """

    def __init__(
        self, rank: int, size: int, calls: Calls, repeat: Callable[[str, Any, Any, Any], bool]
    ) -> None:
        """`repeat` runs a call if it is just like an earlier one; see `native/repeater.hpp`."""
        self._repeat = repeat
        self.rank, self.size = rank, size
        self._calls, self._call = calls, calls.get
        self._uneven = Uneven(calls, rank, size)

    @abstractmethod
    def _issue(self, operation: str, action: Callable[..., Any], *arguments: Any) -> Result:
        """Make `action` the group's next step."""

    @abstractmethod
    def _post(self, begin: Callable[[], list[Request]], finish: Callable[[], Any]) -> Result:
        """Call `begin` when the arrays may be read, and `finish` when its requests are done."""

    def barrier(self) -> Result:
        if self._repeat("barrier", "max", None, None):
            return None  # type: ignore[return-value]
        return self._issue("barrier", self._calls.barrier().run, None, None)

    def all_reduce(self, array: Any, op: Op = "sum", *, out: Any = None) -> Result:
        """Reduce over all ranks, in place or into `out`."""
        out = array if out is None else out
        if self._repeat("all_reduce", op, array, out):
            return out
        source = as_array(array)
        target = as_target(source) if out is array else matching_target(out, source, source.size)
        call = self._call("all_reduce", source.dtype, source.size, op)
        return self._issue("all_reduce", call.run, source, target, out)

    def reduce(self, array: Any, op: Op = "sum", *, root: int = 0, out: Any = None) -> Result:
        """Reduce to `root`, in place or into `out`. Other ranks write nothing, and get None."""
        source = as_array(array)
        call = self._call("reduce", source.dtype, source.size, op, root)
        if self.rank != root:
            return self._issue("reduce", call.run, source, None)
        out = array if out is None else out
        target = matching_target(out, source, source.size)
        return self._issue("reduce", call.run, source, target, out)

    def broadcast(self, array: Any, root: int = 0) -> Result:
        """Overwrite `array` with the root's."""
        source, target = (array, None) if self.rank == root else (None, array)
        if self._repeat("broadcast", root, source, target):
            return array
        view = as_array(array)
        call = self._call("broadcast", view.dtype, view.size, "", root)
        if self.rank == root:
            return self._issue("broadcast", call.run, view, None, array)
        return self._issue("broadcast", call.run, None, as_target(view), array)

    def all_gather(self, array: Any, *, out: Any = None) -> Result:
        """Stack all ranks' arrays: the result has shape `(size, *array.shape)`."""
        if out is not None and self._repeat("all_gather", "", array, out):
            return out
        source = as_array(array)
        call = self._call("all_gather", source.dtype, source.size)
        target, result = output(out, array, source, (self.size, *source.shape))
        return self._issue("all_gather", call.run, source, target, result)

    def gather(self, array: Any, root: int = 0, *, out: Any = None) -> Result:
        """Stack all ranks' arrays on `root`. Other ranks get None."""
        source = as_array(array)
        call = self._call("gather", source.dtype, source.size, "", root)
        if self.rank != root:
            return self._issue("gather", call.run, source, None)
        target, result = output(out, array, source, (self.size, *source.shape))
        return self._issue("gather", call.run, source, target, result)

    def scatter(self, array: Any, root: int = 0, *, out: Any = None) -> Result:
        """Split the root's array along its first axis, and give rank r piece r.

        Another rank's array only lends its shape and dtype; with `out`, it may be None.
        """
        if self.rank != root and out is not None:
            source, target, result = None, as_target(out), out
        elif array is None:
            raise UsageError("scatter needs the array on the root, and out= on the other ranks")
        else:
            whole = as_array(array)
            target, result = output(out, array, whole, piece_shape(whole, self.size))
            source = whole if self.rank == root else None
        call = self._call("scatter", target.dtype, target.size, "", root)
        return self._issue("scatter", call.run, source, target, result)

    def reduce_scatter(self, array: Any, op: Op = "sum", *, out: Any = None) -> Result:
        """Reduce over all ranks, split along the first axis, and give rank r piece r."""
        if out is not None and self._repeat("reduce_scatter", op, array, out):
            return out
        source = as_array(array)
        call = self._call("reduce_scatter", source.dtype, source.size // self.size, op)
        target, result = output(out, array, source, piece_shape(source, self.size))
        return self._issue("reduce_scatter", call.run, source, target, result)

    def all_to_all(self, array: Any, *, out: Any = None) -> Result:
        """Split along the first axis and send rank r piece r; piece r of the result is from it."""
        if out is not None and self._repeat("all_to_all", "", array, out):
            return out
        source = as_array(array)
        piece_shape(source, self.size)
        call = self._call("all_to_all", source.dtype, source.size // self.size)
        target, result = output(out, array, source, source.shape)
        return self._issue("all_to_all", call.run, source, target, result)

    def all_gather_v(self, array: Any, *, out: Any = None) -> Result:
        """Concatenate all ranks' rows. Each rank may have any number of them."""
        source = as_rows(array)
        return self._issue_rows("all_gather_v", array, source, [len(source)], out)

    def reduce_scatter_v(
        self, array: Any, counts: Sequence[int], op: Op = "sum", *, out: Any = None
    ) -> Result:
        """Reduce over all ranks, and give rank r the next `counts[r]` rows."""
        source = as_rows(array)
        rows, row_shape = as_counts(counts, self.size, len(source)), source.shape[1:]
        elements = tuple(count * math.prod(row_shape) for count in rows)
        call = self._call("reduce_scatter_v", source.dtype, elements, op)
        target, result = output(out, array, source, (rows[self.rank], *row_shape))
        return self._issue("reduce_scatter_v", call.run, source, target, result)

    def all_to_all_v(self, array: Any, counts: Sequence[int], *, out: Any = None) -> Result:
        """Send rank r the next `counts[r]` rows. The result has what arrived, in rank order."""
        source = as_rows(array)
        rows = as_counts(counts, self.size, len(source))
        return self._issue_rows("all_to_all_v", array, source, rows, out)

    def broadcast_value(self, value: Any = None, root: int = 0) -> Result:
        """The root's value, as msgpack carries it: on every rank, tuples become lists."""
        root = as_rank("root", root, self.size)
        packed = pack(value) if self.rank == root else b""
        return self._issue("broadcast_value", self._uneven.broadcast_value, packed, root)

    def gather_values(self, value: Any, root: int = 0) -> Result:
        """A list of all ranks' msgpack values on `root`. Other ranks get None."""
        name, root = "gather_values", as_rank("root", root, self.size)
        return self._issue(name, self._uneven.gather_values, name, pack(value), root)

    def all_gather_values(self, value: Any) -> Result:
        """A list of all ranks' msgpack values."""
        name = "all_gather_values"
        return self._issue(name, self._uneven.gather_values, name, pack(value), None)

    def send(self, array: Any, peer: int, tag: int = 0) -> Result:
        """Ends when `array` may be reused: at once if it is small, else once it is received."""
        return self._post_batch([Send(array, peer, tag)], None)

    def recv(self, array: Any, peer: int, tag: int = 0) -> Result:
        """Fill `array` with the peer's oldest message of that tag."""
        return self._post_batch([Recv(array, peer, tag)], array)

    def batch(self, entries: Iterable[Send | Recv]) -> Result:
        """Sends and receives that go on together, so their order cannot deadlock."""
        return self._post_batch(entries, None)

    def _issue_rows(
        self, operation: str, model: Any, source: Array, counts: list[int], out: Any
    ) -> Result:
        room = room_in(out, source)
        return self._issue(
            operation, self._uneven.rows, operation, model, source, counts, out, room
        )

    @never_compiled
    def _post_batch(self, entries: Iterable[Send | Recv], result: Any) -> Result:
        requests: list[Request] = []
        staged_sends: list[tuple[Array, Array]] = []
        staged_receives: list[tuple[Array, Array]] = []
        for entry in entries:
            if not isinstance(entry, Send | Recv):
                raise UsageError(f"a batch holds Send and Recv, not {type(entry).__name__}")
            is_send = isinstance(entry, Send)
            view = as_array(entry.array) if is_send else as_target(entry.array)
            if not view.flags.c_contiguous:
                staged = np.empty(view.shape, view.dtype)
                (staged_sends if is_send else staged_receives).append((view, staged))
                view = staged
            requests.append(self._request(is_send, view, entry.peer, entry.tag))

        def begin() -> list[Request]:
            for source, sent in staged_sends:
                sent[...] = source
            return requests

        def finish() -> Any:
            for target, received in staged_receives:
                target[...] = received
            return result

        return self._post(begin, finish)

    def _request(self, is_send: bool, view: Array, peer: int, tag: int) -> Request:
        if not -(1 << 63) <= (tag := as_integer("tag", tag)) < 1 << 63:
            raise UsageError(f"tag {tag} does not fit in 64 bits")
        return Request(is_send, as_rank("peer", peer, self.size), tag, view)
