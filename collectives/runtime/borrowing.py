"""Mapping the device memory that ranks of the same server lend."""

from collections import deque
from collections.abc import Sequence

from hixl._native import Mapping
from hixl.errors import StaleHandleError, WaitTimeoutError
from hixl.memory.importer import open_segment

_MAX_SEGMENTS = 1024
_PATIENCE_S = 0.25  # the communicator stands still meanwhile, so the core asks again instead


class Borrowed:
    """The core calls it for each new segment. See `native/collectives/peer_memory.hpp`.

    Keeping an old mapping costs only address space.
    """

    def __init__(self, exporters: Sequence[str]) -> None:
        """`exporters` gives, for each rank of the server, where it lends its device memory."""
        self._exporters = exporters
        self._mappings: dict[int, Mapping] = {}
        # One of these may be an operand of the running step, which has one for each peer.
        self._evicted: deque[Mapping] = deque(maxlen=2 * len(exporters))

    def __call__(self, peer: int, segment_id: int) -> tuple[int, int]:
        """Its address, or 0 if the peer does not give it, and a segment to forget, or 0."""
        try:
            segment = open_segment(self._exporters[peer], segment_id, _PATIENCE_S)
        except (StaleHandleError, WaitTimeoutError):
            return 0, 0
        evicted_id = next(iter(self._mappings)) if len(self._mappings) >= _MAX_SEGMENTS else 0
        if evicted_id:
            self._evicted.append(self._mappings.pop(evicted_id))
        self._mappings[segment_id] = segment.mapping
        return segment.mapping.address, evicted_id
