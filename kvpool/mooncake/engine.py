"""Mooncake's `TransferEngine`, on top of `hixl.Engine`."""

import itertools
import re
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hixl import Engine, Region
from hixl.base.arrays import Array, memory_at
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import HixlError, UsageError
from kvpool.mooncake.codes import FAILED, OK, on_error_return
from kvpool.mooncake.peers import CATALOGUE, Batch, Peers

_OVERLAPS, _UNREACHABLE = -7, -102

Integers = Sequence[int]


class TransferEngine:
    """Reads and writes the registered memory of other processes, by raw addresses. Thread-safe.

    Call `initialize` first. Registered memory must stay allocated until it is unregistered. A
    method that fails returns a code, and logs the reason to the `hixl` logger.
    """

    def __init__(self) -> None:
        self._started: Engine | None = None
        self._lock = threading.Lock()
        self._regions: dict[int, Region] = {}
        self._spans: Array = np.zeros((2, 1), "<i8")  # the catalogue, which is never empty
        self._catalogue: Region | None = None
        self._peers = Peers()
        self._batches: dict[int, Batch] = {}
        self._batch_ids = itertools.count(1)

    @on_error_return(FAILED)
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Start listening on a free port.

        Args:
            local_hostname: The host to listen on. A port in it is ignored, and so is a
                device, as in `HOST:PORT:npu_0`.
            metadata_server: Must be "P2PHANDSHAKE".
            protocol: Ignored.
            device_name: Ignored.

        Returns:
            0, or -1 on failure.
        """
        self._started = _start_engine(local_hostname, metadata_server)
        self._publish(self._spans)
        return OK

    def get_rpc_port(self) -> int:
        """Get the port that `initialize` has chosen.

        Returns:
            The port. Peers name this engine as `HOST:PORT`.

        Raises:
            UsageError: The engine has not been initialized.
        """
        return int(self._engine.address.rpartition(":")[2])

    def get_engine(self) -> "TransferEngine":
        """Get the object for the `engine` argument of a store's `setup`.

        Returns:
            This engine.
        """
        return self

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """Let peers read and write a range of host memory.

        Args:
            buffer_addr: The range's address.
            capacity: Its size in bytes.
            location: Ignored.

        Returns:
            0, -7 if the range overlaps a registered one, or -1 on another failure.
        """
        return self.batch_register_memory([buffer_addr], [capacity])

    def unregister_memory(self, buffer_addr: int) -> int:
        """End the peers' access to a range. After this has returned 0, no peer writes there.

        Args:
            buffer_addr: The address that was registered. An unknown address is ignored.

        Returns:
            0, or -1 on failure.
        """
        return self.batch_unregister_memory([buffer_addr])

    @on_error_return(FAILED)
    def batch_register_memory(
        self, buffer_addresses: Integers, capacities: Integers, location: str = "*"
    ) -> int:
        """Like `register_memory`, for several ranges.

        Args:
            buffer_addresses: Each range's address.
            capacities: Each range's size in bytes.
            location: Ignored.

        Returns:
            0, -7 if any ranges overlap, or -1 on another failure.
        """
        starts, sizes = _columns(buffer_addresses, capacities)
        with self._lock:
            order = np.argsort(starts)
            places = np.searchsorted(self._spans[0], starts[order])
            spans = np.insert(self._spans, places, [starts[order], sizes[order]], axis=1)
            if np.any(spans[0, :-1] + np.maximum(spans[1, :-1], 1) > spans[0, 1:]):
                return _OVERLAPS
            self._regions |= {
                start: self._engine.register(memory_at(start, size), name=f"{start:x}+{size:x}")
                for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
            }
            self._publish(spans)
        return OK

    @on_error_return(FAILED)
    def batch_unregister_memory(self, buffer_addresses: Integers) -> int:
        """Like `unregister_memory`, for several ranges.

        Args:
            buffer_addresses: The addresses that were registered.

        Returns:
            0, or -1 on failure.
        """
        with self._lock:
            closed = []
            try:
                for start in buffer_addresses:
                    if region := self._regions.get(start):
                        region.close()
                        del self._regions[start]
                        closed.append(start)
            finally:
                places = np.searchsorted(self._spans[0], np.array(closed, np.int64))
                self._publish(np.delete(self._spans, places, axis=1))
        return OK

    @on_error_return(_UNREACHABLE)
    def send_probe(self, peer_server_name: str) -> int:
        """Check that a peer can be reached.

        Args:
            peer_server_name: The peer's `HOST:PORT`.

        Returns:
            0, or -102 if it cannot be reached.
        """
        self._peers.look_up(self._engine, _without_device(peer_server_name))
        return OK

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Read one block from a peer, and wait for it.

        Args:
            target_hostname: The peer's `HOST:PORT`.
            buffer: The local address.
            peer_buffer_address: The address in the peer's registered memory.
            length: The number of bytes.
            transport_hint: Ignored.

        Returns:
            0, or -1 on failure.
        """
        return self._transfer(False, target_hostname, [buffer], [peer_buffer_address], [length])

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Write one block to a peer, and wait for it.

        Args:
            target_hostname: The peer's `HOST:PORT`.
            buffer: The local address.
            peer_buffer_address: The address in the peer's registered memory.
            length: The number of bytes.
            transport_hint: Ignored.

        Returns:
            0, or -1 on failure.
        """
        return self._transfer(True, target_hostname, [buffer], [peer_buffer_address], [length])

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        transport_hint: str = "",
    ) -> int:
        """Read several blocks from a peer, and wait for them.

        Args:
            target_hostname: The peer's `HOST:PORT`.
            buffers: Each block's local address.
            peer_buffer_addresses: Each block's address in the peer's registered memory.
            lengths: Each block's size in bytes.
            transport_hint: Ignored.

        Returns:
            0, or -1 on failure.
        """
        return self._transfer(False, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        transport_hint: str = "",
    ) -> int:
        """Write several blocks to a peer, and wait for them.

        Args:
            target_hostname: The peer's `HOST:PORT`.
            buffers: Each block's local address.
            peer_buffer_addresses: Each block's address in the peer's registered memory.
            lengths: Each block's size in bytes.
            transport_hint: Ignored.

        Returns:
            0, or -1 on failure.
        """
        return self._transfer(True, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        transport_hint: str = "",
    ) -> int:
        """Start reading several blocks from a peer.

        Args:
            target_hostname: The peer's `HOST:PORT`.
            buffers: Each block's local address.
            peer_buffer_addresses: Each block's address in the peer's registered memory.
            lengths: Each block's size in bytes.
            transport_hint: Ignored.

        Returns:
            An id for `get_batch_transfer_status`, or 0 on failure.
        """
        return self._begin(False, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        transport_hint: str = "",
    ) -> int:
        """Start writing several blocks to a peer.

        Args:
            target_hostname: The peer's `HOST:PORT`.
            buffers: Each block's local address.
            peer_buffer_addresses: Each block's address in the peer's registered memory.
            lengths: Each block's size in bytes.
            transport_hint: Ignored.

        Returns:
            An id for `get_batch_transfer_status`, or 0 on failure.
        """
        return self._begin(True, target_hostname, buffers, peer_buffer_addresses, lengths)

    def get_batch_transfer_status(self, batch_ids: Integers) -> int:
        """Wait until asynchronous batches have ended.

        Args:
            batch_ids: The batches' ids. Each id can be used only once.

        Returns:
            0, or -1 if any batch failed or is unknown.
        """
        batches = [self._batches.pop(each, None) for each in batch_ids]
        codes = [FAILED if each is None else self._peers.finish(each) for each in batches]
        return min(codes, default=OK)

    def close(self) -> None:
        """Stop the engine. Mooncake has no such call: its engine closes with its last reference.

        This engine does so too, if that reference is dropped on the main thread.
        """
        if self._started is not None:
            self._started.close()

    def __del__(self) -> None:
        if self._started is not None and threading.current_thread() is threading.main_thread():
            with suppress(HixlError):
                self.close()

    @property
    def _engine(self) -> Engine:
        if self._started is None:
            raise UsageError("the engine has not been initialized")
        return self._started

    def _publish(self, spans: Array) -> None:
        old, self._spans = self._catalogue, np.ascontiguousarray(spans)
        self._catalogue = self._engine.register(self._spans, writable=False, name=CATALOGUE)
        if old is not None:
            old.close()

    def _transfer(self, writes: bool, name: str, *blocks: Integers) -> int:
        return self.get_batch_transfer_status([self._begin(writes, name, *blocks)])

    @on_error_return(0)
    def _begin(self, writes: bool, name: str, *lists: Integers) -> int:
        batch = self._peers.begin(self._engine, writes, _without_device(name), _columns(*lists))
        self._batches[batch_id := next(self._batch_ids)] = batch
        return batch_id


def _start_engine(local_hostname: str, metadata_server: str) -> Engine:
    if metadata_server != "P2PHANDSHAKE":
        raise UsageError(f"the only metadata server is P2PHANDSHAKE, not {metadata_server!r}")
    timeout_s = max(5, parse_seconds(Settings.from_environment().mooncake_timeout))
    return Engine(listen=f"{_host_of(_without_device(local_hostname))}:0", timeout_s=timeout_s)


def _without_device(name: str) -> str:
    """Turn `HOST:PORT:npu_0` into `HOST:PORT`. If another port follows, that one counts."""
    if (match := re.fullmatch(r"(.+):(\d+):npu_\d+(?::(\d+))?", name)) is None:
        return name
    return f"{_host_of(match[1])}:{match[3] or match[2]}"


def _host_of(name: str) -> str:
    """Return the host of `HOST` or `HOST:PORT`. An IPv6 address gets brackets."""
    if name.startswith("["):
        return name.partition("]")[0] + "]"
    return f"[{name}]" if name.count(":") > 1 else name.partition(":")[0]


def _columns(*lists: Integers) -> Array:
    """Check lists of addresses and a last list of sizes, and return them as one array."""
    try:
        columns = np.array(lists, np.int64)
    except (ValueError, OverflowError):
        raise UsageError("the lists differ in length, or hold other things than integers") from None
    if columns.size and not (
        columns[:-1].min() > 0 and columns[-1].min() >= 0 and columns.max() < 1 << 56
    ):
        raise UsageError("an address or a size is out of range")
    return columns
