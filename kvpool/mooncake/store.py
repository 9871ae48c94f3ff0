"""`MooncakeDistributedStore`: a client of the pool that has the master's address for its name."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from hixl.base.arrays import Array
from hixl.base.units import MiB, parse_bytes
from hixl.errors import HixlError, PeerLostError, UsageError
from kvpool.errors import PoolFullError
from kvpool.keys import as_keys
from kvpool.mooncake.codes import (
    BAD_PARAMETERS,
    FAILED,
    NO_SPACE,
    NOT_FOUND,
    OK,
    RPC_FAILED,
    log,
    or_else,
)
from kvpool.pool.client import Client, connect
from kvpool.pool.pool import Pool
from kvpool.pool.values import Extents

_WAIT_S = 0.1

Lists = Sequence[Sequence[int]]


@dataclass
class ReplicateConfig:
    """Accepted, and of no effect: a host's pool has one copy, and evicts by its own policy."""

    replica_num: int = 1
    soft_pin_action: Any = None
    soft_pin_ttl_ms: int | None = None
    with_soft_pin: bool = False
    with_hard_pin: bool = False
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    prefer_alloc_in_same_node: bool = False
    group_ids: list[str] | None = None


@dataclass(frozen=True)
class _Replica:
    def is_memory_replica(self) -> bool:
        return True

    def is_disk_replica(self) -> bool:
        return False

    is_local_disk_replica = is_disk_replica


