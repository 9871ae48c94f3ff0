"""The operations of a communicator, each written once for its blocking and non-blocking forms."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from collectives.runtime.values import pack
from hixl import _native
from hixl.streams.reductions import Op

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


class Operations(Generic[Result]):
    """All ranks must call the same collectives in the same order.

    An array is NumPy's, a CPU tensor, a device buffer, or anything with DLPack or the buffer
    protocol. `out` may have any shape that holds the result exactly, and is what is returned.
    A new result is a tensor if the input was one, and otherwise NumPy's. `op` is one of sum,
    prod, min, max, avg, band, bor and bxor, or a kernel that takes `(total, next, count)`.

    Every operation may raise:
        UsageError: An argument cannot be used. Nothing has moved, and the call does not count.
        MismatchError: The ranks made different calls. No output was written.
        PeerLostError: A rank that the call needs has died or left.
        WaitTimeoutError: A wait made no progress for the communicator's `timeout_s`.
        AbortedError: A rank has aborted the communicator, or this one has closed it.
    """

    def __init__(
        self, rank: int, size: int, core: _native.Core, issue: Callable[[Any], Any] | None
    ) -> None:
        """The core checks the arguments. Then it runs the call, or gives it to `issue`."""
        self.rank, self.size = rank, size
        self._core, self._issue = core, issue

    def barrier(self) -> Result:
        """Wait until every rank has called it."""
        return _native.barrier(self._core, self._issue)

    def all_reduce(self, array: Any, op: Op = "sum", *, out: Any = None) -> Result:
        """Reduce `array` over all ranks with `op`. Returns `out`, or without one, `array`."""
        return _native.all_reduce(self._core, array, op, out, self._issue)

    def reduce(self, array: Any, op: Op = "sum", *, root: int = 0, out: Any = None) -> Result:
        """Reduce to `root`, in place or into `out`. Other ranks write nothing, and get None."""
        return _native.reduce(self._core, array, op, root, out, self._issue)

    def broadcast(self, array: Any, root: int = 0) -> Result:
        """Overwrite `array` with the root's, and return it."""
        return _native.broadcast(self._core, array, root, self._issue)

    def all_gather(self, array: Any, *, out: Any = None) -> Result:
        """Stack all ranks' arrays: the result has shape `(size, *array.shape)`."""
        return _native.all_gather(self._core, array, out, self._issue)

    def gather(self, array: Any, root: int = 0, *, out: Any = None) -> Result:
        """Stack all ranks' arrays on `root`. Other ranks get None."""
        return _native.gather(self._core, array, root, out, self._issue)

    def scatter(self, array: Any, root: int = 0, *, out: Any = None) -> Result:
        """Split the root's array along its first axis, and give rank r piece r.

        Another rank's array only lends its shape and dtype; with `out`, it may be None.
        """
        return _native.scatter(self._core, array, root, out, self._issue)

    def reduce_scatter(self, array: Any, op: Op = "sum", *, out: Any = None) -> Result:
        """Reduce over all ranks, split along the first axis, and give rank r piece r."""
        return _native.reduce_scatter(self._core, array, op, out, self._issue)

    def all_to_all(self, array: Any, *, out: Any = None) -> Result:
        """Split along the first axis and send rank r piece r; piece r of the result is from it."""
        return _native.all_to_all(self._core, array, out, self._issue)

    def all_gather_v(self, array: Any, *, out: Any = None) -> Result:
        """Concatenate all ranks' rows. Each rank may have any number of them."""
        return _native.all_gather_v(self._core, array, None, out, self._issue)

    def reduce_scatter_v(
        self, array: Any, counts: Sequence[int], op: Op = "sum", *, out: Any = None
    ) -> Result:
        """Reduce over all ranks, and give rank r the next `counts[r]` rows."""
        return _native.reduce_scatter_v(self._core, array, counts, op, out, self._issue)

    def all_to_all_v(self, array: Any, counts: Sequence[int], *, out: Any = None) -> Result:
        """Send rank r the next `counts[r]` rows. The result has what arrived, in rank order."""
        return _native.all_to_all_v(self._core, array, counts, out, self._issue)

    def broadcast_value(self, value: Any = None, root: int = 0) -> Result:
        """The root's value, as msgpack carries it: on every rank, tuples become lists."""
        return _native.broadcast_value(self._core, value, pack, root, self._issue)

    def gather_values(self, value: Any, root: int = 0) -> Result:
        """A list of all ranks' msgpack values on `root`. Other ranks get None."""
        return _native.gather_values(self._core, pack(value), root, self._issue)

    def all_gather_values(self, value: Any) -> Result:
        """A list of all ranks' msgpack values."""
        return _native.all_gather_values(self._core, pack(value), self._issue)

    def send(self, array: Any, peer: int, tag: int = 0) -> Result:
        """Ends when `array` may be reused: at once if it is small, else once it is received."""
        return _native.send(self._core, array, peer, tag, self._issue)

    def recv(self, array: Any, peer: int, tag: int = 0) -> Result:
        """Fill `array` with the peer's oldest message of that tag, and return it."""
        return _native.recv(self._core, array, peer, tag, self._issue)

    def recv_any(self, array: Any, tag: int = 0) -> Result:
        """Receive from whichever rank sends first.

        Args:
            array: Receives the message, whose count and dtype must be its own.
            tag: Only a message with this tag is taken.

        Returns:
            The rank that sent it.

        Raises:
            MismatchError: The message has another count or dtype.
            PeerLostError: All other ranks have gone.
            WaitTimeoutError: Nothing came within the communicator's `timeout_s`.
        """
        return _native.recv_any(self._core, array, tag, self._issue)

    def batch(self, entries: Iterable[Send | Recv]) -> Result:
        """Sends and receives that go on together, so their order cannot deadlock."""
        return _native.batch(self._core, entries, Send, Recv, self._issue)
