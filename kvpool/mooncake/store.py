"""Mooncake's `MooncakeDistributedStore`, as a client of a pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hixl.base.units import MiB, parse_bytes
from hixl.errors import HixlError, UsageError
from kvpool.mooncake.backend import Backend, Lists
from kvpool.mooncake.codes import (
    BAD_PARAMETERS,
    FAILED,
    NOT_FOUND,
    OK,
    RPC_FAILED,
    log,
    on_error_return,
)


@dataclass(frozen=True)
class _Replica:
    def is_memory_replica(self) -> bool:
        return True

    def is_disk_replica(self) -> bool:
        return False

    is_local_disk_replica = is_disk_replica


class MooncakeDistributedStore:
    """A key-value store with Mooncake's interface. Call `setup` first. Thread-safe.

    A method that fails returns a negative code, and logs any error to the `hixl` logger. The codes
    are -200 (no space), -600 (bad arguments, or no `setup`), -704 (key not found) and -900 (the
    pool did not reply).
    """

    def __init__(self) -> None:
        self._connected: Backend | None = None

    @on_error_return(FAILED)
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
        """Connect to the pool whose address is `master_server_addr`, on this host.

        Args:
            local_hostname: A dict of these arguments by name. A string is ignored.
            metadata_server: Ignored.
            global_segment_size: If no pool is running, this process starts one of this size, in
                bytes or as text such as "1GB". With 0, it never starts one.
            local_buffer_size: Ignored.
            protocol: Ignored.
            rdma_devices: Ignored.
            master_server_addr: The pool's address. It is only a name: no port is opened.
            engine: Ignored.
            enable_ssd_offload: Ignored.
            ssd_offload_path: Ignored.
            tenant_id: Each tenant has separate keys.

        Returns:
            0, or -1 on failure.
        """
        if isinstance(config := local_hostname, dict):
            global_segment_size = config.get("global_segment_size", global_segment_size)
            master_server_addr = config.get("master_server_addr", master_server_addr)
            tenant_id = config.get("tenant_id", tenant_id)
        capacity_bytes = parse_bytes(str(global_segment_size))
        pool = None if self._connected is None else self._connected.pool
        self._connected = Backend(master_server_addr, capacity_bytes, tenant_id, pool)
        return OK

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Like `setup`, but never start a pool.

        Args:
            mem_pool_size: Ignored.
            local_buffer_size: Ignored.
            server_address: The pool's address.

        Returns:
            0, or -1 on failure.
        """
        return self.setup("", global_segment_size=0, master_server_addr=server_address)

    def close(self) -> int:
        """Disconnect, and close the pool if this store started it. Idempotent.

        Returns:
            0.
        """
        backend, self._connected = self._connected, None
        if backend is not None:
            backend.close()
        return OK

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Only check the arguments. Puts and gets accept any host memory, registered or not.

        Args:
            buffer_ptr: The buffer's address.
            size: Its size in bytes.

        Returns:
            0, or -600 before `setup` or if an argument is not positive.
        """
        return OK if self._connected and buffer_ptr > 0 and size > 0 else BAD_PARAMETERS

    def unregister_buffer(self, buffer_ptr: int) -> int:
        """Do nothing, because buffers need no registration.

        Args:
            buffer_ptr: Ignored.

        Returns:
            0, or -600 before `setup`.
        """
        return OK if self._connected else BAD_PARAMETERS

    def is_exist(self, key: str) -> int:
        """Check whether a key is stored. It may still be evicted before a later get.

        Args:
            key: The key.

        Returns:
            1 if it is stored, 0 if not, or a negative code.
        """
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        """Like `is_exist`, for several keys.

        Args:
            keys: The keys.

        Returns:
            For each key, 1, 0 or a negative code.
        """
        return self._for_each(keys, lambda it: it.client.contains(it.keys(keys)))

    def batch_get_replica_desc(self, keys: Sequence[str]) -> dict[str, list[_Replica]]:
        """Describe where keys are stored.

        Args:
            keys: The keys.

        Returns:
            For each stored key, a list of one object whose `is_memory_replica()` is True.
        """
        found = zip(keys, self.batch_is_exist(keys), strict=True)
        return {key: [_Replica()] for key, code in found if code > 0}

    def put(self, key: str, value: Any, config: Any = None) -> int:
        """Store a value. A key that is already stored keeps its value, and counts as a success.

        Args:
            key: The key.
            value: A contiguous bytes-like object. It must not be empty.
            config: Ignored.

        Returns:
            0, or a negative code.
        """
        data = np.frombuffer(value, np.uint8)
        return self.put_from(key, data.ctypes.data, data.nbytes)

    def put_from(self, key: str, buffer_ptr: int, size: int, config: Any = None) -> int:
        """Like `put`, from a raw pointer.

        Args:
            key: The key.
            buffer_ptr: The value's address.
            size: Its size in bytes.
            config: Ignored.

        Returns:
            0, or a negative code.
        """
        return self.batch_put_from([key], [buffer_ptr], [size])[0]

    def batch_put_from(
        self,
        keys: Sequence[str],
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: Any = None,
    ) -> list[int]:
        """Like `put_from`, for several keys.

        Args:
            keys: The keys.
            buffer_ptrs: Each value's address.
            sizes: Each value's size in bytes.
            config: Ignored.

        Returns:
            For each key, 0 or a negative code.
        """
        return self.batch_put_from_multi_buffers(
            keys, _one_buffer_each(buffer_ptrs), _one_buffer_each(sizes)
        )

    def batch_put_from_multi_buffers(
        self, keys: Sequence[str], all_buffer_ptrs: Lists, all_sizes: Lists, config: Any = None
    ) -> list[int]:
        """Like `batch_put_from`, but each value is the concatenation of several buffers.

        Args:
            keys: The keys.
            all_buffer_ptrs: For each key, the addresses of its buffers.
            all_sizes: For each key, the sizes of its buffers in bytes.
            config: Ignored.

        Returns:
            For each key, 0 or a negative code.
        """
        return self._for_each(keys, lambda it: it.put(keys, all_buffer_ptrs, all_sizes))

    @on_error_return(b"")
    def get(self, key: str) -> bytes:
        """Get a copy of a value.

        Args:
            key: The key.

        Returns:
            The value, or `b""` after a miss or a failure.
        """
        backend = self._backend
        with backend.client.borrow(backend.keys([key])) as (view,):
            return b"" if view is None else view.tobytes()

    @on_error_return(RPC_FAILED)
    def get_size(self, key: str) -> int:
        """Get the size of a value.

        Args:
            key: The key.

        Returns:
            The size in bytes, -704 for a miss, or -900 on failure.
        """
        backend = self._backend
        with backend.client.borrow(backend.keys([key])) as (view,):
            return NOT_FOUND if view is None else view.nbytes

    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        """Copy a value to a raw pointer.

        Args:
            key: The key.
            buffer_ptr: The buffer's address.
            size: The buffer's size in bytes. It may be larger than the value.

        Returns:
            The value's size in bytes, or a negative code: -600 if the buffer is too small.
        """
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(
        self, keys: Sequence[str], buffer_ptrs: Sequence[int], sizes: Sequence[int]
    ) -> list[int]:
        """Like `get_into`, for several keys.

        Args:
            keys: The keys.
            buffer_ptrs: Each buffer's address.
            sizes: Each buffer's size in bytes.

        Returns:
            For each key, its value's size in bytes or a negative code.
        """
        return self.batch_get_into_multi_buffers(
            keys, _one_buffer_each(buffer_ptrs), _one_buffer_each(sizes)
        )

    def batch_get_into_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Lists,
        all_sizes: Lists,
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        """Like `batch_get_into`, but each value fills several buffers, in order.

        Args:
            keys: The keys.
            all_buffer_ptrs: For each key, the addresses of its buffers.
            all_sizes: For each key, the sizes of its buffers in bytes.
            prefer_alloc_in_same_node: Ignored.

        Returns:
            For each key, its value's size in bytes or a negative code.
        """
        return self._for_each(keys, lambda it: it.get(keys, all_buffer_ptrs, all_sizes))

    def remove(self, key: str, force: bool = False) -> int:
        """Remove a value. A get that is already copying it still succeeds.

        Args:
            key: The key.
            force: Ignored, because values have no leases.

        Returns:
            0, or a negative code.
        """
        return self.batch_remove([key])[0]

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        """Like `remove`, for several keys.

        Args:
            keys: The keys.
            force: Ignored.

        Returns:
            For each key, 0 or a negative code.
        """
        return self._for_each(
            keys, lambda it: np.where(it.client.remove(it.keys(keys)), OK, NOT_FOUND)
        )

    @on_error_return(FAILED)
    def remove_all(self, force: bool = False) -> int:
        """Remove all values of this store's tenant.

        Args:
            force: Ignored.

        Returns:
            How many values this host had, or -1 on failure.
        """
        return self._backend.client.invalidate(self._backend.version)

    @property
    def _backend(self) -> Backend:
        if self._connected is None:
            raise UsageError("the store is not set up")
        return self._connected

    def _for_each(self, keys: Sequence[str], action: Callable[[Backend], Any]) -> list[int]:
        try:
            return [int(code) for code in action(self._backend)]
        except HixlError as error:
            log.warning("hixl: a Mooncake-compatible call failed: %s", error)
            return [BAD_PARAMETERS if isinstance(error, UsageError) else RPC_FAILED] * len(keys)


def _one_buffer_each(values: Sequence[int]) -> Lists:
    return [[value] for value in values]