class MooncakeDistributedStore:
    """Safe from any thread. A multi-buffer value is its pieces end to end."""

    def __init__(self) -> None:
        self._connected: Client | None = None
        self._pool: Pool | None = None
        self._capacity_bytes = 0
        self._version = ""  # of all that it puts, so that `remove_all` spares others' values

    @or_else(FAILED)
    def setup(
        self,
        local_hostname: str | dict[str, Any],
        metadata_server: str = "",
        global_segment_size: int | str = 16 * MiB,
        local_buffer_size: int = 16 * MiB,
        protocol: str = "tcp",
        rdma_devices: str = "",
        master_server_addr: str = "127.0.0.1:50051",
        engine: Any = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
    ) -> int:
        """If no pool of that name is running, this process holds one of `global_segment_size`."""
        if isinstance(config := local_hostname, dict):
            global_segment_size = config.get("global_segment_size", global_segment_size)
            master_server_addr = config.get("master_server_addr", master_server_addr)
            tenant_id = config.get("tenant_id", tenant_id)
        self._capacity_bytes = parse_bytes(str(global_segment_size))
        self._version = f"mooncake {tenant_id!r}"
        self._hold_pool(master_server_addr)
        self._connected = connect(master_server_addr)
        return OK

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        return self.setup("", global_segment_size=0, master_server_addr=server_address)

    def close(self) -> int:
        self._connected = None
        if self._pool is not None:
            self._pool.close()
        return OK

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Any memory will do, registered or not."""
        return OK if self._connected and buffer_ptr > 0 and size > 0 else BAD_PARAMETERS

    def unregister_buffer(self, buffer_ptr: int) -> int:
        return OK if self._connected else BAD_PARAMETERS

    def is_exist(self, key: str) -> int:
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        return self._for_each(keys, lambda: map(int, self._client.contains(self._keys(keys))))

    def batch_get_replica_desc(self, keys: Sequence[str]) -> dict[str, list[_Replica]]:
        found = zip(keys, self.batch_is_exist(keys), strict=True)
        return {key: [_Replica()] for key, code in found if code > 0}

    def put(self, key: str, value: Any, config: Any = None) -> int:
        data = np.frombuffer(value, np.uint8)
        return self.put_from(key, data.ctypes.data, data.nbytes)

    def put_from(self, key: str, buffer_ptr: int, size: int, config: Any = None) -> int:
        return self.batch_put_from([key], [buffer_ptr], [size])[0]

    def batch_put_from(
        self,
        keys: Sequence[str],
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: Any = None,
    ) -> list[int]:
        return self.batch_put_from_multi_buffers(keys, _singly(buffer_ptrs), _singly(sizes))

    def batch_put_from_multi_buffers(
        self, keys: Sequence[str], all_buffer_ptrs: Lists, all_sizes: Lists, config: Any = None
    ) -> list[int]:
        """A key that is there keeps its value, and counts as a success."""

        def put() -> Array:
            values = _extents(keys, all_buffer_ptrs, all_sizes)
            codes = np.where(values.sizes > 0, NO_SPACE, BAD_PARAMETERS)
            chosen = np.flatnonzero((values.sizes > 0) & (values.sizes <= self._capacity()))
            names, values = self._keys([keys[at] for at in chosen.tolist()]), values.subset(chosen)
            with suppress(PoolFullError):
                are_held = self._client._put(names, values, self._version, _WAIT_S)
                codes[chosen[np.array(are_held, bool)]] = OK
            return codes

        return self._for_each(keys, put)

    @or_else(b"")
    def get(self, key: str) -> bytes:
        with self._client.borrow(self._keys([key])) as (view,):
            return b"" if view is None else view.tobytes()

    @or_else(RPC_FAILED)
    def get_size(self, key: str) -> int:
        with self._client.borrow(self._keys([key])) as (view,):
            return NOT_FOUND if view is None else view.nbytes

    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(
        self, keys: Sequence[str], buffer_ptrs: Sequence[int], sizes: Sequence[int]
    ) -> list[int]:
        return self.batch_get_into_multi_buffers(keys, _singly(buffer_ptrs), _singly(sizes))

    def batch_get_into_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Lists,
        all_sizes: Lists,
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        """For each key, the bytes that were read. The buffers may have room for more."""

        def get() -> Array:
            rooms, codes = _extents(keys, all_buffer_ptrs, all_sizes), np.full(len(keys), NOT_FOUND)
            with self._client._pinned(self._keys(keys)) as found:
                for memory, positions, offsets, sizes in found:
                    fits = sizes <= rooms.sizes[positions]
                    codes[positions] = np.where(fits, sizes, BAD_PARAMETERS)
                    targets = rooms.cut_to(np.maximum(codes, 0))
                    targets.copy(positions[fits], memory.ctypes.data + offsets[fits], False)
            return codes

        return self._for_each(keys, get)

    def remove(self, key: str, force: bool = False) -> int:
        return self.batch_remove([key])[0]

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        """There are no leases to force: whoever is reading a value keeps it until the end."""
        return self._for_each(
            keys, lambda: np.where(self._client.remove(self._keys(keys)), OK, NOT_FOUND)
        )

    @or_else(FAILED)
    def remove_all(self, force: bool = False) -> int:
        return self._client.invalidate(self._version)

    @property
    def _client(self) -> Client:
        if self._connected is None:
            raise UsageError("the store is not set up")
        return self._connected

    def _hold_pool(self, address: str) -> None:
        if self._capacity_bytes:
            with suppress(UsageError):  # another process does
                self._pool = Pool(self._capacity_bytes, address=address)

    def _capacity(self) -> int:
        """If the pool's holder has ended, this process takes over."""
        try:
            return self._client._connect().readable.nbytes
        except PeerLostError:
            self._hold_pool(self._client.address)
            return self._client._connect().readable.nbytes

    def _keys(self, keys: Sequence[str]) -> list[bytes]:
        return as_keys([f"{self._version} {key}" for key in keys])

    def _for_each(self, keys: Sequence[str], action: Callable[[], Any]) -> list[int]:
        try:
            return [int(code) for code in action()]
        except HixlError as error:
            log.warning("hixl: a call in Mooncake's style failed: %s", error)
            return [BAD_PARAMETERS if isinstance(error, UsageError) else RPC_FAILED] * len(keys)


def _singly(values: Sequence[int]) -> Lists:
    return [[value] for value in values]


def _extents(keys: Sequence[str], addresses: Lists, sizes: Lists) -> Extents:
    counts = [len(each) for each in addresses]
    if len(counts) != len(keys) or counts != [len(each) for each in sizes]:
        raise UsageError("the keys, the pointers and the sizes differ in number")
    starts, lengths = (np.fromiter(chain(*each), np.int64) for each in (addresses, sizes))
    if np.any(lengths < 0) or np.any(starts[lengths > 0] <= 0):
        raise UsageError("a pointer is null, or a size is negative")
    return Extents(starts, lengths, counts)
