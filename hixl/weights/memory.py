"""The memory of a version, as the process that writes it sees it."""

import fcntl
import os

from hixl.base import host
from hixl.base.segment import Segment
from hixl.base.units import format_bytes
from hixl.errors import DeviceMemoryError
from hixl.weights.holders import Offer


class Draft:
    """Memory to write a version into. It does not count against any device's capacity."""

    def __init__(self, nbytes: int) -> None:
        if nbytes > (free := host.available_bytes()):
            message = f"the weights need {format_bytes(nbytes)}; the host has {format_bytes(free)}"
            raise DeviceMemoryError(message, nbytes, free)
        self._segment = Segment.create(nbytes, "weights")
        self.bytes = self._segment.view(nbytes)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Allocate a range before writing to it. `offset` must be a multiple of the page size."""
        self._segment.reserve(offset, nbytes)
        self._segment.mapping.populate(offset, nbytes)

    def offer(self) -> Offer:
        """Let readers attach. The contents must not change again until `is_unused` is True."""
        fd = self._segment.reopen(writable=False)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH)
        except OSError:
            os.close(fd)
            raise
        return Offer(fd)

    def is_unused(self) -> bool:
        """Whether no process has the offered descriptor or a mapping of it. This stays True."""
        try:
            fcntl.flock(self._segment.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._segment.fd, fcntl.LOCK_UN)
        return True
