"""Mooncake's `MooncakeDistributedStore`, as a client of pools.

It also has the other names that programs import from `mooncake.store`.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from hixl.base.units import MiB, parse_bytes
from kvpool.mooncake.backend import LEASE_S, Backend
from kvpool.mooncake.buffers import BufferHandle as BufferHandle
from kvpool.mooncake.buffers import MooncakeHostMemAllocator as MooncakeHostMemAllocator
from kvpool.mooncake.buffers import Replica
from kvpool.mooncake.codes import BAD_PARAMETERS, FAILED, OK, log, on_error_return
from kvpool.mooncake.config import ObjectDataType as ObjectDataType
from kvpool.mooncake.config import ReplicateConfig as ReplicateConfig
from kvpool.mooncake.config import SoftPinAction as SoftPinAction
from kvpool.mooncake.gets import StoreGets
from kvpool.mooncake.puts import StorePuts


class MooncakeDistributedStore(StorePuts, StoreGets):
    """A key-value store with Mooncake's interface. Call `setup` first. Thread-safe.

    A get or an `is_exist` leases the values that it finds for 10 seconds. They are then not
    evicted, but can still be removed.

    A method that fails returns a negative code, and logs any error to the `hixl` logger. The codes
    are -200 (no space), -600 (bad arguments, or no `setup`), -704 (key not found) and -900 (a
    pool did not reply).
    """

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
        """Join the store at `master_server_addr`, after leaving any earlier one.

        Args:
            local_hostname: The name of this client's segment, or a dict of these arguments by name.
            metadata_server: Ignored.
            global_segment_size: The memory that this client adds to the store, in bytes or as text
                such as "1GB". It adds none if the address is that of a pool on this host.
            local_buffer_size: Ignored.
            protocol: Ignored.
            rdma_devices: Ignored.
            master_server_addr: A pool's address, as for `kvpool.connect`. If no pool runs there, it
                is a name by which the clients on this host find each other.
            engine: Ignored.
            enable_ssd_offload: Ignored.
            ssd_offload_path: Ignored.
            tenant_id: Each tenant has separate keys, and its own part of each pool.

        Returns:
            0, or -1 on failure.
        """
        if isinstance(config := local_hostname, dict):
            local_hostname = config.get("local_hostname", "")
            global_segment_size = config.get("global_segment_size", global_segment_size)
            master_server_addr = config.get("master_server_addr", master_server_addr)
            tenant_id = config.get("tenant_id", tenant_id)
        hostname, segment_bytes = str(local_hostname), parse_bytes(str(global_segment_size))
        if ":" not in hostname:  # Mooncake adds a free port, which tells a host's segments apart
            hostname += f":{10_000 + secrets.randbelow(55_536)}"
        self.close()
        self._connected = Backend(master_server_addr, hostname, segment_bytes, tenant_id)
        return OK

    @on_error_return(FAILED)
    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Like `setup`, but add no segment, and fail if the store has none.

        Args:
            mem_pool_size: Ignored.
            local_buffer_size: Ignored.
            server_address: The pool's address.

        Returns:
            0, or -1 on failure.
        """
        code = self.setup("", global_segment_size=0, master_server_addr=server_address)
        if code == OK and not self._backend.segments():
            self.close()
            log.warning("hixl: no pool is running at %r", server_address)
            return FAILED
        return code

    def get_hostname(self) -> str:
        """Get the name of this client's segment, for `ReplicateConfig.preferred_segment`.

        Returns:
            The `local_hostname` of `setup`, with a number in place of a missing port. Before
            `setup` it is empty.
        """
        return "" if self._connected is None else self._connected.hostname

    def close(self) -> int:
        """Leave the store, which loses the values in this client's segment. Idempotent.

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
        """Check whether a key is stored, and lease its value.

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
        return self._for_each(keys, lambda it: it.exists(keys, LEASE_S))

    def batch_probe_key(self, keys: Sequence[str]) -> list[int]:
        """Like `batch_is_exist`, but lease nothing.

        Args:
            keys: The keys.

        Returns:
            For each key, 1, 0 or a negative code.
        """
        return self._for_each(keys, lambda it: it.exists(keys, 0))

    def get_replica_desc(self, key: str) -> list[Replica]:
        """Describe where a value is stored.

        Args:
            key: The key.

        Returns:
            An object for each copy. `get_memory_descriptor().buffer_descriptor` has its `size`, and
            its segment's name as `transport_endpoint`.
        """
        return self.batch_get_replica_desc([key]).get(key, [])

    def batch_get_replica_desc(self, keys: Sequence[str]) -> dict[str, list[Replica]]:
        """Like `get_replica_desc`, for several keys.

        Args:
            keys: The keys.

        Returns:
            The copies of each key that is stored.
        """
        found: dict[str, list[Replica]] = {}

        def describe(backend: Backend) -> list[int]:
            for key, hostname, nbytes in backend.replicas(list(dict.fromkeys(keys))):
                found.setdefault(key, []).append(Replica(hostname, nbytes))
            return []

        self._for_each(keys, describe)
        return found

    def remove(self, key: str, force: bool = False) -> int:
        """Remove a value. A get that is already copying it still succeeds.

        Args:
            key: The key.
            force: Has no effect: a leased value is removed too.

        Returns:
            0, or a negative code.
        """
        return self.batch_remove([key], force)[0]

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        """Like `remove`, for several keys.

        Args:
            keys: The keys.
            force: Has no effect.

        Returns:
            For each key, 0 or a negative code.
        """
        return self._for_each(keys, lambda it: it.remove(keys))

    @on_error_return(FAILED)
    def remove_all(self, force: bool = False) -> int:
        """Remove all values of this store's tenant.

        Args:
            force: Has no effect.

        Returns:
            How many copies were removed, or -1 on failure.
        """
        return self._backend.remove_all()
