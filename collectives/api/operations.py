"""The operations of a communicator, each written once for its blocking and non-blocking forms."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from collectives.api.batch import Recv, Send
from collectives.runtime.values import pack
from hixl import _native
from hixl.streams.reductions import Op

Result = TypeVar("Result")


class Operations(Generic[Result]):
    """The collective and point-to-point operations of a communicator.

    Call them on a `Communicator` to block, or on `comm.nonblocking` or `comm.on(stream)` to get a
    `Work`. The results below are those of the blocking form, which `Work.wait` returns too. All
    ranks must call the same collectives in the same order.

    An array is a NumPy array, a CPU tensor, a device buffer, or any object with DLPack or the
    buffer protocol. `out` must have the input's dtype and the result's number of elements, in any
    shape. If it is given, it is what the call returns. A new result is a tensor if the input was a
    tensor, and otherwise a NumPy array. `op` is "sum", "prod", "min", "max", "avg", "band", "bor",
    "bxor", or a kernel that takes `(total, next, count)`.

    A *piece* is one of `size` equal parts of the first axis. If that axis has exactly `size` rows
    and is not the only axis, a piece drops it.

    Every operation may raise these errors:

    - `UsageError`: An argument is invalid. No data has moved, and the call does not count.
    - `MismatchError`: The ranks made different calls. No output was written.
    - `PeerLostError`: A rank that the call needs has died or left.
    - `WaitTimeoutError`: The call made no progress for the communicator's `timeout_s`.
    - `AbortedError`: A rank has aborted the communicator, or this rank has closed it.

    Attributes:
        rank: This rank's number in the group, from 0 to `size - 1`.
        size: The number of ranks in the group.
    """

    def __init__(
        self, rank: int, size: int, core: _native.Core, issue: Callable[[Any], Any] | None
    ) -> None:
        # The core checks a call's arguments. It then runs the call, or passes it to `issue`.
        self.rank, self.size = rank, size
        self._core, self._issue = core, issue

    def barrier(self) -> Result:
        """Wait until every rank has called `barrier`.

        Returns:
            None.
        """
        return _native.barrier(self._core, self._issue)

    def all_reduce(self, array: Any, op: Op = "sum", *, out: Any = None) -> Result:
        """Reduce an array elementwise over all ranks. Every rank gets the same bits.

        Args:
            array: The input. Has the same element count and dtype on every rank.
            op: The reduction.
            out: Receives the result. By default `array` is overwritten.

        Returns:
            `out` if it was given, and otherwise `array`.
        """
        return _native.all_reduce(self._core, array, op, out, self._issue)

    def reduce(self, array: Any, op: Op = "sum", *, root: int = 0, out: Any = None) -> Result:
        """Reduce an array elementwise over all ranks, into one rank.

        Args:
            array: The input. Has the same element count and dtype on every rank.
            op: The reduction.
            root: The rank that gets the result. Other ranks write nothing.
            out: Receives the result on `root`. By default `array` is overwritten there.

        Returns:
            On `root`, `out` if it was given, and otherwise `array`. None on other ranks.
        """
        return _native.reduce(self._core, array, op, root, out, self._issue)

    def broadcast(self, array: Any, root: int = 0) -> Result:
        """Copy one rank's array to all ranks.

        Args:
            array: The input on `root`, and the output on other ranks. Has the same element count
                and dtype on every rank.
            root: The rank that sends.

        Returns:
            `array`.
        """
        return _native.broadcast(self._core, array, root, self._issue)

    def all_gather(self, array: Any, *, out: Any = None) -> Result:
        """Stack the arrays of all ranks, on every rank.

        Args:
            array: The input. Has the same element count and dtype on every rank.
            out: Receives the result. By default a new array is allocated.

        Returns:
            An array of shape `(size, *array.shape)`, in rank order.
        """
        return _native.all_gather(self._core, array, out, self._issue)

    def gather(self, array: Any, root: int = 0, *, out: Any = None) -> Result:
        """Stack the arrays of all ranks, on one rank.

        Args:
            array: The input. Has the same element count and dtype on every rank.
            root: The rank that gets the result.
            out: Receives the result on `root`. By default a new array is allocated.

        Returns:
            On `root`, an array of shape `(size, *array.shape)`. None on other ranks.
        """
        return _native.gather(self._core, array, root, out, self._issue)

    def scatter(self, array: Any, root: int = 0, *, out: Any = None) -> Result:
        """Split one rank's array into pieces, and send piece r to rank r.

        Args:
            array: The input on `root`. Its first axis must be a multiple of `size`. On other ranks,
                only its shape and dtype are used, and it may be None if `out` is given.
            root: The rank that sends.
            out: Receives the result. By default a new array is allocated.

        Returns:
            This rank's piece.
        """
        return _native.scatter(self._core, array, root, out, self._issue)

    def reduce_scatter(self, array: Any, op: Op = "sum", *, out: Any = None) -> Result:
        """Reduce an array over all ranks, and give piece r of the result to rank r.

        Args:
            array: The input. Has the same element count and dtype on every rank. Its first axis
                must be a multiple of `size`.
            op: The reduction.
            out: Receives the result. By default a new array is allocated.

        Returns:
            This rank's piece of the reduced array.
        """
        return _native.reduce_scatter(self._core, array, op, out, self._issue)

    def all_to_all(self, array: Any, *, out: Any = None) -> Result:
        """Split each rank's array into pieces, and send piece r to rank r.

        Args:
            array: The input. Has the same element count and dtype on every rank. Its first axis
                must be a multiple of `size`.
            out: Receives the result. By default a new array is allocated.

        Returns:
            An array with the input's shape, whose piece r came from rank r.
        """
        return _native.all_to_all(self._core, array, out, self._issue)

    def all_gather_v(self, array: Any, *, out: Any = None) -> Result:
        """Concatenate the rows of all ranks. Each rank may have a different number of rows.

        Args:
            array: Shape `(rows, ...)`. The dtype and the other axes are the same on every rank.
            out: Receives the result. By default a new array is allocated. If its size is wrong,
                every rank raises `MismatchError`.

        Returns:
            The rows of all ranks, in rank order.
        """
        return _native.all_gather_v(self._core, array, None, None, out, self._issue)

    def reduce_scatter_v(
        self, array: Any, counts: Sequence[int], op: Op = "sum", *, out: Any = None
    ) -> Result:
        """Reduce an array over all ranks, and give each rank a different number of rows.

        Args:
            array: Shape `(sum(counts), ...)`, the same on every rank.
            counts: How many rows each rank gets. It has `size` entries, the same on every rank.
            op: The reduction.
            out: Receives the result. By default a new array is allocated.

        Returns:
            This rank's `counts[rank]` rows of the reduced array.
        """
        return _native.reduce_scatter_v(self._core, array, counts, op, out, self._issue)

    def all_to_all_v(self, array: Any, counts: Sequence[int], *, out: Any = None) -> Result:
        """Send a different number of rows to each rank.

        Args:
            array: Shape `(sum(counts), ...)`, with the rows ordered by destination rank. The dtype
                and the other axes are the same on every rank.
            counts: How many rows this rank sends to each rank. It has `size` entries.
            out: Receives the result. By default a new array is allocated. If its size is wrong,
                every rank raises `MismatchError`.

        Returns:
            The received rows, ordered by source rank.
        """
        return _native.all_to_all_v(self._core, array, counts, None, out, self._issue)

    def broadcast_value(self, value: Any = None, root: int = 0) -> Result:
        """Send a small Python value from one rank to all ranks.

        Args:
            value: On `root`, anything that msgpack can pack into 16 MiB. Ignored on other ranks.
            root: The rank that sends.

        Returns:
            The unpacked value. Tuples become lists, also on `root`.
        """
        return _native.broadcast_value(self._core, value, pack, root, self._issue)

    def gather_values(self, value: Any, root: int = 0) -> Result:
        """Collect a small Python value from every rank, on one rank.

        Args:
            value: Anything that msgpack can pack into 16 MiB. Tuples become lists.
            root: The rank that gets the result.

        Returns:
            On `root`, a list of the values in rank order. None on other ranks.
        """
        return _native.gather_values(self._core, pack(value), root, self._issue)

    def all_gather_values(self, value: Any) -> Result:
        """Collect a small Python value from every rank, on every rank.

        Args:
            value: Anything that msgpack can pack into 16 MiB. Tuples become lists.

        Returns:
            A list of the values in rank order.
        """
        return _native.all_gather_values(self._core, pack(value), self._issue)

    def send(self, array: Any, peer: int, tag: int = 0) -> Result:
        """Send an array to one rank.

        The call ends when `array` may be reused. Up to 16 KiB, it does not wait for the receive,
        unless 2 MiB are already waiting at that peer. A larger send waits until it is received.

        Args:
            array: The data to send.
            peer: The rank that receives it. It may be this rank.
            tag: A 64-bit integer. Only a receive with the same tag matches.

        Returns:
            None.
        """
        return _native.send(self._core, array, peer, tag, self._issue)

    def recv(self, array: Any, peer: int, tag: int = 0) -> Result:
        """Receive a peer's oldest message with a given tag.

        Args:
            array: Receives the message.
            peer: The rank that sends it.
            tag: Only a message with this tag matches.

        Returns:
            `array`.

        Raises:
            MismatchError: The message has another element count or dtype than `array`.
        """
        return _native.recv(self._core, array, peer, tag, self._issue)

    def recv_any(self, array: Any, tag: int = 0) -> Result:
        """Receive a message from whichever rank sends first.

        Args:
            array: Receives the message.
            tag: Only a message with this tag matches.

        Returns:
            The rank that sent the message.

        Raises:
            MismatchError: The message has another element count or dtype than `array`.
            PeerLostError: All other ranks have died or left.
        """
        return _native.recv_any(self._core, array, tag, self._issue)

    def batch(self, entries: Iterable[Send | Recv]) -> Result:
        """Run several sends and receives together, so that their order cannot cause a deadlock.

        Args:
            entries: `Send` and `Recv` objects. If one fails, those that are still pending stop.

        Returns:
            None.
        """
        return _native.batch(self._core, entries, Send, Recv, self._issue)
