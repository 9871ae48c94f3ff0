"""The errors of paged caches, pools and hand-overs."""

from hixl.errors import HixlError


class OutOfBlocksError(HixlError, MemoryError):
    """A paged cache has too few free blocks. Nothing was allocated."""


class PoolFullError(HixlError, MemoryError):
    """All of a pool's memory is pinned. The message names the processes that pin it."""


class LeaseLostError(HixlError):
    """A hand-over expired or was aborted. Do not use the data that it has moved."""
