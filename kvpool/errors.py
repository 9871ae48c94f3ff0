"""The errors that are particular to KV caches."""

from hixl.errors import HixlError


class OutOfBlocksError(HixlError, MemoryError):
    """A paged cache has too few free blocks. Nothing was allocated."""


class PoolFullError(HixlError, MemoryError):
    """All of a pool's memory is pinned. The message says by whom."""


class LeaseLostError(HixlError):
    """A hand-over expired or was aborted. Whatever it had moved must not be used."""
