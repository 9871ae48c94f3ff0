"""The gets of a `MooncakeDistributedStore`."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.mooncake.backend import LEASE_S, Backend, Lists, extents, one_buffer_each
from kvpool.mooncake.buffers import BufferHandle
from kvpool.mooncake.calls import Calls
from kvpool.mooncake.codes import BAD_PARAMETERS, NOT_FOUND, OK
from kvpool.mooncake.ranges import flatten, read_ranges
from kvpool.pool.getting import Pinned

_Copy = TypeVar("_Copy")


class StoreGets(Calls):
    """The calls of a `MooncakeDistributedStore` that read values. Each leases what it finds."""

    def get(self, key: str) -> bytes:
        """Get a copy of a value.

        Args:
            key: The key.

        Returns:
            The value, or `b""` after a miss or a failure.
        """
        return self.get_batch([key])[0]

    def get_size(self, key: str) -> int:
        """Get the size of a value.

        Args:
            key: The key.

        Returns:
            The size in bytes, or a negative code: -704 for a miss.
        """
        return self._for_each([key], lambda it: it.read([key], lambda hits: None))[0]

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
            keys, one_buffer_each(buffer_ptrs), one_buffer_each(sizes)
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
        buffers = all_buffer_ptrs, all_sizes
        return self._for_each(keys, lambda it: it.get_into(keys, extents(*buffers)))

    def get_batch(self, keys: Sequence[str]) -> list[bytes]:
        """Like `get`, for several keys.

        Args:
            keys: The keys.

        Returns:
            For each key, its value, or `b""` after a miss or a failure.
        """
        return [each or b"" for each in self._copies(keys, bytes)]

    def get_buffer(self, key: str) -> BufferHandle | None:
        """Like `get`, but the copy has an address.

        Args:
            key: The key.

        Returns:
            The value, or None after a miss or a failure.
        """
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Sequence[str]) -> list[BufferHandle | None]:
        """Like `get_buffer`, for several keys.

        Args:
            keys: The keys.

        Returns:
            For each key, its value, or None after a miss or a failure.
        """
        return self._copies(keys, BufferHandle)

    def get_into_ranges(
        self,
        buffer_ptrs: Sequence[int],
        all_keys: Sequence[Sequence[str]],
        all_dst_offsets: Sequence[Lists],
        all_src_offsets: Sequence[Lists],
        all_sizes: Sequence[Lists],
    ) -> list[list[list[int]]]:
        """Copy ranges of several values into several buffers.

        Args:
            buffer_ptrs: Each buffer's address.
            all_keys: For each buffer, the keys that it gets ranges of.
            all_dst_offsets: By buffer, key and range: where the range goes in the buffer.
            all_src_offsets: By buffer, key and range: where the range begins in the value.
            all_sizes: By buffer, key and range: the range's size in bytes.

        Returns:
            By buffer, key and range: the bytes that were copied, or a negative code.
        """
        keys, shape = flatten(all_keys), [[len(it) for it in each] for each in all_dst_offsets]

        def read(backend: Backend) -> Array:
            if len(buffer_ptrs) != len(shape) or list(map(len, all_keys)) != list(map(len, shape)):
                raise UsageError("the buffers, the keys and the offsets differ in number")
            buffers = zip(buffer_ptrs, all_dst_offsets, strict=True)
            addresses = [[start + at for at in it] for start, each in buffers for it in each]
            return read_ranges(
                backend, keys, addresses, flatten(all_src_offsets), flatten(all_sizes)
            )

        codes = iter(self._for_each(range(sum(flatten(shape))), read))
        return [[list(islice(codes, count)) for count in counts] for counts in shape]

    def batch_get_session_start(self, keys: Sequence[str]) -> list[int]:
        """Lease values, and allow `batch_get_into_multi_buffer_ranges` on them.

        Args:
            keys: The keys.

        Returns:
            For each key, 0 or a negative code.
        """
        codes = self._for_each(keys, lambda it: np.where(it.exists(keys, LEASE_S), OK, NOT_FOUND))
        self._get_sessions.update(key for key, code in zip(keys, codes, strict=True) if code == OK)
        return codes

    def batch_get_into_multi_buffer_ranges(
        self, keys: Sequence[str], all_buffer_ptrs: Lists, all_sizes: Lists, all_src_offsets: Lists
    ) -> list[int]:
        """Copy ranges of values for which `batch_get_session_start` has succeeded.

        Args:
            keys: The keys.
            all_buffer_ptrs: For each key, the address that each range goes to.
            all_sizes: For each key, each range's size in bytes.
            all_src_offsets: For each key, where each range begins in the value.

        Returns:
            For each key, the bytes that were copied, or a negative code.
        """

        def read(backend: Backend) -> list[int]:
            codes = read_ranges(backend, keys, all_buffer_ptrs, all_src_offsets, all_sizes)
            by_key = np.split(codes, np.cumsum([len(each) for each in all_sizes]))
            return [
                BAD_PARAMETERS if key not in self._get_sessions else its.min(initial=0) or its.sum()
                for key, its in zip(keys, by_key, strict=False)
            ]

        return self._for_each(keys, read)

    def batch_get_session_end(self, keys: Sequence[str]) -> int:
        """End what `batch_get_session_start` has begun. The leases go on until their time.

        Args:
            keys: The keys.

        Returns:
            0.
        """
        self._get_sessions.difference_update(keys)
        return OK

    def _copies(
        self, keys: Sequence[str], kind: Callable[[memoryview], _Copy]
    ) -> list[_Copy | None]:
        copies: list[_Copy | None] = [None] * len(keys)

        def copy(hits: Pinned) -> None:
            views = hits.pool.views(hits.offsets, hits.sizes)
            for position, view in zip(hits.positions, views, strict=True):
                copies[position] = kind(view.data)

        self._for_each(keys, lambda it: it.read(keys, copy))
        return copies
