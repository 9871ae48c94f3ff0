"""The puts and upserts of a `MooncakeDistributedStore`."""

from collections.abc import Callable, Sequence
from typing import Any

from hixl.base.arrays import Array, as_array
from kvpool.mooncake.backend import Backend, Lists, extents, one_buffer_each
from kvpool.mooncake.calls import Calls
from kvpool.mooncake.codes import OK, on_error_return
from kvpool.pool.values import Arrays


class StorePuts(Calls):
    """The calls of a `MooncakeDistributedStore` that store values."""

    def put(self, key: str, value: Any, config: Any = None) -> int:
        """Store a value. A key that is already stored keeps its value, and counts as a success.

        Args:
            key: The key.
            value: A contiguous bytes-like object. It must not be empty.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0, or a negative code.
        """
        return self.put_batch([key], [value], config)

    def put_from(self, key: str, buffer_ptr: int, size: int, config: Any = None) -> int:
        """Like `put`, from a raw pointer.

        Args:
            key: The key.
            buffer_ptr: The value's address.
            size: Its size in bytes.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0, or a negative code.
        """
        return self.batch_put_from([key], [buffer_ptr], [size], config)[0]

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
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            For each key, 0 or a negative code.
        """
        return self.batch_put_from_multi_buffers(
            keys, one_buffer_each(buffer_ptrs), one_buffer_each(sizes), config
        )

    def batch_put_from_multi_buffers(
        self, keys: Sequence[str], all_buffer_ptrs: Lists, all_sizes: Lists, config: Any = None
    ) -> list[int]:
        """Like `batch_put_from`, but each value is the concatenation of several buffers.

        Args:
            keys: The keys.
            all_buffer_ptrs: For each key, the addresses of its buffers.
            all_sizes: For each key, the sizes of its buffers in bytes.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            For each key, 0 or a negative code.
        """
        buffers = all_buffer_ptrs, all_sizes
        return self._for_each(keys, lambda it: it.put(keys, extents(*buffers), config))

    def put_parts(self, key: str, *parts: Any, config: Any = None) -> int:
        """Like `put`, for a value that is the concatenation of several parts.

        Args:
            key: The key.
            *parts: Bytes-like objects. If all are empty, the call succeeds and changes nothing.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0, or a negative code.
        """
        return OK if _are_empty(parts) else self.put_batch([key], [parts], config)

    def put_batch(self, keys: Sequence[str], values: Sequence[Any], config: Any = None) -> int:
        """Like `put`, for several keys.

        Args:
            keys: The keys.
            values: One bytes-like object for each key.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0 if all values are stored, or else the first negative code.
        """
        return self._store_all(Backend.put, keys, values, config)

    def upsert(self, key: str, value: Any, config: Any = None) -> int:
        """Like `put`, but replace the key's value. A get in between may miss.

        Args:
            key: The key.
            value: A bytes-like object. It must not be empty.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0, or a negative code.
        """
        return self.upsert_batch([key], [value], config)

    def upsert_parts(self, key: str, *parts: Any, config: Any = None) -> int:
        """Like `upsert`, for a value that is the concatenation of several parts.

        Args:
            key: The key.
            *parts: Bytes-like objects. If all are empty, the call succeeds and changes nothing.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0, or a negative code.
        """
        return OK if _are_empty(parts) else self.upsert_batch([key], [parts], config)

    def upsert_batch(self, keys: Sequence[str], values: Sequence[Any], config: Any = None) -> int:
        """Like `upsert`, for several keys.

        Args:
            keys: The keys.
            values: One bytes-like object for each key.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0 if all values are stored, or else the first negative code.
        """
        return self._store_all(Backend.upsert, keys, values, config)

    def upsert_from(self, key: str, buffer_ptr: int, size: int, config: Any = None) -> int:
        """Like `upsert`, from a raw pointer.

        Args:
            key: The key.
            buffer_ptr: The value's address.
            size: Its size in bytes.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            0, or a negative code.
        """
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_upsert_from(
        self,
        keys: Sequence[str],
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: Any = None,
    ) -> list[int]:
        """Like `upsert_from`, for several keys.

        Args:
            keys: The keys.
            buffer_ptrs: Each value's address.
            sizes: Each value's size in bytes.
            config: A `ReplicateConfig`, or None for the defaults.

        Returns:
            For each key, 0 or a negative code.
        """
        buffers = one_buffer_each(buffer_ptrs), one_buffer_each(sizes)
        return self._for_each(keys, lambda it: it.upsert(keys, extents(*buffers), config))

    def _store_all(
        self, method: Callable[..., Array], keys: Sequence[str], values: Sequence[Any], config: Any
    ) -> int:
        codes = self._for_each(
            keys or values, lambda it: method(it, keys, Arrays(values, False), config)
        )
        return next(filter(None, codes), OK)


@on_error_return(False)
def _are_empty(parts: Sequence[Any]) -> bool:
    return not any(as_array(each).nbytes for each in parts)
