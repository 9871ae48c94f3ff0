"""Maps the device memory that local peers lend, so that this rank can read it in place."""

from collections import deque
from collections.abc import Sequence

from hixl._native import Mapping
from hixl.errors import StaleHandleError, WaitTimeoutError
from hixl.memory.importer import open_segment

_MAX_SEGMENTS = 1024
_OPEN_TIMEOUT_S = 0.25  # short, because it blocks the communicator; the core retries


class BorrowedSegments:
    """The core calls this object for each new segment. See `native/collectives/peer_memory.hpp`.

    Old mappings are kept, up to a limit, because they cost only address space.
    """

    def __init__(self, exporters: Sequence[str]) -> None:
        """`exporters` holds the address of the memory exporter of each rank of this server."""
        self._exporters = exporters
        self._mappings: dict[int, Mapping] = {}
        # Unmapped later: the running step may still read an evicted segment of each peer.
        self._evicted: deque[Mapping] = deque(maxlen=2 * len(exporters))

    def __call__(self, peer: int, segment_id: int) -> tuple[int, int]:
        """Returns the segment's address (0 if unavailable), and an evicted segment's id (or 0)."""
        try:
            segment = open_segment(self._exporters[peer], segment_id, _OPEN_TIMEOUT_S)
        except (StaleHandleError, WaitTimeoutError):
            return 0, 0
        evicted_id = next(iter(self._mappings)) if len(self._mappings) >= _MAX_SEGMENTS else 0
        if evicted_id:
            self._evicted.append(self._mappings.pop(evicted_id))
        self._mappings[segment_id] = segment.mapping
        return segment.mapping.address, evicted_id
